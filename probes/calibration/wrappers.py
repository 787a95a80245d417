"""All the attributes that a transform needs and a wrapper lacks.

Python names only the first. So each is forwarded from the wrapper to the model inside it, and the transform
runs again. Its code is read too, for the branches that it did not take and for what no inner object has.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import reduce
from traceback import walk_tb
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, NamedTuple

import numpy as np

from probes.calibration.reading import is_tensor

_DEEPEST = 4
_PLAIN = (type, ModuleType, FunctionType, MethodType, np.ndarray, np.generic)
_ABSENT = object()


class MissingAttribute(NamedTuple):
    wrapper: str
    #: What the transform calls the wrapper.
    variable: str
    attribute: str
    #: The attributes that lead from the wrapper to the object that has it, and that object's class.
    path: tuple[str, ...] = ()
    owner: str = ""


def _is_object(value: Any) -> bool:
    return type(value).__module__ != "builtins" and not isinstance(value, _PLAIN) and not is_tensor(value)


def _is_held(value: Any) -> bool:
    """Of a class attribute: it is an object that the instances share, and no method, property or bookkeeping."""
    return _is_object(value) and not hasattr(type(value), "__get__") and type(value).__module__ != "_abc"


def _members(value: Any) -> dict[str, Any]:
    own = getattr(value, "__dict__", {})
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    of_class = {
        name: one for kind in reversed(type(value).__mro__) for name, one in vars(kind).items() if _is_held(one)
    }
    return {**of_class, **own.get("_modules", {}), **own, **{name: getattr(value, name, None) for name in slots}}


def inside(wrapper: Any, wanted: Callable[[Any], bool]) -> tuple[tuple[str, ...], Any] | None:
    """The nearest object within it that is wanted, and the attributes that lead there."""
    level: list[tuple[tuple[str, ...], Any]] = [((), wrapper)]
    seen = {id(wrapper)}
    for _ in range(_DEEPEST):
        found = [((*path, name), member) for path, value in level for name, member in _members(value).items()]
        level = list({id(one): (path, one) for path, one in reversed(found) if _is_object(one)}.values())[::-1]
        level = [(path, member) for path, member in level if id(member) not in seen]
        seen.update(id(member) for _, member in level)
        for path, member in level:
            if wanted(member):
                return path, member
    return None


def _has(value: Any, name: str) -> bool:
    try:
        return hasattr(value, name)
    except Exception:  # a property that is there, and fails
        return True


def _uses(code: CodeType, names: dict[str, Any], wrapper: Any) -> Iterator[tuple[str, str]]:
    """Each ``wrapper.attribute`` in this code, however the wrapper is reached, but for those it sets or asks for."""
    steps = list(dis.get_instructions(code))
    guarded = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    guarded.update(constant for constant in code.co_consts if isinstance(constant, str))
    value, spelled = _ABSENT, ""
    for step in steps:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not _ABSENT:
            if value is wrapper and step.argval not in guarded:
                yield spelled, step.argval
            member = _members(value).get(step.argval, _ABSENT)
            value, spelled = member, f"{spelled}.{step.argval}"
        elif any(kind in step.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")):
            spelled = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            value = names.get(spelled, _ABSENT)
        elif step.opname != "EXTENDED_ARG":
            value = _ABSENT
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _uses(inner, names, wrapper)


class _Anything:
    """Stands for what nothing has, so that the transform goes on to what it needs next."""

    def __call__(self, *args: Any, **_: Any) -> Any:
        return args[0] if args else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


class _Forwarded:
    """On the class, since a wrapper may have slots or be made anew for each item."""

    def __init__(self, forwarder: AttributeForwarder, lack: MissingAttribute) -> None:
        self._forwarder, self._lack = forwarder, lack

    def __get__(self, wrapper: Any, _: Any = None) -> Any:
        if wrapper is None or id(wrapper) in self._forwarder.owners:
            raise AttributeError(self._lack.attribute)
        if self._lack.path:
            return reduce(getattr, (*self._lack.path, self._lack.attribute), wrapper)
        self._forwarder.guessed = True
        return _Anything()


class AttributeForwarder(ExitStack):
    """Gives wrappers the attributes that they lack, until the block ends."""

    def __init__(self) -> None:
        super().__init__()
        self.lacks: dict[tuple[type, str], MissingAttribute] = {}
        #: The objects that have the attributes, which may be of their wrapper's class.
        self.owners: dict[int, Any] = {}
        #: In the last run the transform met a stand-in, so its result says nothing.
        self.guessed = False

    def _forward(self, wrapper: Any, variable: str, name: str) -> None:
        path, owner = inside(wrapper, lambda member: _has(member, name)) or ((), None)
        lack = MissingAttribute(type(wrapper).__name__, variable, name, path, type(owner).__name__ if path else "")
        self.lacks[type(wrapper), name] = lack
        self.owners[id(owner)] = owner
        with suppress(TypeError):  # a class that is written in C
            setattr(type(wrapper), name, _Forwarded(self, lack))
            self.callback(delattr, type(wrapper), name)

    def _is_wrapper(self, value: Any, name: str, item: Any) -> bool:
        """Not the item nor a part of it, and it holds other objects. A property that fails is there."""
        parts = item.values() if isinstance(item, dict) else item if isinstance(item, (list, tuple)) else ()
        own = any(value is part for part in (item, *parts, *_members(item).values()))
        declared = any(name in vars(kind) for kind in type(value).__mro__)
        return _is_object(value) and not own and not declared and inside(value, lambda _: True) is not None

    def _forward_missing(self, error: AttributeError, item: Any) -> bool:
        """Whether the error was of a wrapper, and a new one."""
        wrapper, name = getattr(error, "obj", None), getattr(error, "name", None)
        if not name or (type(wrapper), name) in self.lacks or not self._is_wrapper(wrapper, name, item):
            return False
        frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_name != "__getattr__"]
        uses = [use for frame in frames for use in _uses(frame.f_code, {**frame.f_globals, **frame.f_locals}, wrapper)]
        variable = next((spelled for spelled, _ in uses if spelled != "self"), "wrapper")
        for needed in dict.fromkeys((name, *(attribute for _, attribute in uses))):
            if needed == name or not _has(wrapper, needed):
                self._forward(wrapper, variable, needed)
        return True

    def run(self, transform: Callable[[Any], Any], item: Any, undo: Callable[[], None]) -> Any:
        """``undo`` gives the item back its first state before another run."""
        while True:
            self.guessed = False
            try:
                return transform(item)
            except AttributeError as error:
                if not self._forward_missing(error, item):
                    self.guessed |= (type(getattr(error, "obj", None)), getattr(error, "name", "")) in self.lacks
                    raise
            undo()
