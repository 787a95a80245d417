"""Follow NaN and infinity from the op that makes them to where they do harm.

Many do none: a mask of minus infinity ends in a softmax, and ``where`` drops the branch that divided by zero.
So a storage that holds such values carries their origins, and those are noted when it is judged. A float16
result that overflows keeps its float32 values until it fits again, so one overflow does not hide the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_map

from probes.api.faults import Fault
from probes.backends.torch import retry
from probes.backends.torch.float32_reference import Float32Reference, has_values, is_finite, lost
from probes.backends.torch.module_tracker import forward_name
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import REFUSALS, name_of, tensors_in

_LARGEST = torch.finfo(torch.float16).max
_LOGARITHMS = ("log", "log2", "log10")
#: With these a program deals with an overflow itself.
_GUARDS = ("clamp", "clamp_min", "clamp_max", "nan_to_num", "hardtanh", "minimum", "maximum", "where", "masked_fill")
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
_MOST_ORIGINS = 8


class Origin(NamedTuple):
    fault: Fault
    #: In a wider dtype the op's result is finite.
    is_out_of_range: bool = False

    @property
    def is_given(self) -> bool:
        """The op was given the NaN, and did not make it."""
        return self.fault.kind == "given-not-finite"

    @property
    def is_for_a_scaler(self) -> bool:
        """It is a scaler's job to skip such a step. A NaN that was given may be another process's overflow."""
        return self.fault.backward and (self.is_given or self.is_out_of_range)


class _Mark(NamedTuple):
    storage: StorageWeakRef
    #: Empty for an infinity that is meant.
    origins: tuple[Origin, ...]
    has_nan: bool


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not op._schema.is_mutable:
        return []
    formal = op._schema.arguments
    given = {**dict(zip((item.name for item in formal), args)), **kwargs}
    return tensors_in([given.get(item.name) for item in formal if item.alias_info and item.alias_info.is_write])


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _only_masks(op: Any, inputs: list[torch.Tensor], result: torch.Tensor, wide: torch.Tensor) -> bool:
    """A mask of float16's lowest number turns to minus infinity when a score is added, and means the same."""
    masks = any(has_values(tensor) and bool((tensor == -_LARGEST).any()) for tensor in inputs)
    return "add" in name_of(op) and masks and bool(torch.isneginf(result[lost(result, wide)]).all())


def _has_lost_values(narrow: torch.Tensor, true: torch.Tensor) -> bool:
    """An earlier overflow has cost it values that its dtype could hold."""
    if not has_values(narrow):
        return False
    held = true.to(narrow)
    is_mask = narrow.isneginf() & (held < -_LARGEST)
    return bool(((lost(narrow, held) & ~is_mask) | ((narrow == 0) & (held != 0))).any())


def _has_nan(tensor: torch.Tensor) -> bool:
    return bool(tensor.isnan().any())


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class NonFinite:
    """With ``strict``, a float16 overflow is a fault whether or not it does harm on these inputs."""

    def __init__(self, notes: Notes, wide_values: Float32Reference, strict: bool) -> None:
        self._notes, self._wide_values, self._strict = notes, wide_values, strict
        self._marks: dict[int, _Mark] = {}
        #: The storages with such values that no op has read yet: they are results.
        self._unread: set[int] = set()
        #: A gradient scaler is at work, and skips the steps whose gradients are out of range.
        self.is_scaled = False

    @property
    def has_marks(self) -> bool:
        return bool(self._marks)

    def _mark_of(self, tensor: torch.Tensor) -> _Mark | None:
        return self._marks.get(_key(tensor)) if self._marks and has_values(tensor) else None

    def _origins_of(self, tensors: Iterable[torch.Tensor]) -> tuple[Origin, ...]:
        marks = filter(None, map(self._mark_of, tensors))
        return tuple(dict.fromkeys(origin for mark in marks for origin in mark.origins))[:_MOST_ORIGINS]

    def _blame(self, origins: Iterable[Origin]) -> bool:
        """Whether one of them is a fault."""
        faults = [one.fault for one in origins if not (self.is_scaled and one.is_for_a_scaler)]
        for fault in faults:
            self._notes.keep(fault)
        return bool(faults)

    def _blame_forward(self, origins: Iterable[Origin]) -> None:
        """Data may hold NaN, and gradients are judged when they are used."""
        self._blame(one for one in origins if not (one.is_given or one.fault.backward))

    def note_read(self, tensors: Iterable[torch.Tensor]) -> None:
        self._unread.difference_update([_key(one) for one in tensors if self._mark_of(one)])

    def judge_unread(self, only_freed: bool = False) -> None:
        for key, mark in list(self._marks.items()):
            is_freed = mark.storage.expired()
            if key in self._unread and (is_freed or not only_freed):
                self._unread.discard(key)
                self._blame_forward(mark.origins)
            if is_freed:
                self._marks.pop(key, None)

    def judge_all_nan(self) -> None:
        for mark in list(self._marks.values()):
            if mark.has_nan and not mark.storage.expired():
                self._blame_forward(mark.origins)

    def causes_of(self, tensors: Iterable[torch.Tensor]) -> list[Fault]:
        return [origin.fault for origin in self._origins_of(tensors) if not origin.is_given]

    def _harmed(self, tensors: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Iterable[Origin]]]:
        """Minus infinity may be meant, unless it is the logarithm of what float16 rounded to zero."""
        for tensor in (one for one in tensors if not is_finite(one)):
            origins = self._origins_of([tensor])
            if _has_nan(tensor) or bool(tensor.isposinf().any()):
                yield tensor, origins
            elif logarithms := [one for one in origins if one.fault.op in _LOGARITHMS and one.fault.dtype == "float16"]:
                yield tensor, logarithms

    def judge_read(self, tensors: Iterable[torch.Tensor]) -> None:
        """For values that leave torch, or that a choice is made by."""
        for tensor, origins in self._harmed(one for one in tensors if self._origins_of([one])):
            self._unread.discard(_key(tensor))
            self._blame_forward(origins)

    def has_fault(self, tensors: Iterable[torch.Tensor], what: str, may_be_masks: bool = False) -> bool:
        """For values that must be finite. The fault is noted."""
        odd = ((one, self._origins_of([one])) for one in tensors if not is_finite(one))
        harmed = [
            pair
            for pair in (self._harmed(tensors) if may_be_masks else odd)
            if pair[1] or not self._overflowed(pair[0])
        ]
        origins = [origin for _, own in harmed for origin in own]
        if harmed and not origins:
            message = f"the {what} hold NaN or infinity, which came with the inputs or the weights"
            fault = self._notes.here("given-not-finite", "forward", message, values=harmed[0][0])
            origins = [Origin(fault._replace(backward=what == "gradients"))]
        return self._blame(origins)

    def _mark(self, tensor: torch.Tensor, origins: tuple[Origin, ...], is_first: bool = False) -> None:
        self.judge_unread(only_freed=True)
        mark = _Mark(StorageWeakRef(tensor.untyped_storage()), origins, _has_nan(tensor))
        self._marks[_key(tensor)] = mark
        if is_first and origins and (mark.has_nan or bool(tensor.isposinf().any())):
            self._unread.add(_key(tensor))

    def _judge_weights(self, written: list[torch.Tensor]) -> None:
        """A hand-written optimizer changes them in place."""
        for tensor in (one for one in written if self._origins_of([one])):
            weights = (weight for weight in self._notes.tracker.weights() if has_values(weight))
            if isinstance(tensor, torch.nn.Parameter) or _key(tensor) in map(_key, weights):
                self.judge_read([tensor])

    def _judge_statistics(self, op: Any, args: Any) -> None:
        """A batch norm writes its running variance, and its schema does not say so."""
        inputs, variance = args[0], args[4]
        is_half = isinstance(variance, torch.Tensor) and variance.dtype == torch.float16
        if is_half and not is_finite(variance) and is_finite(inputs) and args[5] is True:
            message = "its running variance becomes infinite in float16, so the layer gives zeros in evaluation"
            self._notes.note("float16-overflow", name_of(op), message, "float32", variance)

    def _overflow(self, op: Any, narrow: torch.Tensor, true: torch.Tensor) -> Origin:
        largest = float(true[true.isfinite()].abs().max())
        wide_has = f"up to {largest:.3g}" if largest > _LARGEST else "neither"
        message = f"it gives NaN or infinity in float16, and {wide_has} in float32"
        fault = self._notes.here("float16-overflow", name_of(op), message, "float32", narrow)
        return Origin(fault, is_out_of_range=True)

    def _settled(self, op: Any, inputs: list[torch.Tensor], result: Any, wide: Any, inherited: bool) -> Any:
        """Put the float32 run's values into the result, and find an overflow that starts here."""
        if not isinstance(result, (torch.Tensor, list, tuple)):
            return wide if self._strict else result
        pairs, earlier = list(zip(tensors_in(result), tensors_in(wide))), self._origins_of(inputs)
        if any(narrow.shape != true.shape for narrow, true in pairs):
            kinds = iter(narrow.dtype for narrow, _ in pairs)
            narrowed = tree_map(lambda leaf: leaf.to(next(kinds)) if isinstance(leaf, torch.Tensor) else leaf, wide)
            return narrowed if self._strict else result
        for narrow, true in pairs:
            if inherited:
                origins, is_harmful = earlier, not self._strict and _has_lost_values(narrow, true)
            elif has_values(narrow) and lost(narrow, true).any() and not _only_masks(op, inputs, narrow, true):
                origins, is_harmful = (self._overflow(op, narrow, true),), self._strict
            else:
                continue
            if is_harmful:
                self._blame(one for one in origins if one.is_out_of_range)
            self._wide_values.keep(narrow.copy_(true) if is_harmful or self._strict else narrow, true)
            if not is_finite(narrow):
                self._mark(narrow, origins, is_first=narrow is pairs[0][0])
        return result

    def _is_finite_wider(self, op: Any, args: Any, kwargs: Any, result: torch.Tensor) -> bool:
        if not (op._schema.is_mutable or is_random(op)):
            with suppress(*REFUSALS):
                widest = retry.converter(lambda dtype: torch.float64 if dtype.is_floating_point else dtype)
                return all(map(is_finite, tensors_in(retry.run_converted(op, args, kwargs, widest))))
        return not _has_nan(result)

    def _origins_for(self, op: Any, args: Any, kwargs: Any, result: torch.Tensor) -> tuple[Origin, ...]:
        """What an op writes into has lost its values, so only its mark tells what it held."""
        written, inputs = written_by(op, args, kwargs), tensors_in((args, kwargs))
        odd = [
            one for one in inputs if (self._mark_of(one) or all(one is not w for w in written)) and not is_finite(one)
        ]
        if origins := self._origins_of(odd):
            return origins
        numbers = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, float)]
        has_nan, name = _has_nan(result), name_of(op).rstrip("_")
        if not has_nan and (odd or any(map(math.isinf, numbers))):
            return ()
        given = (mark.has_nan if (mark := self._mark_of(one)) else _has_nan(one) for one in odd)
        if has_nan and (any(given) or any(map(math.isnan, numbers))):
            message = "it gets NaN, which came with the inputs or the weights"
            return (Origin(self._notes.here("given-not-finite", name, message, values=result)),)
        message = f"it gives {'NaN' if has_nan else 'infinity' if result.isposinf().any() else 'minus infinity'}"
        if name in _LOGARITHMS and result.dtype == torch.float16 and not has_nan:
            message = f"{message}: its argument is zero in float16"
        fault = self._notes.here("not-finite", name, message, values=result)
        if fault.backward and not fault.function:
            fault = fault._replace(function=forward_name(torch._C._current_autograd_node()))
        is_out_of_range = fault.backward and not odd and self._is_finite_wider(op, args, kwargs, result)
        if is_out_of_range and result.dtype == torch.float16:
            fault = fault._replace(kind="float16-overflow", works_as="float32")
        return (Origin(fault, is_out_of_range=is_out_of_range),)

    def _may_heal(self, op: Any) -> bool:
        """A program's own run must stay as it is until there is harm, and a scaler must see its overflows."""
        in_backward = torch._C._current_autograd_node() is not None
        if self._strict:
            return not (in_backward and self.is_scaled)
        return not (in_backward or is_random(op) or name_of(op).rstrip("_") in _GUARDS)

    def before(self, op: Any, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        """Wide copies of what the op is about to overwrite, if it may have to run again."""
        written = written_by(op, args, kwargs)
        inherits = bool(self._wide_values) and any(map(self._overflowed, tensors_in((args, kwargs))))
        if not (inherits or any(tensor.dtype == torch.float16 for tensor in written)) or not self._may_heal(op):
            return {}
        return {id(tensor): self._wide_values.widened(tensor).clone() for tensor in written}

    def _overflowed(self, tensor: torch.Tensor) -> bool:
        return self._wide_values.of(tensor) is not None

    def after(self, op: Any, args: Any, kwargs: Any, result: Any, before: dict[int, torch.Tensor]) -> Any:
        if name_of(op) in _BATCH_NORMS and len(args) > 5:
            self._judge_statistics(op, args)
        written = written_by(op, args, kwargs) if result is None else []
        odd = [tensor for tensor in written or tensors_in(result) if not is_finite(tensor)]
        if not (odd or self._marks or self._wide_values):
            return result
        inputs = tensors_in((args, kwargs))
        self.note_read(inputs)
        if name_of(op) == "_to_copy" and not (result.is_floating_point() or result.is_complex()):
            self.judge_read(inputs)  # an integer has no NaN, so a black picture comes of it
        inherited = any(map(self._overflowed, inputs))
        if not self._may_heal(op):
            for tensor in written_by(op, args, kwargs):
                self._wide_values.forget(tensor)
        elif inherited or any(tensor.dtype == torch.float16 for tensor in odd):
            wide_args, wide_kwargs = tree_map(
                lambda leaf: before[id(leaf)] if id(leaf) in before else self._wide_values.widened(leaf), (args, kwargs)
            )
            with suppress(*REFUSALS):
                result = self._settled(op, inputs, result, op(*wide_args, **wide_kwargs), inherited)
        for position, tensor in enumerate(written or tensors_in(result)):
            if any(tensor is one for one in odd) and not is_finite(tensor):
                if not self._overflowed(tensor) or not self._mark_of(tensor):
                    self._mark(tensor, self._origins_for(op, args, kwargs, tensor), is_first=position == 0)
            elif self._mark_of(tensor) and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes():
                self._marks.pop(_key(tensor), None)
        self._judge_weights(written_by(op, args, kwargs) if odd else [])
        return result
