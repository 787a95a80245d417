"""Go through a script's data once, an item at a time, and leave it as it was."""

from __future__ import annotations

import dataclasses
import dis
import gc
import inspect
import io
import random
import sys
from collections.abc import Iterator, MutableMapping, Sized
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Callable

import numpy as np

#: Data with no length may have no end.
MOST_UNSIZED = 10_000
_MOST_ERRORS_IN_A_ROW = 100
#: Bounds on the search for random generators. A longer list holds items, and no steps of a transform.
_DEEPEST, _MOST_STEPS = 7, 32


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the library: whoever holds such a value has."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def to_array(value: Any) -> np.ndarray | None:
    """None for what holds no values that can be read. bfloat16 comes as float32."""
    if is_tensor(value):
        if value.is_meta or value.is_sparse or value.is_quantized:
            return None
        narrow = value.is_floating_point() and value.element_size() < 4 and "torch.float16" not in str(value.dtype)
        return np.asarray((value.float() if narrow else value).detach().cpu().numpy())
    if type(value).__module__.startswith("openvino") and hasattr(value, "data"):
        return np.asarray(value.data)
    return np.asarray(value) if isinstance(value, (np.ndarray, np.generic)) else None


def opened(data: Any, transform: Any) -> tuple[Any, Any]:
    """An ``nncf.Dataset`` is its source and its transform. One that is given beside it comes first."""
    if hasattr(data, "_data_source") and hasattr(data, "get_inference_data"):
        return data._data_source, transform or data._transform_func
    return data, transform


def _code(data: Any, method: str) -> CodeType | None:
    return getattr(getattr(type(data), method, None), "__code__", None)


def _set_by_iter(data: Any) -> set[str]:
    """The attributes that its ``__iter__`` sets, itself or through a method."""
    own = _code(data, "__iter__")
    codes = filter(None, (own, *(_code(data, name) for name in own.co_names))) if own else ()
    return {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def _runs_out(value: Any) -> bool:
    """An iterator, unless its ``__iter__`` resets what its ``__next__`` reads."""
    return isinstance(value, Iterator) and _set_by_iter(value).isdisjoint(
        getattr(_code(value, "__next__"), "co_names", ())
    )


def is_one_shot(data: Any) -> bool:
    """Decided without starting it. An iterable that hands on an iterator which it holds is one too."""
    if is_instance(data, "torch.utils.data", "DataLoader"):
        return is_instance(data.dataset, "torch.utils.data", "IterableDataset") and is_one_shot(data.dataset)
    code = _code(data, "__iter__")
    if code is None or isinstance(data, Iterator):
        return _runs_out(data)
    names = set(code.co_names) - _set_by_iter(data)
    held = [value for name, value in getattr(data, "__dict__", {}).items() if name in names]
    held += inspect.getclosurevars(type(data).__iter__).nonlocals.values()
    return any(_runs_out(value) and not isinstance(value, io.IOBase) for value in held)


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream
        return None


def _reached_from(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, CellType):
        return gc.get_referents(value)  # it may be empty
    if isinstance(value, (list, tuple)):
        return list(value) if len(value) <= _MOST_STEPS else []
    return [] if isinstance(value, (type, ModuleType)) else list(getattr(value, "__dict__", {}).values())


def _keep_state(value: Any, undo: ExitStack) -> None:
    if isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState) or is_instance(value, "torch", "Generator"):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        undo.callback(value.setstate, value.getstate())


def _keep_states(owners: Any, undo: ExitStack) -> None:
    level = {id(owner): owner for owner in owners}
    seen = dict(level)
    for _ in range(_DEEPEST):
        values, level = level.values(), {}
        for value in values:
            with suppress(Exception):  # a proxy may refuse any question
                _keep_state(value, undo)
                level.update({id(part): part for part in _reached_from(value) if id(part) not in seen})
        seen.update(level)


@contextmanager
def generators_kept(*owners: Any) -> Iterator[None]:
    """A loader, a dataset or a transform with a random generator of its own draws the same afterwards."""
    with ExitStack() as undo:
        _keep_states(owners, undo)
        yield


def _put_back(value: Any, before: Any) -> None:
    if isinstance(value, np.ndarray):
        if not np.array_equal(value, before):  # also if it holds NaN, which does no harm
            np.copyto(value, before.reshape(value.shape))
    elif is_tensor(value):
        if value.shape != before.shape:
            value.data = before
        elif not value.equal(before) and not ((value == before) | (value.isnan() & before.isnan())).all():
            value.detach().copy_(before)
    elif isinstance(value, list):
        value[:] = before
    elif list(value) != list(before) or any(value[key] is not part for key, part in before.items()):
        value.clear()
        value.update(before)


def _save(value: Any, undo: ExitStack, seen: dict[int, Any]) -> None:
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, np.ndarray):
        if value.flags.writeable and value.dtype.kind in "fiub":
            undo.callback(_put_back, value, value.copy())
    elif is_tensor(value):
        is_readable = to_array(value[:0] if value.ndim and not value.is_sparse else value) is not None
        if is_readable and not value.is_inference():
            undo.callback(_put_back, value, value.detach().clone())
    elif isinstance(value, (dict, list, tuple)) or (isinstance(value, MutableMapping) and hasattr(value, "data")):
        if not isinstance(value, tuple):
            undo.callback(_put_back, value, list(value) if isinstance(value, list) else dict(value))
        for part in value if isinstance(value, (list, tuple)) else value.values():
            _save(part, undo, seen)
    elif isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        own = getattr(value, "__dict__", None)
        _save(own or tuple(getattr(value, name, None) for name in getattr(value, "__slots__", ())), undo, seen)


@contextmanager
def preserved(item: Any) -> Iterator[None]:
    """Undo what a transform does in place, such as ``x /= 255`` or ``item.pop("label")``."""
    with ExitStack() as undo:
        _save(item, undo, {})
        yield


def visit(
    data: Any, most: int | None, take: Callable[[int, Any], None], failed: Callable[[int, Exception], None]
) -> int:
    """Gives the number of items. None of them is held while the next is made."""
    size = length_of(data)
    indexed = size is not None and (not hasattr(data, "__iter__") or isinstance(data, (list, tuple)))
    try:
        items = map(data.__getitem__, range(size or 0)) if indexed else iter(data)
    except Exception as error:
        failed(0, error)
        return 1
    errors = 0
    for index in count():
        if index == (most or (MOST_UNSIZED if size is None else -1)) or errors == _MOST_ERRORS_IN_A_ROW:
            break
        try:
            held = [next(items)]
        except StopIteration:
            break
        except Exception as error:
            errors += 1
            failed(index, error)
        else:
            errors = 0
            take(index, held.pop())
    return index
