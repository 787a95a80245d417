"""Call the function that the user named as ``file.py:function`` or ``module:function``."""

import importlib.util
import os
import sys
from importlib import import_module
from typing import Any

from probes.api.errors import BackendError, stage
from probes.api.outcome import Status


def _from_file(path: str) -> Any:
    """Its folder goes on the path, as for a script, so that it can import its neighbours."""
    sys.path.append(os.path.dirname(os.path.abspath(path)))
    name = f"optdoctor_user_{os.path.splitext(os.path.basename(path))[0]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(place: str, name: str) -> Any:
    if place not in sys.modules:
        sys.path.append(os.getcwd())
    try:
        with stage("build"):
            module = _from_file(place) if place.lower().endswith(".py") else import_module(place)
            if not callable(getattr(module, name, None)):
                raise BackendError(Status.UNSUPPORTED, "build", f"{place} has no function '{name}'")
            return getattr(module, name)()
    except SystemExit as error:
        raise BackendError(Status.UNSUPPORTED, "build", f"it called sys.exit({error.code!r})") from None
