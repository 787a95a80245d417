"""Run a model once, and note every op that fails or overflows, with the module that it is in.

An op that fails is run again in float32, then on the CPU, so that the pass can go on. A result
that overflows keeps its float32 values until it fits again, so one overflow does not hide the next.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map

from probes import dtypes
from probes.api.errors import lacks_resources, message_of
from probes.api.faults import Fault, FaultKind
from probes.backends.torch import retry
from probes.backends.torch.float32_reference import Float32Reference, has_values, is_finite, lost
from probes.backends.torch.modes import Functions, Handler, Ops
from probes.backends.torch.module_tracker import ModuleTracker
from probes.backends.torch.retry import REFUSALS, name_of, tensors_in
from probes.runtime import user_code

_LARGEST = torch.finfo(torch.float16).max
#: Their results hold whatever the memory held.
_UNFILLED = ("empty", "resize", "set_")
#: They may span two devices.
_CROSSING = ("copy", "index", "pack_padded", "_has_compatible")


def _written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    formal = op._schema.arguments
    given = {**dict(zip((item.name for item in formal), args)), **kwargs}
    return tensors_in([given.get(item.name) for item in formal if item.alias_info and item.alias_info.is_write])


def _only_masks(op: Any, inputs: list[torch.Tensor], result: torch.Tensor, wide: torch.Tensor) -> bool:
    """A mask of float16's lowest number turns to minus infinity when a score is added, and means the same."""
    masks = any(has_values(tensor) and bool((tensor == -_LARGEST).any()) for tensor in inputs)
    return "add" in name_of(op) and masks and bool(torch.isneginf(result[lost(result, wide)]).all())


class Scan:
    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self._dtype, self._device = dtype, torch.device(device)
        self._retrier = retry.Retrier()
        self._function = ""
        #: The last error that no other dtype or device got round.
        self._hopeless: tuple[Exception, Fault] | None = None
        #: By whether it is NaN: the first op that made such a value, not through an overflow.
        self._origins: dict[bool, Fault] = {}
        self._log_of_zero: Fault | None = None
        #: The model's own inputs, if they are to be compared with the weights that they meet.
        self.inputs: list[torch.Tensor] = []
        self.tracker = ModuleTracker()
        self.wide_values = Float32Reference()
        self._faults: dict[tuple[str, str, str, bool], Fault] = {}

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults.values())

    def _here(self, kind: FaultKind, op: str, message: str, works_as: str = "") -> Fault:
        module, backward = self.tracker.current, self.tracker.in_backward
        fault = Fault(kind, message, module=module, function=self._function, backward=backward, op=op)
        return fault._replace(works_as=works_as, where=user_code.own_lines(sys._getframe()))

    def keep(self, fault: Fault) -> None:
        key = fault.kind, fault.module, fault.op, fault.backward
        self._faults.setdefault(key, fault._replace(dtype=dtypes.canonical(self._dtype)))

    def note(self, kind: FaultKind, op: str, message: str, works_as: str = "") -> None:
        self.keep(self._here(kind, op, message, works_as))

    def note_failure(self, op: str, message: str) -> None:
        """For an error that ended the pass, unless the op that raised it is known."""
        if not any(fault.kind == "run-failure" for fault in self.faults):
            self.note("run-failure", op, message)

    @contextmanager
    def watching(self, root: torch.nn.Module) -> Iterator[None]:
        """An error that the model catches itself is no fault."""
        try:
            with self.tracker.following(root), Ops(self._op), Functions(self._call):
                yield
        except Exception as error:
            if self._hopeless and str(self._hopeless[0]) in str(error):
                self.keep(self._hopeless[1])
            raise

    def judge(self, results: list[torch.Tensor], what: str) -> None:
        """After the pass: NaN or infinity that no overflow explains. Minus infinity may be meant."""
        odd = [tensor for tensor in results if not is_finite(tensor) and self.wide_values.of(tensor) is None]
        nan = any(bool(tensor.isnan().any()) for tensor in odd)
        if nan or any(bool(tensor.isposinf().any()) for tensor in odd):
            message = f"the {what} hold NaN or infinity, which came with the inputs or the weights"
            self.keep(self._origins.get(nan) or Fault("not-finite", message, module="(model)", op="forward"))
        elif self._log_of_zero and any(bool(tensor.isneginf().any()) for tensor in odd):
            self.keep(self._log_of_zero)

    def _unified(self, op: Any, args: Any, kwargs: Any, run: Handler, kind: FaultKind, message: str) -> Any:
        """Give the op tensors of one device, or of one dtype. Raises if that is not what it lacked."""
        given = tensors_in((args, kwargs))
        floats = {tensor.dtype for tensor in given if tensor.is_floating_point()}
        if kind == "device-mismatch":
            device = next((tensor.device for tensor in given if tensor.is_meta), self._device)
            convert, works_as = retry.converter(lambda dtype: dtype, device), str(device)
        else:
            one = self._dtype if self._dtype in floats else max(floats, key=lambda dtype: torch.finfo(dtype).bits)
            mixed = floats if len(floats) > 1 else {tensor.dtype for tensor in given} - {torch.bool}
            convert, works_as = retry.converter(lambda dtype: one if dtype in mixed else dtype), dtypes.canonical(one)

        def again(*new_args: Any, **new_kwargs: Any) -> Any:
            return run(op, new_args, new_kwargs)

        again.__dict__.update(__name__=name_of(op), _schema=getattr(op, "_schema", None))
        result = retry.run_converted(again, args, kwargs, convert)
        self.note(kind, name_of(op), message, works_as)
        return result

    def _rescued(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        given, message = tensors_in((args, kwargs)), message_of(error)
        if len({tensor.device for tensor in given}) > 1 and not retry.lacks_kernel(error):
            with suppress(Exception):
                return self._unified(op, args, kwargs, self._run, "device-mismatch", message)
        kinds = {tensor.dtype for tensor in given} - {torch.bool}
        mixed = len(kinds) > 1 and "type" in str(error).lower() and "without overflow" not in message
        if (mixed and not retry.lacks_kernel(error)) or retry.is_mixed_product(op, given):
            with suppress(Exception):
                return self._unified(op, args, kwargs, self._run_once_more, "dtype-mismatch", message)
        if any(self.wide_values.of(tensor) is not None for tensor in given) and not retry.lacks_kernel(error):
            with suppress(Exception):  # it only met the infinity of an earlier overflow
                wide = retry.run_converted(op, args, kwargs, self.wide_values.widened)
                return tree_map(retry.converter(lambda one: torch.float16 if one == torch.float32 else one), wide)
        result, fallback = self._retrier.retried(op, args, kwargs, error)
        self.note(
            "float16-overflow" if "without overflow" in message else "no-kernel",
            name_of(op),
            message,
            fallback.describe(),
        )
        return result

    def _run_once_more(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except REFUSALS as error:
            result, fallback = self._retrier.retried(op, args, kwargs, error)
            self.note("no-kernel", name_of(op), message_of(error), fallback.describe())
            return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except (*REFUSALS, IndexError, ValueError) as error:
            if self._hopeless and error is self._hopeless[0]:
                raise
            try:
                if not isinstance(error, REFUSALS) or name_of(op) in retry.NO_OPS or lacks_resources(str(error)):
                    raise
                return self._rescued(op, args, kwargs, error)
            except Exception as last:
                self._hopeless = last, self._here("run-failure", name_of(op), message_of(last))
                raise

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        before, self._function = self._function, name_of(function)
        try:
            return self._retrier.following(function, args, kwargs, self._run(function, args, kwargs))
        finally:
            self._function = before

    def _note_promotion(self, op: Any, inputs: list[torch.Tensor]) -> None:
        weights = [one for one in inputs if isinstance(one, torch.nn.Parameter) and one.is_floating_point()]
        given = [one for one in self.inputs if one.is_floating_point() and any(one is other for other in inputs)]
        key = "dtype-mismatch", self.tracker.current, name_of(op), False
        if weights and given and given[0].ndim and given[0].dtype != weights[0].dtype and key not in self._faults:
            one, other = dtypes.canonical(given[0].dtype), dtypes.canonical(weights[0].dtype)
            self.note("dtype-promoted", name_of(op), f"it gets a {one} input and a {other} weight")

    def _note_origin(self, op: Any, inputs: list[torch.Tensor], result: torch.Tensor) -> None:
        """``inputs`` may have been overwritten, so the first op counts whatever they hold."""
        nan = bool(result.isnan().any())
        if result.dtype == torch.float16 and name_of(op).rstrip("_") in ("log", "log2", "log10") and not nan:
            message = "it gives minus infinity: its argument is zero in float16"
            self._log_of_zero = self._log_of_zero or self._here("not-finite", name_of(op), message)
        passed_on = any(has_values(one) and one is not result and bool(one.isnan().any()) for one in inputs)
        if (nan or bool(result.isposinf().any())) and not passed_on:
            message = f"it gives {'NaN' if nan else 'infinity'}"
            self._origins.setdefault(nan, self._here("not-finite", name_of(op), message))

    def _settled(self, op: Any, inputs: list[torch.Tensor], result: Any, wide: Any, inherited: bool) -> Any:
        """Put the float32 run's values into the result, and note an overflow that starts here."""
        if not isinstance(result, (torch.Tensor, list, tuple)):
            return wide
        pairs = list(zip(tensors_in(result), tensors_in(wide)))
        if any(narrow.shape != true.shape for narrow, true in pairs):
            kinds = iter(narrow.dtype for narrow, _ in pairs)
            return tree_map(lambda leaf: leaf.to(next(kinds)) if isinstance(leaf, torch.Tensor) else leaf, wide)
        for narrow, true in pairs:
            if not inherited:
                if not (has_values(narrow) and lost(narrow, true).any()) or _only_masks(op, inputs, narrow, true):
                    continue
                largest = float(true[true.isfinite()].abs().max())
                wide_has = f"up to {largest:.3g}" if largest > _LARGEST else "neither"
                message = f"it gives NaN or infinity in float16, and {wide_has} in float32"
                self.note("float16-overflow", name_of(op), message, "float32")
            self.wide_values.keep(narrow.copy_(true), true)
        return result

    def _op(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, inputs = name_of(op), tensors_in((args, kwargs))
        if len({tensor.is_meta for tensor in inputs if tensor.ndim}) > 1 and not any(map(name.__contains__, _CROSSING)):
            # Many ops take that from meta, and none from a real device.
            return self._unified(op, args, kwargs, self._run, "device-mismatch", "it gets tensors on meta and off it")
        if op.is_view or any(map(name.__contains__, _UNFILLED)):
            return self._run(op, args, kwargs)
        inherited = bool(self.wide_values) and any(self.wide_values.of(tensor) is not None for tensor in inputs)
        written = _written(op, args, kwargs) if op._schema.is_mutable else []
        narrow = inherited or any(tensor.dtype == torch.float16 for tensor in written)
        before = {id(tensor): self.wide_values.widened(tensor).clone() for tensor in written if narrow}
        result = self._run(op, args, kwargs)
        self._note_promotion(op, inputs)
        odd = [tensor for tensor in tensors_in(result) if not is_finite(tensor)]
        if inherited or any(tensor.dtype == torch.float16 for tensor in odd):
            wide_args, wide_kwargs = tree_map(
                lambda leaf: before[id(leaf)] if id(leaf) in before else self.wide_values.widened(leaf), (args, kwargs)
            )
            with suppress(*REFUSALS):
                result = self._settled(op, inputs, result, op(*wide_args, **wide_kwargs), inherited)
        for tensor in odd:
            if self.wide_values.of(tensor) is None:
                self._note_origin(op, inputs, tensor)
        return result
