"""JSON for the values that cross the pipe and go into the cache. It keeps their types."""

from enum import Enum
from functools import lru_cache
from importlib import import_module
from typing import Any

#: This package's name. The copy that watches a program has another, since the program may have a ``probes``.
ROOT = __name__.partition(".")[0]


def module_named(name: str) -> Any:
    """One of this package's goes by its usual name, whatever the package is called here."""
    package, dot, rest = name.partition(".")
    return import_module(f"{ROOT}{dot}{rest}" if package == "probes" else name)


def encode(value: Any) -> Any:
    """Takes plain values, lists, tuples, dicts, and instances of the classes in ``probes``."""
    kind = type(value)
    if kind.__module__.startswith(f"{ROOT}."):
        name = f"probes{kind.__module__[len(ROOT) :]}:{kind.__name__}"
        if isinstance(value, (Enum, tuple)):
            return {"type": name, "args": encode([value.value] if isinstance(value, Enum) else list(value))}
        return {"type": name, "fields": {field: encode(part) for field, part in vars(value).items()}}
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple:
        return {"tuple": encode(list(value))}
    if kind is dict:
        return {"dict": [[key, encode(part)] for key, part in value.items()]}
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise TypeError(f"a {kind.__name__} cannot cross the pipe")


@lru_cache(maxsize=None)
def _class_named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    kind = getattr(module_named(module), attribute) if module.partition(".")[0] == "probes" else None
    if not isinstance(kind, type) or kind.__module__ != module_named(module).__name__:
        raise ValueError(f"{name} is no class of optdoctor's")
    return kind


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "args" in data:
        return _class_named(data["type"])(*decode(data["args"]))
    if "fields" in data:
        return _class_named(data["type"])(**{field: decode(part) for field, part in data["fields"].items()})
    if "tuple" in data:
        return tuple(decode(data["tuple"]))
    return {key: decode(part) for key, part in data["dict"]}
