"""``check_calibration``: all that is wrong with a model, its data and its transform, in one pass."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from traceback import extract_tb
from typing import Any

from doctor.diagnosis.data import EMPTY, Values
from doctor.diagnosis.items import ItemFaults
from doctor.diagnosis.wrappers import lacking, replaced_forward
from doctor.models.spec import is_module
from doctor.report import Finding, Severity
from doctor.reports.result import Result, judged
from doctor.wording import count
from doctor.workflows.preflight import declared_inputs
from matrix.errors import UsageError
from probes.api.errors import message_of
from probes.calibration import reading, wrappers
from probes.runtime import randomness

_ONE_SHOT = Finding(
    "data-one-shot",
    Severity.WARNING,
    "The data is an iterator that can be read only once",
    "It was not read, so its items were not checked. NNCF goes through the data more than once, "
    "as with ModelType.TRANSFORMER, and then finds it empty.",
    "Give a list, a DataLoader or another iterable that starts again, and check that:",
    "data = list(itertools.islice(data, 300))",
)


def _raised(error: Exception, transform: object = None) -> str:
    """With the line of the transform's own file at which it happened."""
    own = getattr(getattr(transform, "__code__", None), "co_filename", None)
    lines = [frame for frame in extract_tb(error.__traceback__) if frame.filename == own]
    where = f" ({os.path.basename(lines[-1].filename)}, line {lines[-1].lineno})" if lines else ""
    return f"{message_of(error)}{where}"


class _Pass:
    """Takes each item through the transform, the model's checker and the look at its values."""

    def __init__(
        self, checker: Any, transform: Callable[[Any], Any] | None, expected: tuple[float, float] | None
    ) -> None:
        self._checker, self._transform = checker, transform
        self.faults, self.forwarder = ItemFaults(), wrappers.AttributeForwarder()
        self.values = Values(getattr(checker, "specs", ()), self.faults, expected)
        self.values.rescaled = checker.rescaled
        self.unchecked = self.transformed = 0
        self._overrides: Any = import_module("probes.calibration.overrides") if hasattr(checker, "model") else None
        self.replaced: dict[str, bool] = self._overrides.replaced(checker.model) if self._overrides else {}
        self._to_compare = bool(self.replaced)
        self.comparison = None

    def unreadable(self, index: int, error: Exception) -> None:
        self.faults.add(index, "data-unreadable", message_of(error))

    def _check(self, index: int, value: Any) -> None:
        if value is None:
            detail = "the transform returns None." if self._transform else "it is None."
            self.faults.add(index, "transform-returns-none", detail)
            return
        arrays, item_faults = self._checker.check(value)
        for kind, detail, name, code in item_faults:
            self.faults.add(index, kind, detail, name, code)
        self.values.add(index, arrays)
        if self._to_compare and not self.faults.has(index):
            self._to_compare = False
            plain = dict(value) if isinstance(value, Mapping) else value
            self.comparison = self._overrides.compare(self._checker.model, plain)

    def take(self, index: int, item: Any) -> None:
        if self._transform is None:
            return self._check(index, item)
        with ExitStack() as undo:

            def start_again() -> None:
                undo.close()
                undo.enter_context(reading.preserved(item))

            start_again()
            try:
                value = self.forwarder.run(self._transform, item, start_again)
            except Exception as error:
                if self.forwarder.guessed:
                    self.unchecked += 1
                else:
                    self.faults.add(index, "transform-raises", _raised(error, self._transform))
                return None
            self.unchecked += self.forwarder.guessed
            self.transformed += not self.forwarder.guessed
            return None if self.forwarder.guessed else self._check(index, value)


def _is_model(value: object) -> bool:
    return is_module(value) or declared_inputs.is_declaring(value)


def _model_in(model: object) -> object:
    """The model itself, or the one inside a wrapper that is none."""
    if _is_model(model) or isinstance(model, str | os.PathLike):
        return model
    if found := wrappers.inside(model, _is_model):
        return found[1]
    raise UsageError(
        "check_calibration takes a torch module, an ONNX or OpenVINO model, or the path of an .onnx or .xml file, "
        f"and got a {type(model).__name__}."
    )


@contextmanager
def _checker_for(model: object) -> Iterator[Any]:
    with ExitStack() as undo:
        undo.enter_context(randomness.kept())
        if "torch" in sys.modules:  # a DataLoader draws from it, whatever the model
            undo.enter_context(import_module("probes.backends.torch.preserve_state").randomness_kept())
        if is_module(model):
            yield undo.enter_context(import_module("probes.calibration.modules").checker_for(model))
        else:
            yield declared_inputs.checker_for(model)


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
    checker: Any, data_pass: _Pass, seen: int, size: int | None, most: int | None, expected: object
) -> Iterator[str]:
    if seen < (size or 0) or (size is None and seen == (most or reading.MOST_UNSIZED)):
        yield f"Only the first {count(seen, 'item')} were read."
    if data_pass.unchecked:
        yield f"For lack of those attributes, {count(data_pass.unchecked, 'item')} could not be checked."
    if not expected and any(finding.id == "data-scale" for finding in data_pass.faults.findings()):
        yield "The scale is a guess. value_range=(0, 255) says that the model does take bytes."
    yield checker.note


def check_calibration(
    model: object,
    data: object,
    transform_fn: Callable[[Any], Any] | None = None,
    *,
    subset_size: int | None = None,
    value_range: tuple[float, float] | None = None,
) -> Result:
    """Find what would spoil a quantizer's calibration, before it starts.

    ``model`` is a torch module, an ONNX or OpenVINO model, or the path of data_pass. ``data`` is any iterable,
    ``DataLoader`` or ``nncf.Dataset``. Every item is checked, or the first ``subset_size``. ``value_range``
    is the range that the model takes, which is otherwise guessed. All three are left as they were.
    """
    data, transform = reading.opened(data, transform_fn)
    _ensure_usable(data, transform, subset_size, value_range)
    one_shot = reading.is_one_shot(data)
    with _checker_for(_model_in(model)) as checker, reading.generators_kept(data, transform):
        data_pass = _Pass(checker, transform, value_range)
        with data_pass.forwarder:
            seen = 0 if one_shot else reading.visit(data, subset_size, data_pass.take, data_pass.unreadable)
    if is_module(getattr(checker, "model", None)):
        data_pass.values.note_odd_ranks()
    findings = [
        *lacking(data_pass.forwarder.lacks.values(), checked=bool(data_pass.transformed)),
        *replaced_forward(data_pass.replaced, data_pass.comparison),
        *(data_pass.values.findings() if seen else [_ONE_SHOT if one_shot else EMPTY]),
    ]
    errors = sum(finding.severity == Severity.ERROR for finding in findings)
    bad = f"Calibration would go wrong: {count(len(findings), 'problem')}" if errors else "Calibration may go wrong"
    notes = [] if one_shot else _notes(checker, data_pass, seen, reading.length_of(data), subset_size, value_range)
    return judged("check_calibration", f"The data suits the model: {count(seen, 'item')} checked", bad, findings, notes)
