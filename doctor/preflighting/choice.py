"""``best_dtype``: the fastest dtype in which a model runs natively and stays accurate."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from typing import Any

from doctor.optimizing.goal import gate_of
from doctor.paths import WORTH_A_NARROWER_DTYPE as MARGIN
from doctor.preflighting import live
from doctor.preflighting.model import preflight
from matrix.errors import UsageError
from probes.dtypes import HALVES
from probes.models.fidelity import measure
from probes.stages import Stopped


def best_dtype(
    model: object, example_inputs: object, device: object = None, *, fidelity: str | float = "default"
) -> Any:
    """The ``torch.dtype`` to run this model in, on ``device`` or where it is.

    A 16-bit dtype must have every kernel, overflow nowhere, meet ``fidelity`` (strict, default, loose or
    a number of dB) against float32, and be clearly faster. Raises ``Incompatible`` if float32 fails too.
    """
    rehearsal, gate = live.rehearsal_of(model, example_inputs, "best_dtype"), gate_of(fidelity)
    where = live.device_name(device)
    if where == "meta":
        raise UsageError("nothing can be timed on the meta device")
    if where and live.device_findings(rehearsal, where):
        preflight(model, example_inputs, device=where).require()
    try:
        full = rehearsal.timed(model, example_inputs, "float32", where, math.inf)
    except Stopped as stop:
        preflight(model, example_inputs, "float32", where).require()
        raise UsageError(f"the model cannot be timed: {stop.message}") from None
    if not full.outputs:
        raise UsageError("the model returns no tensor, so its accuracy cannot be judged")
    to_beat, seconds = full.seconds / MARGIN, {}
    for dtype in HALVES:
        with suppress(Stopped):
            half = rehearsal.timed(model, example_inputs, dtype, where, to_beat)
            if half.seconds < to_beat and not gate.miss(measure([(full.inputs, full.outputs, half.outputs)])):
                seconds[dtype] = half.seconds
    if seconds:  # the first timing also met a cold machine
        to_beat = min(to_beat, rehearsal.timed(model, example_inputs, "float32", where, math.inf).seconds / MARGIN)
    faster = [dtype for dtype in sorted(seconds, key=seconds.__getitem__) if seconds[dtype] < to_beat]
    clean = (dtype for dtype in faster if rehearsal.is_clean(model, example_inputs, dtype, where))
    return getattr(sys.modules["torch"], next(clean, "float32"))
