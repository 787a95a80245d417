"""Whether a live model keeps its results in a 16-bit dtype, and where it loses them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from probes.api.faults import WHOLE_MODEL, Fault
from probes.api.trials import Fidelity
from probes.backends.torch import intermediates
from probes.backends.torch.dry_run import Cast, outputs_of
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.preserve_state import weights_of
from probes.backends.torch.seeding import seed
from probes.runtime import noise_floor
from probes.runtime.divergence import Recording, first_difference
from probes.runtime.fidelity import Comparison, measure

#: A model that is in 16 bits already is widened for the comparison only up to so many values.
_MOST_WIDENED = 500_000_000


class _Runs:
    def __init__(self, model: Any, example: Any, device: str) -> None:
        self._model, self._example, self._device = model, example, device
        self.inputs: dict[str, Any] = {}

    def _cast(self, dtype: str) -> Cast:
        return Cast(self._model, self._example, dtype, self._device, force=True, evaluating=True)

    def outputs(self, dtype: str, times: int = 1) -> list[dict[str, Any]]:
        with self._cast(dtype).running() as (adapter, tensors):
            self.inputs = {name: to_numpy(one) for name, one in zip(adapter.module.names, tensors) if "mask" in name}
            seed(tensors=tensors)
            runs = (outputs_of(adapter, [tensor.clone() for tensor in tensors]) for _ in range(times))
            return [{name: to_numpy(tensor).copy() for name, tensor in run.items()} for run in runs]

    def recording(self, dtype: str) -> Recording:
        with self._cast(dtype).running() as (adapter, tensors):
            return intermediates.record(adapter.module, tensors)


def _is_too_large(model: Any) -> bool:
    narrow = [one for one in weights_of(model).values() if one.dtype in (torch.float16, torch.bfloat16)]
    return sum(one.numel() for one in narrow if not torch.nn.parameter.is_lazy(one)) > _MOST_WIDENED


def lost_in(
    model: Any, example: Any, dtype: str, device: str, miss: Callable[[Fidelity], str], least_db: float
) -> tuple[list[Fault], str]:
    """``miss`` says why a fidelity does not pass. The text says why the model could not be compared with float32."""
    if _is_too_large(model):
        return [], f"over {_MOST_WIDENED:,} weights would be widened to float32"
    runs = _Runs(model, example, device)
    try:
        (narrow,), (true,) = runs.outputs(dtype), runs.outputs("float32")
        if not miss(measure([(runs.inputs, true, narrow)])):
            return [], ""
        # A random model draws other numbers in another dtype.
        floor = noise_floor.of(true, runs.outputs("float32", noise_floor.RUNS + 1)[1:])
    except Exception as error:
        return [], f"in float32 it raises {error!r:.160}"
    found = measure([Comparison(runs.inputs, true, narrow, floor)])
    if not (reason := miss(found)):
        return [], ""
    detail = f"the results first differ here, and in the end {found.describe()} in float32 ({reason})"
    fault = Fault("loses-accuracy", detail, module=WHOLE_MODEL, op="forward", dtype=dtype)
    with suppress(Exception):
        if first := first_difference(runs.recording("float32"), runs.recording(dtype), found.output, least_db):
            fault = fault._replace(module=first.place, op=first.op, where=first.where)
    return [fault], ""
