"""``doctor.optimize``."""

import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from doctor.evaluation.criteria import criteria_for
from doctor.files import whole_paths
from doctor.models.dataset import MOST_INPUTS
from doctor.models.inputs import Inputs
from doctor.models.spec import is_module, resolve, with_example
from doctor.reports import machines
from doctor.reports.result import Result
from doctor.reports.text import tell
from doctor.strategies.goal import Goal
from doctor.workflows.optimize.workflow import OptimizeRequest, run
from matrix.errors import UsageError
from matrix.selection import Filters
from matrix.session import MODEL_SECONDS, Session, Settings
from probes.api.errors import BackendError
from probes.api.models import LiveModel, ModelSpec, ScriptedModel
from probes.calibration.reading import is_instance
from probes.runtime import preprocessing


def _is_one_call(inputs: Any) -> bool:
    return isinstance(inputs, Mapping | tuple) or hasattr(inputs, "shape")


def _items(inputs: Any, most: int) -> list[Any]:
    if _is_one_call(inputs):
        return [inputs]
    if not isinstance(inputs, Iterable):
        raise UsageError(f"inputs must be a path, one call or an iterable of calls, not a {type(inputs).__name__}.")
    if not (items := list(itertools.islice(inputs, most))):
        raise UsageError("inputs is empty.")
    # Texts and names take no room, so they are sampled from all over a list, which may be sorted by class.
    return list(inputs) if isinstance(inputs, Sequence) and Inputs(items=items).are_rows else items


def _as_file(session: Session, model: Any) -> str:
    folder = session.workspace()
    if is_instance(model, "onnx", "ModelProto"):
        sys.modules["onnx"].save(model, os.path.join(folder, "model.onnx"))
        return os.path.join(folder, "model.onnx")
    if is_instance(model, "openvino", "Model"):
        sys.modules["openvino"].save_model(model, os.path.join(folder, "model.xml"), compress_to_fp16=False)
        return os.path.join(folder, "model.xml")
    raise UsageError(f"a model is a torch module, an ONNX or OpenVINO model, or a path, not a {type(model).__name__}.")


def _parts(item: Any) -> dict[Any, Any]:
    positional = item if isinstance(item, tuple | list) else [item]
    return dict(item) if isinstance(item, Mapping) else dict(enumerate(positional))


def _tensors_only(items: list[Any]) -> list[Any]:
    """A module's other arguments become constants, so every call must have the first one's."""
    plain = (bool, int, float, str, type(None))
    constants = {key: value for key, value in _parts(items[0]).items() if isinstance(value, plain)}
    if not constants:
        return items
    found = []
    for number, item in enumerate(items):
        parts = _parts(item)
        if any(parts.pop(key, ...) != value for key, value in constants.items()):
            raise UsageError(f"item {number} of the inputs differs from the first in an argument that is no tensor.")
        found.append(parts if isinstance(item, Mapping) else tuple(parts.values()))
    return found


def _registered(model: Any, items: list[Any], cleanup: ExitStack) -> LiveModel:
    from probes.backends.torch import live

    if not items or isinstance(items[0], str):
        raise UsageError("a torch module needs inputs as tensors: one call, or an iterable of calls.")
    try:
        return cleanup.enter_context(live.registered(live.float32_copy(model, items[0])))
    except BackendError as error:
        raise UsageError(f"the model is worked on as a copy, and cannot be copied: {error.message}") from error


def _first_call(session: Session, items: list[Any]) -> str:
    """As a file, if it is one of arrays."""
    if not items:
        return ""
    folder = session.workspace()
    return folder if Inputs(items=items).are_rows else preprocessing.from_calls(items[:1], (), folder)[0]


def _several(names: Any) -> Sequence[Any]:
    return [] if names is None else names if isinstance(names, list | tuple) else [names]


def optimize(
    model: Any,
    inputs: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    goal: str = "speed",
    fidelity: str | float | None = None,
    max_drop: str | float | None = None,
    metric: str | None = None,
    columns: Mapping[str, str] | None = None,
    samples: int | None = None,
    preprocess: str = "",
    backend: Any = None,
    device: Any = None,
    dtype: Any = None,
    bits: float | None = None,
    target: str | None = None,
    task: str | None = None,
    component: str | None = None,
    logits: str | Sequence[str] | None = None,
    custom_ops: Any = None,
    trust: bool = False,
    native: bool = False,
    machine: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    keep_inputs: bool = False,
    dry_run: bool = False,
    timeout: float = MODEL_SECONDS,
    progress: bool = True,
) -> Result:
    """Build, verify and time the paths for a model, and write the best to the folder ``output``.

    ``model`` is a torch module, an ONNX or OpenVINO model, or what ``doctor optimize`` takes. It is not changed.
    ``inputs`` is what ``--inputs`` takes, one call (a tensor, a tuple or a mapping), or an iterable of calls,
    texts, pairs, files or rows.
    ``machine`` is ``--for``, and the other arguments are the command's flags.
    Bad input raises ``UsageError``.
    If no path passes, nothing is written, and the report's ``ok`` is false.
    """
    criteria = criteria_for(fidelity, _several(logits), native, max_drop, metric)
    if samples is not None and not (isinstance(samples, int) and samples > 0):
        raise UsageError(f"samples is a whole number above zero, not {samples!r}.")
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise UsageError(f"the budget is a number of seconds above zero, not {budget!r}.")
    if goal not in ("speed", "size"):
        raise UsageError(f"the goal is 'speed' or 'size', not {goal!r}.")
    if output is None and not dry_run:
        raise UsageError("name the folder for the result: output=DIR.")
    by_path, named = isinstance(inputs, str | os.PathLike), isinstance(model, str | os.PathLike)
    items = [] if by_path or inputs is None else _items(inputs, samples or max(MOST_INPUTS, criteria.inputs_needed))
    named_columns = [f"{role}={name}" for role, name in (columns or {}).items()]
    stream = sys.stderr if progress else None
    settings = Settings(timeout=timeout, say=partial(tell, stream), custom_ops=whole_paths(_several(custom_ops)))
    with Session(settings) as session, ExitStack() as cleanup:
        if is_module(model):
            spec: ModelSpec = _registered(model, items, cleanup)
            items = [] if _is_one_call(inputs) else _tensors_only(items)  # one call is its example
        else:
            spec = resolve(os.fspath(model) if named else _as_file(session, model), trust, task, component)
            if isinstance(spec, ScriptedModel):
                spec = with_example(spec, os.fspath(inputs) if by_path else _first_call(session, items), (), preprocess)
        other = None if machine is None else machines.named(machine, session.catalog)
        request = OptimizeRequest(
            os.fspath(model) if named else type(model).__name__,
            spec,
            Inputs(os.fspath(inputs) if by_path else None, (), items, named_columns, preprocess, task or "", samples),
            os.fspath(output or os.path.join(session.workspace(), "unused")),
            Goal("size" if goal == "size" else "speed", fidelity, bits, target, dry_run, budget, keep_inputs, other),
            criteria,
            Filters(*map(_several, (backend, device, dtype))).checked(session.catalog),
        )
        return Result(**vars(run(session, request, stream)))
