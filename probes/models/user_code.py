"""Call the function that the user named as ``file.py:function`` or ``module:function``."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib import import_module
from typing import Any

from probes.outcome import UNSUPPORTED
from probes.stages import Stopped, stage


def _from_file(path: str) -> Any:
    """Its folder goes on the path, as for a script, so that it can import its neighbours."""
    sys.path.append(os.path.dirname(os.path.abspath(path)))
    name = f"optdoctor_user_{os.path.splitext(os.path.basename(path))[0]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if place not in sys.modules:
        sys.path.append(os.getcwd())
    try:
        with stage("build"):
            module = _from_file(place) if place.lower().endswith(".py") else import_module(place)
            if not callable(getattr(module, name, None)):
                raise Stopped(UNSUPPORTED, "build", f"{place} has no function '{name}'")
            return getattr(module, name)()
    except SystemExit as error:
        raise Stopped(UNSUPPORTED, "build", f"it called sys.exit({error.code!r})") from None
