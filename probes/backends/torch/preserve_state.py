"""Run a user's live model, and give it back as it was.

Its modules keep their identity and get copies of their state for the while. A copy of the whole would
not do: a ``forward`` or a hook that closes over the model would still run the original, and many a
model cannot be copied at all.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from probes.runtime.randomness import kept as python_randomness_kept

_DEEPEST = 8


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Without the wrappers that would compile it, or tell other processes of the pass."""
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def converted(tensor: torch.Tensor, dtype: torch.dtype | None, device: torch.device | None) -> torch.Tensor:
    """A copy, made in one step. A tensor on meta has nothing to move."""
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    device = device if device and not tensor.is_meta else tensor.device
    if torch.nn.parameter.is_lazy(tensor):
        return type(tensor)(tensor.requires_grad, device, dtype)
    values = tensor.detach().to(device, dtype, copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
        vars(values).update(vars(tensor))
    return values


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a lock or a file, is shared."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        for key in list(memo)[known:]:  # they may be half made
            del memo[key]
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: _copied(part, memo) for key, part in value.items()})
        return twin
    return [_copied(part, memo) for part in value] if type(value) is list else value


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, (type, ModuleType, FunctionType, torch.nn.Module)):
        return ()
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


def held_in(value: Any) -> dict[str, torch.Tensor]:
    """By path: the tensors in containers and in objects of any class, such as a dataclass or a distribution."""
    found, seen, level = {}, {id(value): value}, [("", value)]
    for _ in range(_DEEPEST):
        found.update({path[1:]: part for path, part in level if isinstance(part, torch.Tensor)})
        holders, level = [pair for pair in level if not isinstance(pair[1], torch.Tensor)], []
        for path, holder in holders:
            for key, part in _parts(holder):
                if id(part) not in seen:
                    seen[id(part)] = part
                    level.append((f"{path}.{key}", part))
    return found


def with_own_objects(
    call: Any, model: torch.nn.Module, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Any:
    """A call in which each object, such as a cache or a generator, is a copy with its tensors converted."""
    memo: dict[int, Any] = {id(module): module for module in model.modules()}

    def own(leaf: Any) -> Any:
        if isinstance(leaf, (torch.Tensor, np.ndarray)) or type(leaf) is object:  # a sentinel is known by identity
            return leaf
        memo.update({id(one): converted(one, dtype, device) for one in held_in(leaf).values() if id(one) not in memo})
        return _copied(leaf, memo)

    return tree_map(own, call)


def _script_copy(module: torch.nn.Module, dtype: torch.dtype | None, device: torch.device | None) -> torch.nn.Module:
    """With gradients on, the copy's weights would pass theirs back to the original's."""
    with torch.no_grad():
        twin = copy.deepcopy(module).to(device, dtype)
    for copied, original in zip(twin.parameters(), module.parameters()):
        copied.requires_grad_(original.requires_grad)
    return twin


def _restore(module: torch.nn.Module, kind: type, state: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(state)
    if type(module) is not kind:  # a lazy module changes its class when it first runs
        module.__class__ = kind


def _split(model: torch.nn.Module, found: dict[int, torch.nn.Module]) -> dict[int, torch.nn.Module]:
    """Its modules, without those inside a TorchScript module."""
    found[id(model)] = model
    for child in () if isinstance(model, torch.jit.ScriptModule) else model.children():
        if id(child) not in found:
            _split(child, found)
    return found


@contextmanager
def randomness_kept(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(python_randomness_kept())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {device for device in devices if device.type not in ("cpu", "meta")}:
            library, where = getattr(torch, device.type, None), [] if device.type == "mps" else [device]
            if library and hasattr(library, "get_rng_state"):
                undo.callback(library.set_rng_state, library.get_rng_state(*where), *where)
        yield


@contextmanager
def preserve_state(
    model: torch.nn.Module, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Iterator[torch.nn.Module]:
    """Inside the block the model is in that dtype and on that device, and may be changed at will."""
    modules = _split(model, {})
    plain = [module for module in modules.values() if not isinstance(module, torch.jit.ScriptModule)]
    devices = [tensor.device for tensor in weights_of(model).values()] + [device or torch.device("cpu")]
    with randomness_kept(devices), torch.inference_mode(False), ExitStack() as undo:
        memo: dict[int, Any] = {
            key: _script_copy(module, dtype, device) if isinstance(module, torch.jit.ScriptModule) else module
            for key, module in modules.items()
        }
        for module in plain:
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and id(tensor) not in memo:
                    memo[id(tensor)] = converted(tensor, dtype, device)
        for module in plain:
            state = dict(vars(module))
            undo.callback(_restore, module, type(module), state)
            vars(module).update({name: _copied(value, memo) for name, value in state.items()})
        yield memo[id(model)]
