"""Act when the program has imported a module."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Callable

Action = Callable[[ModuleType], None]


class _Loader:
    """It stands in until the module is run, which then finds its own loader in place."""

    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


class ImportHooks:
    def __init__(self) -> None:
        self._actions: dict[str, Action] = {}
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)

    def after(self, name: str, action: Action) -> None:
        def once(module: ModuleType) -> None:
            if self._actions.pop(name, None):
                action(module)

        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._actions[name] = once

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader and spec.has_location:
            spec.loader = _Loader(spec.loader, self._actions[name])
        return spec
