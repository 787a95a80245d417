"""``check_calibration``: all that is wrong with a model, its data and its transform, in one pass."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from traceback import extract_tb
from typing import Any

from doctor.preflighting import declared, live, wrapping
from doctor.preflighting.data import EMPTY, Values
from doctor.preflighting.items import Faults
from doctor.preflighting.shown import Result, judged
from doctor.report import ERROR, WARNING, Finding
from doctor.wording import count
from matrix.errors import UsageError
from probes import randomness
from probes.calibration import reading, wrappers
from probes.stages import message_of

_ONE_SHOT = Finding(
    "data-one-shot",
    WARNING,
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
    """Takes each item through the transform, the judge of the model and the look at its values."""

    def __init__(
        self, judge: Any, transform: Callable[[Any], Any] | None, expected: tuple[float, float] | None
    ) -> None:
        self._judge, self._transform = judge, transform
        self.faults, self.lender = Faults(), wrappers.Lender()
        self.values = Values(getattr(judge, "ports", ()), self.faults, expected)
        self.values.rescaled = judge.rescaled
        self.unchecked = self.transformed = 0
        self._overrides: Any = import_module("probes.calibration.overrides") if hasattr(judge, "model") else None
        self.replaced: dict[str, bool] = self._overrides.replaced(judge.model) if self._overrides else {}
        self._to_compare = bool(self.replaced)
        self.comparison = None

    def unreadable(self, index: int, error: Exception) -> None:
        self.faults.add(index, "data-unreadable", message_of(error))

    def _check(self, index: int, value: Any) -> None:
        if value is None:
            self.faults.add(
                index, "transform-returns-none", "the transform returns None." if self._transform else "it is None."
            )
            return
        arrays, misfits = self._judge.judge(value)
        for kind, detail, name, code in misfits:
            self.faults.add(index, kind, detail, name, code)
        self.values.add(index, arrays)
        if self._to_compare and not self.faults.has(index):
            self._to_compare = False
            self.comparison = self._overrides.compare(
                self._judge.model, dict(value) if isinstance(value, Mapping) else value
            )

    def take(self, index: int, item: Any) -> None:
        if self._transform is None:
            return self._check(index, item)
        with ExitStack() as undo:

            def start_again() -> None:
                undo.close()
                undo.enter_context(reading.preserved(item))

            start_again()
            try:
                value = self.lender.run(self._transform, item, start_again)
            except Exception as error:
                if self.lender.guessed:
                    self.unchecked += 1
                else:
                    self.faults.add(index, "transform-raises", _raised(error, self._transform))
                return None
            self.unchecked += self.lender.guessed
            self.transformed += not self.lender.guessed
            return None if self.lender.guessed else self._check(index, value)


def _is_model(value: object) -> bool:
    return live.is_module(value) or declared.is_declaring(value)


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
def _judging(model: object) -> Iterator[Any]:
    with ExitStack() as undo:
        undo.enter_context(randomness.kept())
        if "torch" in sys.modules:  # a DataLoader draws from it, whatever the model
            undo.enter_context(import_module("probes.backends.torch.borrowing").randomness_kept())
        if live.is_module(model):
            yield undo.enter_context(import_module("probes.calibration.modules").judging(model))
        else:
            yield declared.judge_of(model)


def _ensure_usable(data: object, transform: object, subset_size: int | None, expected: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike | Mapping) or not (
        hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    ):
        hint = " For one item, pass a list of it." * isinstance(data, Mapping)
        raise UsageError(f"the data must be an iterable of items, and is a {type(data).__name__}.{hint}")
    if transform is not None and not callable(transform):
        raise UsageError(f"transform_fn must be a function of one item, and is a {type(transform).__name__}.")
    if subset_size is not None and (not isinstance(subset_size, int) or subset_size < 1):
        raise UsageError(f"subset_size must be a whole number of at least 1, and is {subset_size!r}.")
    numbers = isinstance(expected, tuple | list) and all(hasattr(end, "__float__") for end in expected)
    if expected is not None and not (numbers and len(expected) == 2 and expected[0] < expected[1]):
        raise UsageError(f"value_range must be (lowest, highest), and is {expected!r}.")


def _notes(judge: Any, one: _Pass, seen: int, size: int | None, most: int | None, expected: object) -> Iterator[str]:
    if seen < (size or 0) or (size is None and seen == (most or reading.MOST_UNSIZED)):
        yield f"Only the first {count(seen, 'item')} were read."
    if one.unchecked:
        yield f"For lack of those attributes, {count(one.unchecked, 'item')} could not be checked."
    if not expected and any(finding.id == "data-scale" for finding in one.faults.findings()):
        yield "The scale is a guess. value_range=(0, 255) says that the model does take bytes."
    yield judge.note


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
    one_shot = reading.is_one_shot(data)
    with _judging(_model_in(model)) as judge, reading.generators_kept(data, transform):
        one = _Pass(judge, transform, value_range)
        with one.lender:
            seen = 0 if one_shot else reading.visit(data, subset_size, one.take, one.unreadable)
    if live.is_module(getattr(judge, "model", None)):
        one.values.note_odd_ranks()
    findings = [
        *wrapping.lacking(one.lender.lacks.values(), checked=bool(one.transformed)),
        *wrapping.replaced_forward(one.replaced, one.comparison),
        *(one.values.findings() if seen else [_ONE_SHOT if one_shot else EMPTY]),
    ]
    errors = sum(finding.severity == ERROR for finding in findings)
    bad = f"Calibration would go wrong: {count(len(findings), 'problem')}" if errors else "Calibration may go wrong"
    notes = [] if one_shot else _notes(judge, one, seen, reading.length_of(data), subset_size, value_range)
    return judged("check_calibration", f"The data suits the model: {count(seen, 'item')} checked", bad, findings, notes)
