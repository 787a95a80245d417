"""The backends, in the order in which reports show them. Each folder here is one, and packages add more."""

from __future__ import annotations

import os
from importlib import import_module

from probes import plugins
from probes.api.backend import Backend
from probes.api.models import Format

_FOLDERS = [entry.name for entry in os.scandir(__path__[0]) if os.path.isfile(os.path.join(entry, "__init__.py"))]
_FOUND: list[Backend] = [import_module(f"{__name__}.{name}").BACKEND for name in sorted(_FOLDERS)]
_FOUND += filter(None, (plugins.load_backend(*entry) for entry in plugins.backends().items()))
BACKENDS = {backend.name: backend for backend in sorted(_FOUND, key=lambda backend: backend.rank)}


def reference_backend(model_format: Format) -> Backend:
    """The backend on whose CPU a model in this format is taken to be itself."""
    return next(backend for backend in BACKENDS.values() if model_format in backend.opens)
