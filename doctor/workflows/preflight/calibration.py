"""``check_calibration``: all that is wrong with a model, its data and its transform, in one pass."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from doctor.diagnosis.calibration import findings_of
from doctor.models.model import open_onnx
from doctor.models.spec import missing, resolve
from doctor.report import Finding, Severity
from doctor.reports.result import Result, judged
from doctor.wording import count, gist
from matrix.errors import UsageError
from probes.api.errors import BackendError
from probes.api.models import ONNX, ModelFile
from probes.calibration import reading
from probes.calibration.examination import Examination, examine, model_in
from probes.runtime.in_process import quietly


def _read(path: str) -> object:
    if not os.path.exists(os.path.expanduser(path)):
        raise missing(path)
    spec = resolve(path, trust=True)  # nothing is loaded
    if not isinstance(spec, ModelFile):
        raise UsageError(f"{path} is a torch model. Load it, and pass the module.")
    if spec.format == ONNX:
        graph = open_onnx(spec.path).graph
        assert graph
        return graph.proto
    try:
        with quietly():
            from probes.backends.openvino.models import read

            return read(spec.path)
    except (ImportError, BackendError) as error:
        raise UsageError(f"cannot read {path} with OpenVINO: {gist(str(error))}") from None


def _opened(model: object) -> object:
    if isinstance(model, str | os.PathLike):
        return _read(os.fspath(model))
    if (found := model_in(model)) is None:
        raise UsageError(
            "check_calibration takes a torch module, an ONNX or OpenVINO model, or the path of an .onnx or .xml file, "
            f"and got a {type(model).__name__}."
        )
    return found


def _ensure_usable(data: object, transform: object, subset_size: int | None, expected: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike | Mapping) or not (
        hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    ):
        hint = " For one item, pass a list of it." if isinstance(data, Mapping) else ""
        raise UsageError(f"the data must be an iterable of items, and is a {type(data).__name__}.{hint}")
    if transform is not None and not callable(transform):
        raise UsageError(f"transform_fn must be a function of one item, and is a {type(transform).__name__}.")
    if subset_size is not None and (not isinstance(subset_size, int) or subset_size < 1):
        raise UsageError(f"subset_size must be a whole number of at least 1, and is {subset_size!r}.")
    numbers = isinstance(expected, tuple | list) and all(hasattr(end, "__float__") for end in expected)
    if expected is not None and not (numbers and len(expected) == 2 and expected[0] < expected[1]):
        raise UsageError(f"value_range must be (lowest, highest), and is {expected!r}.")


def _notes(
    found: Examination, findings: list[Finding], size: int | None, most: int | None, guessed: bool
) -> Iterator[str]:
    if found.seen < (size or 0) or (size is None and found.seen == (most or reading.MOST_UNSIZED)):
        yield f"Only the first {count(found.seen, 'item')} were read."
    if found.unchecked:
        yield f"For lack of those attributes, {count(found.unchecked, 'item')} could not be checked."
    if guessed and any(finding.id == "data-scale" for finding in findings):
        yield "The scale is a guess. value_range=(0, 255) says that the model does take bytes."
    yield found.note


def check_calibration(
    model: object,
    data: object,
    transform_fn: Callable[[Any], Any] | None = None,
    *,
    subset_size: int | None = None,
    value_range: tuple[float, float] | None = None,
) -> Result:
    """Find what would spoil a quantizer's calibration, before it starts.

    ``model`` is a torch module, an ONNX or OpenVINO model, or the path of one. ``data`` is any iterable,
    ``DataLoader`` or ``nncf.Dataset``. Every item is checked, or the first ``subset_size``. ``value_range``
    is the range that the model takes, which is otherwise guessed. All three are left as they were.
    """
    data, transform = reading.opened(data, transform_fn)
    _ensure_usable(data, transform, subset_size, value_range)
    found = examine(_opened(model), data, transform, subset_size, value_range)
    findings = findings_of(found)
    errors = sum(finding.severity == Severity.ERROR for finding in findings)
    bad = f"Calibration would go wrong: {count(len(findings), 'problem')}" if errors else "Calibration may go wrong"
    notes = [] if found.is_one_shot else _notes(found, findings, reading.length_of(data), subset_size, not value_range)
    return judged(
        "check_calibration", f"The data suits the model: {count(found.seen, 'item')} checked", bad, findings, notes
    )
