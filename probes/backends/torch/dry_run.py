"""One pass of a live model under the scan, forward and perhaps backward, and its timing in one dtype."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from probes import dtypes
from probes.api.errors import message_of, stage
from probes.api.faults import WHOLE_MODEL, Fault
from probes.api.op_uses import OpUse, OpUses
from probes.backends.torch.adapter import ModuleAdapter, adapter_of, named_tensors
from probes.backends.torch.float32_reference import is_finite, lost
from probes.backends.torch.module_tracker import nodes_behind
from probes.backends.torch.op_recorder import recorded_for
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.preserve_state import (
    converted,
    held_in,
    preserve_state,
    unwrapped,
    weights_of,
    with_own_objects,
)
from probes.backends.torch.retry import REFUSALS
from probes.backends.torch.scan import Scan
from probes.runtime import timer


class TrainingOptions(NamedTuple):
    """How a script runs the model, beside its dtype and device."""

    backward: bool = False
    #: The dtype of ``torch.autocast``, if it is used.
    autocast: str | None = None
    #: The script's own. Without one, AdamW with its default settings is assumed.
    optimizer: Any = None
    #: What a gradient scaler multiplies the loss by, if there is one.
    scale: float | None = None


class DryRun(NamedTuple):
    """What one pass met, and the dtype and the device that it ran in."""

    faults: list[Fault]
    dtype: str
    device: str
    #: The dtype and device of each input, and each pair of them that the weights have.
    inputs: dict[str, tuple[str, str]]
    weights: list[tuple[str, str]]
    #: For another machine: the ops that it used.
    uses: Sequence[OpUse] = ()


def why_unavailable(device: str) -> str:
    """Raises ``BackendError`` if torch knows no such device."""
    with stage("load"):
        place = torch.device(device)
    try:
        torch.empty(1, device=place)
    except Exception as error:
        return message_of(error)
    return ""


def _usual(tensors: list[torch.Tensor]) -> tuple[torch.dtype, torch.device]:
    """The float dtype and the device that hold most of their values."""
    kinds: Counter[torch.dtype] = Counter()
    places: Counter[torch.device] = Counter()
    for tensor in tensors:
        amount = 1 if torch.nn.parameter.is_lazy(tensor) else tensor.numel()
        kinds[tensor.dtype] += amount * tensor.is_floating_point()
        places[tensor.device] += amount
    return max(+kinds, key=kinds.__getitem__, default=torch.float32), max(
        places, key=places.__getitem__, default=torch.device("cpu")
    )


class Cast:
    """A model and its example as ``.to()`` would leave them, for the length of one pass.

    If the model is in that dtype or on that device already, the inputs stay as they are: the script
    would convert nothing. With ``force`` they follow the model in any case.
    """

    def __init__(
        self,
        model: Any,
        example: Any,
        dtype: str | None,
        device: str | None,
        force: bool = False,
        evaluating: bool = False,
    ) -> None:
        self._model, self._example, self._evaluating = unwrapped(model), example, evaluating
        self._asked = dtype and getattr(torch, dtype), device and torch.empty(0, device=device).device
        self.originals = weights_of(self._model)
        weights = list(self.originals.values())
        usual = _usual(weights or adapter_of(self._model, example).example)
        self.dtype, self.device = self._asked[0] or usual[0], self._asked[1] or usual[1]
        kinds = {tensor.dtype for tensor in weights if tensor.is_floating_point()}
        follows = kinds != {self._asked[0]}, {tensor.device for tensor in weights} != {self._asked[1]}
        self._for_inputs = (
            [self.dtype, self.device] if force else [a if f else None for a, f in zip(self._asked, follows)]
        )

    @contextmanager
    def running(self) -> Iterator[tuple[ModuleAdapter, list[torch.Tensor]]]:
        with warnings.catch_warnings(), preserve_state(self._model, *self._asked) as model, torch.no_grad():
            warnings.simplefilter("ignore")
            for module in model.modules() if self._evaluating else ():
                module.training = False
            example = dict(self._example) if hasattr(self._example, "keys") else self._example
            adapter = adapter_of(model, with_own_objects(example, model, *self._for_inputs))
            yield adapter, [converted(tensor, *self._for_inputs) for tensor in adapter.example]


def outputs_of(adapter: ModuleAdapter, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    result = adapter.module.call(adapter.module.model, dict(zip(adapter.module.names, tensors)))
    named = dict(named_tensors(result))
    known = {id(tensor) for tensor in named.values()}
    return {**{path: tensor for path, tensor in held_in(result).items() if id(tensor) not in known}, **named}


def _note_unfit(scan: Scan, module: str, name: str, narrow: torch.Tensor, true: torch.Tensor) -> None:
    """A tensor that lost values when it was converted. A mask, which has nothing above zero, means the same."""
    if narrow.dtype != torch.float16 or torch.nn.parameter.is_lazy(narrow) or is_finite(narrow):
        return
    if lost(narrow, true).any() and float(true.max()) > 0:
        message = f"it holds values up to {float(true[true.isfinite()].abs().max()):.3g}"
        scan.notes.keep(Fault("float16-overflow", message, module=module or WHOLE_MODEL, op=name, works_as="float32"))
        scan.rescuer.wide_values.keep(narrow, true)


def _seed_of(output: torch.Tensor) -> torch.Tensor:
    """Without a loss to start from, signs at random: a sum of ones would overflow by its length alone."""
    if output.numel() == 1:
        return torch.ones_like(output)
    signs = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)).round() * 2 - 1
    return (signs * min(1.0, 32 / max(output.numel(), 1) ** 0.5)).to(output.device, output.dtype)


def _differentiate(scan: Scan, outputs: dict[str, torch.Tensor], scale: float) -> list[torch.Tensor]:
    """Gives the gradients. A tensor that the model only closes over gets its own back."""
    ends = [tensor for tensor in ([outputs["loss"]] if "loss" in outputs else outputs.values()) if tensor.requires_grad]
    if not ends:
        scan.notes.note("no-gradient", "backward", "no output depends on a tensor that requires a gradient")
        return []
    scan.notes.tracker.claim(ends)
    leaves, seeds = [], [_seed_of(end) for end in ends]
    for node in nodes_behind(ends):
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        else:
            scan.notes.tracker.follow(node)
    with ExitStack() as undo:
        for leaf in leaves:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        scaled = [end.float() * scale for end in ends] if scale != 1 else ends
        with scan.watching():
            torch.autograd.backward(scaled, [seed.to(end.dtype) for seed, end in zip(seeds, scaled)])
        return [leaf.grad for leaf in leaves if leaf.grad is not None]


def _check_step(scan: Scan, model: torch.nn.Module, cast: Cast, training: TrainingOptions) -> None:
    """The script's optimizer holds the model's own weights, and the pass has run on converted copies."""
    trained = {path: one for path, one in model.named_parameters() if one.requires_grad and not one.is_meta}
    narrow = {id(cast.originals[path]): one for path, one in trained.items() if one.dtype == torch.float16}
    if training.scale:
        scan.training.check_scaler(list(trained.values()))
    if not narrow:
        return
    optimizer = training.optimizer or torch.optim.AdamW(narrow.values())
    wide = {id(one) for one in cast.originals.values()} - narrow.keys()
    groups = [
        {**group, "params": [one for one in group["params"] if id(one) not in wide]} for group in optimizer.param_groups
    ]
    try:
        scan.training.epsilon_vanishes(optimizer, type(optimizer).step, groups)
    except Exception as error:
        scan.notes.note("not-examined", type(optimizer).__name__, f"its epsilon was not checked: {message_of(error)}")


def _for_training(model: torch.nn.Module, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A model that is in training mode keeps its frozen parts. With nothing to train, the inputs get gradients."""
    if not model.training:
        model.train()
    if any(weight.requires_grad for weight in model.parameters()):
        return tensors
    return [tensor.requires_grad_().clone() if tensor.is_floating_point() else tensor for tensor in tensors]


def _scanned(cast: Cast, training: TrainingOptions, device_there: str = "") -> DryRun:
    dtype = getattr(torch, training.autocast) if training.autocast else cast.dtype
    with cast.running() as (adapter, tensors):
        model = adapter.module.model
        scan, weights = Scan(model, dtype, str(cast.device), device_there), weights_of(model)
        scan.non_finite.is_scaled = bool(training.scale)
        for path, weight in weights.items():
            module, _, name = path.rpartition(".")
            _note_unfit(scan, module, name, weight, cast.originals[path])
        for name, tensor, true in zip(adapter.module.names, tensors, adapter.example):
            _note_unfit(scan, "", f"input {name}", tensor, true)
        inputs = {name: _where(tensor) for name, tensor in zip(adapter.module.names, tensors)}
        direction = "forward"
        try:
            with torch.set_grad_enabled(training.backward):
                scan.inputs = tensors = _for_training(model, tensors) if training.backward else tensors
                if scan.recorder:
                    scan.recorder.mark_on_device({**weights, **dict(zip(adapter.module.names, tensors))})
                with torch.autocast(cast.device.type, dtype) if training.autocast else nullcontext(), scan.watching():
                    outputs = outputs_of(adapter, tensors)
                direction = "backward"
                gradients = _differentiate(scan, outputs, training.scale or 1) if training.backward else []
            scan.non_finite.has_fault(list(outputs.values()), "outputs", may_be_masks=True)
            scan.non_finite.has_fault(gradients, "gradients")
            scan.training.check_gradients(gradients)
        except Exception as error:
            scan.note_failure(error, direction)
        if training.backward:
            _check_step(scan, model, cast, training)
        kinds = list(dict.fromkeys(_where(weight) for weight in weights.values() if weight.is_floating_point()))
    return DryRun(
        scan.faults,
        dtypes.canonical(cast.dtype),
        str(cast.device),
        inputs,
        kinds,
        scan.recorder.uses if scan.recorder else (),
    )


def _where(tensor: torch.Tensor) -> tuple[str, str]:
    return dtypes.canonical(tensor.dtype), str(tensor.device)


def run(
    model: Any, example: Any, dtype: str | None, device: str | None, training: TrainingOptions, device_there: str = ""
) -> DryRun:
    """Some modules check their inputs in Python, and end the pass. Then a second one has inputs that match."""
    cast = Cast(model, example, dtype, device)
    try:
        found = _scanned(cast, training, device_there)
    except REFUSALS as error:  # the copy does not fit, or the device lacks a dtype
        failed = Fault("run-failure", message_of(error), module=WHOLE_MODEL, op="to")
        return DryRun([failed], dtypes.canonical(cast.dtype), str(cast.device), {}, [])
    last = next((fault for fault in found.faults if fault.kind == "run-failure"), None)
    odd_dtype = any(kind in dtypes.FLOATS and kind != found.dtype for kind, _ in found.inputs.values())
    odd_device = any(place not in (found.device, "meta") for _, place in found.inputs.values())
    if last is None or not (odd_dtype or odd_device):
        return found
    again = _scanned(Cast(model, example, dtype, device, force=True), training).faults
    if any((fault.kind, fault.place) == (last.kind, last.place) for fault in again):
        return found
    mixed = last._replace(kind="device-mismatch" if odd_device else "dtype-mismatch")
    return found._replace(faults=[mixed, *again])


def run_as_if_on(device: str, model: Any, example: Any, dtype: str | None, training: TrainingOptions) -> DryRun:
    """On the CPU, with a stand-in for a device that another machine has."""
    passes: list[DryRun] = []

    def record(device_there: str) -> OpUses:
        passes.append(run(model, example, dtype, "cpu", training, device_there))
        return OpUses(passes[-1].uses, passes[-1].faults)

    uses, faults, _ = recorded_for(device, record)
    inputs = {name: (kind, device) for name, (kind, _) in passes[0].inputs.items()}
    return DryRun(
        list(faults), passes[0].dtype, device, inputs, [(kind, device) for kind, _ in passes[0].weights], uses
    )


def is_clean(model: Any, example: Any, dtype: str, device: str | None) -> bool:
    """Nothing fails or overflows, in evaluation mode."""
    return not _scanned(Cast(model, example, dtype, device, force=True, evaluating=True), TrainingOptions()).faults


class Timed(NamedTuple):
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    milliseconds: float


def _wait_for(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def timed(model: Any, example: Any, dtype: str, device: str | None) -> Timed:
    """In evaluation mode. Raises ``BackendError`` if the model fails."""
    cast = Cast(model, example, dtype, device, force=True, evaluating=True)
    with cast.running() as (adapter, tensors), stage("run"):

        def forward() -> dict[str, torch.Tensor]:
            outputs = outputs_of(adapter, [tensor.clone() for tensor in tensors])
            _wait_for(cast.device)
            return outputs

        arrays = {name: to_numpy(tensor).copy() for name, tensor in forward().items()}
        return Timed(dict(zip(adapter.module.names, map(to_numpy, tensors))), arrays, timer.turn(forward))
