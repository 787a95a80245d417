"""Check items for a torch module. It declares no shapes, so it is run: once for each form of item.

If it fails, the usual mistakes are undone in turn, and the first change with which it runs names the fault.
"""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map

from probes import dtypes
from probes.api.errors import message_of
from probes.backends.torch.preserve_state import held_in, preserve_state, unwrapped, weights_of, with_own_objects
from probes.backends.torch.retry import tensors_in
from probes.calibration import CheckedItem, ItemFault
from probes.calibration.changes import Change, candidates
from probes.calibration.overrides import removed, replaced
from probes.calibration.reading import to_array

_KINDS = (
    ("data-index", re.compile(r"index out of range|out of bounds")),
    ("data-type", re.compile(r"object has no attribute|must be Tensor|invalid combination of arguments")),
    ("data-shape", re.compile(r"size|shape|dimension|channels|\d-?D\b|values to unpack")),
    ("data-dtype", re.compile(r"\bd?type\b")),
)
#: An input that the model shrinks this much before its first weights is one that it rescales itself.
_SHRUNK = 20


class _Unbatched(RuntimeError):
    """A convolution takes that, and a quantizer then measures along the wrong axes."""


def _form(call: Any) -> str:
    leaves, layout = tree_flatten(call)
    leaves += [one for leaf in leaves if not torch.is_tensor(leaf) for one in held_in(leaf).values()]
    return str((layout, [_describe(leaf) + str(getattr(leaf, "device", "")) for leaf in leaves]))


def _describe(value: Any) -> str:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return f"{'numpy ' if isinstance(value, np.ndarray) else ''}{dtypes.canonical(value.dtype)} {list(value.shape)}"
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of {len(value)} ({', '.join(dict.fromkeys(map(_describe, value[:3])))})"
    return type(value).__name__


def _describe_call(call: Any) -> str:
    if isinstance(call, dict):
        return ", ".join(f"{key!r} {_describe(value)}" for key, value in call.items())
    return _describe(call[0] if len(call) == 1 else call)


class ModuleChecker:
    """As in NNCF, a dict is keywords, a tuple is arguments, and anything else is one."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._inner = unwrapped(model)
        weights = [weight for weight in weights_of(model).values() if weight.is_floating_point()]
        self._dtype = weights[0].dtype if weights else torch.float32
        self._device = weights[0].device if weights else None
        try:
            self._signature: inspect.Signature | None = inspect.signature(self._inner.forward)
        except ValueError:
            self._signature = None
        self._verdicts: dict[str, tuple[list[ItemFault], Callable[[Any], Any]]] = {}
        self._layers = [
            one for one in model.modules() if not isinstance(one, torch.jit.ScriptModule) and one._parameters
        ]
        self._indices = (0, 0)
        self._reached: list[float] = []
        self._strict = True
        self.rescaled: set[str] = set()
        self._runs = getattr(model.forward, "__func__", None) is not torch.nn.Module.forward
        self.note = "" if self._runs else "The model has no forward, so shapes and dtypes were not checked."

    def _watch(self, module: torch.nn.Module, args: Any) -> None:
        """Before each layer with weights. On a GPU an index out of range would spoil the process."""
        given = args[0] if args and torch.is_tensor(args[0]) and args[0].numel() and not args[0].is_meta else None
        if given is None:
            return
        if isinstance(module, torch.nn.Embedding) and not 0 <= given.min() <= given.max() < module.num_embeddings:
            raise IndexError(f"index out of range: {given.min()} to {given.max()}, for {module.num_embeddings} rows")
        if not self._reached and given.is_floating_point() and given.ndim > 1:
            self._reached.append(float(given.abs().max()))
            if self._strict and isinstance(module, torch.nn.modules.conv._ConvNd) and given.ndim < module.weight.ndim:
                raise _Unbatched("the first convolution gets no batch axis")

    def _parameters(self) -> list[inspect.Parameter]:
        everything = self._signature.parameters.values() if self._signature else ()
        return [one for one in everything if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]

    def _arrays(self, call: Any) -> dict[str, np.ndarray]:
        names = [one.name for one in self._parameters()]
        pairs = call.items() if isinstance(call, dict) else enumerate(call)
        arrays = {}
        for key, value in pairs:
            name = str(key) if isinstance(call, dict) else names[key] if key < len(names) else f"input_{key}"
            leaves = list(value.items() if isinstance(value, Mapping) else enumerate(tree_flatten(value)[0]))
            held = [pair for _, leaf in leaves if not torch.is_tensor(leaf) for pair in held_in(leaf).items()]
            leaves += held
            for part, leaf in leaves:
                if (array := to_array(leaf)) is not None:
                    arrays[name if len(leaves) == 1 else f"{name}.{part}"] = array
        return arrays

    def _error(self, call: Any, strict: bool = True) -> Exception | None:
        self._reached, self._strict = [], strict
        copies = tree_map(
            lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, with_own_objects(call, self.model)
        )
        try:
            with torch.no_grad(), warnings.catch_warnings(), ExitStack() as hooks:
                warnings.simplefilter("ignore")
                for layer in self._layers:
                    hooks.enter_context(layer.register_forward_pre_hook(self._watch))
                self._inner(**copies) if isinstance(copies, dict) else self._inner(*copies)
        except Exception as error:
            return error.with_traceback(None)
        for name, values in self._arrays(call).items() if self._reached else ():
            if values.size and values.ndim > 1 and float(values.max()) > _SHRUNK * self._reached[0] > 0:
                self.rescaled.add(name)
        return None

    def _working_changes(self, call: Any) -> list[Change] | None:
        """The fewest changes with which the model runs."""
        tried = {_form(call)}
        for changes in candidates(call, self._parameters(), self._dtype, self._device):
            changed = call
            for change in changes:
                changed = change.apply(changed)
            if _form(changed) not in tried:
                tried.add(_form(changed))
                if not self._error(changed):
                    return changes
        return None

    def _unexplained(self, error: Exception, given: str) -> ItemFault:
        message = message_of(error)
        if isinstance(error, TypeError) and re.search(r"keyword argument|required .* argument", message):
            return ItemFault(
                "data-input-name", f"{message}. It takes: {', '.join(one.name for one in self._parameters())}."
            )
        kind = next((kind for kind, pattern in _KINDS if pattern.search(message)), "data-rejected")
        return ItemFault(kind, f"it is {given}, and the model raises {message}")

    def _verdict(self, call: Any) -> tuple[list[ItemFault], Callable[[Any], Any]]:
        """What is wrong, and what takes the label and the wrong names out."""
        error = self._error(call) if self._runs else None
        if error and replaced(self.model):
            with removed(self.model):  # then the override is to blame, which has a finding of its own
                error = self._error(call) and error
        changes = self._working_changes(call) if error and "index out of range:" not in str(error) else []
        if isinstance(error, _Unbatched) and not changes:
            error = self._error(call, strict=False)
        if not error:
            return [], lambda given: given
        given = _describe_call(call)
        if not changes:
            return [self._unexplained(error, given)], lambda given: given
        faults = [
            ItemFault(change.kind, f"it is {given}. The model runs with {change.what} (checked).", code=change.code)
            for change in changes
        ]
        structural = changes[0].kind in ("data-label", "data-input-name")
        return faults, changes[0].apply if structural else lambda given: given

    def _has_new_indices(self, call: Any) -> tuple[int, int] | None:
        """The range of the integers so far, if this item widens it. One of them may lie outside a table."""
        readable = [one for one in tensors_in(call) if one.numel() and not one.is_meta]
        whole = [one for one in readable if one.dtype in (torch.int32, torch.int64)]
        ends = [*self._indices, *(int(end) for one in whole for end in (one.min(), one.max()))]
        return None if (min(ends), max(ends)) == self._indices else (min(ends), max(ends))

    def check(self, value: Any) -> CheckedItem:
        call = dict(value) if isinstance(value, Mapping) else tuple(value) if isinstance(value, tuple) else (value,)
        form, wider = _form(call), self._has_new_indices(call)
        known = self._verdicts.get(form)
        faults, inputs_of = self._verdict(call) if not known or (wider and not known[0]) else known
        if not any(fault.kind in ("data-index", "data-rejected") for fault in faults):
            self._verdicts.setdefault(form, (faults, inputs_of))
            self._indices = wider if wider and not faults else self._indices
        return CheckedItem(self._arrays(inputs_of(call)), faults)


@contextmanager
def checker_for(model: torch.nn.Module) -> Iterator[ModuleChecker]:
    with preserve_state(model) as copy:
        with suppress(NotImplementedError):  # an exported program has no modes
            copy.eval()
        yield ModuleChecker(copy)
