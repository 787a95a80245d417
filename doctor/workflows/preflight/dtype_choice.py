"""``best_dtype``: the fastest dtype in which a model runs natively and stays accurate."""

import sys
from contextlib import suppress
from typing import Any

from doctor.evaluation.criteria import gate_of
from doctor.evaluation.ranking import WORTH_A_NARROWER_DTYPE as MARGIN
from doctor.workflows.preflight import arguments
from doctor.workflows.preflight.model import preflight
from matrix.errors import UsageError
from probes.api.errors import BackendError
from probes.backends.torch import BACKEND as TORCH
from probes.dtypes import HALVES
from probes.runtime.fidelity import measure


def best_dtype(
    model: object, example_inputs: object, device: object = None, *, fidelity: str | float = "default"
) -> Any:
    """The ``torch.dtype`` to run this model in, on ``device`` or where it is.

    A 16-bit dtype must have every kernel, overflow nowhere, meet ``fidelity`` (strict, default, loose or
    a number of dB) against float32, and be clearly faster. Raises ``Incompatible`` if float32 fails too.
    """
    arguments.ensure_module(model, example_inputs, "best_dtype")
    from probes.backends.torch import dry_run

    where, gate = arguments.device_name(device), gate_of(fidelity)
    if where == "meta":
        raise UsageError("nothing can be timed on the meta device")
    if where and arguments.device_findings(where):
        preflight(model, example_inputs, device=where).require()
    try:
        full = dry_run.timed(model, example_inputs, "float32", where)
    except BackendError as error:
        preflight(model, example_inputs, "float32", where).require()
        raise UsageError(f"the model cannot be timed: {error.message}") from None
    if not full.outputs:
        raise UsageError("the model returns no tensor, so its accuracy cannot be judged")
    to_beat, milliseconds = full.milliseconds / MARGIN, {}
    for dtype in HALVES:
        with suppress(BackendError):
            half = dry_run.timed(model, example_inputs, dtype, where)
            if half.milliseconds < to_beat and not gate.miss(measure([(full.inputs, full.outputs, half.outputs)])):
                milliseconds[dtype] = half.milliseconds
    if milliseconds:  # the first timing also met a cold machine
        to_beat = min(to_beat, dry_run.timed(model, example_inputs, "float32", where).milliseconds / MARGIN)
    faster = [dtype for dtype in sorted(milliseconds, key=milliseconds.__getitem__) if milliseconds[dtype] < to_beat]
    clean = (dtype for dtype in faster if dry_run.is_clean(model, example_inputs, dtype, where))
    return getattr(sys.modules[TORCH.module], next(clean, "float32"))
