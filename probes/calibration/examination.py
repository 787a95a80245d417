"""One pass over a model, its calibration data and its transform, which finds all that is wrong with them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from traceback import extract_tb
from typing import Any, Callable, NamedTuple

from probes.api.errors import message_of
from probes.calibration import Comparison, declared_inputs, reading, wrappers
from probes.calibration.items import ItemFaults
from probes.calibration.values import DataFaults, Values
from probes.runtime import randomness


class Examination(NamedTuple):
    """What the pass found."""

    #: The modules whose ``forward`` is replaced on the instance, and what that does to NNCF.
    replaced: dict[str, bool]
    comparison: Comparison | None = None
    missing: tuple[wrappers.MissingAttribute, ...] = ()
    #: None if the data was not read.
    data: DataFaults | None = None
    is_one_shot: bool = False
    #: Numbers of items: all that were read, those that the transform made, and those that met a stand-in.
    seen: int = 0
    transformed: int = 0
    unchecked: int = 0
    note: str = ""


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
        self.comparison: Comparison | None = None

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


def _is_module(value: object) -> bool:
    return reading.is_instance(value, "torch.nn", "Module")


def model_in(value: object) -> object | None:
    """The model itself, or the one inside a wrapper that is none."""

    def is_model(member: object) -> bool:
        return _is_module(member) or declared_inputs.is_declaring(member)

    _, model = ((), value) if is_model(value) else wrappers.inside(value, is_model) or ((), None)
    return model


@contextmanager
def _checker_for(model: object) -> Iterator[Any]:
    with ExitStack() as undo:
        undo.enter_context(randomness.kept())
        if "torch" in sys.modules:  # a DataLoader draws from it, whatever the model
            undo.enter_context(import_module("probes.backends.torch.preserve_state").randomness_kept())
        if _is_module(model):
            yield undo.enter_context(import_module("probes.calibration.modules").checker_for(model))
        else:
            yield declared_inputs.checker_for(model)


def examine(
    model: object, data: Any, transform: Any, subset_size: int | None, value_range: tuple[float, float] | None = None
) -> Examination:
    """``model`` is a torch module, or an ONNX or OpenVINO model in memory."""
    is_one_shot = reading.is_one_shot(data)
    with _checker_for(model) as checker, reading.generators_kept(data, transform):
        data_pass = _Pass(checker, transform, value_range)
        with data_pass.forwarder:
            seen = 0 if is_one_shot else reading.visit(data, subset_size, data_pass.take, data_pass.unreadable)
    if _is_module(model):
        data_pass.values.note_odd_ranks()
    return Examination(
        data_pass.replaced,
        data_pass.comparison,
        tuple(data_pass.forwarder.lacks.values()),
        data_pass.values.faults(),
        is_one_shot,
        seen,
        data_pass.transformed,
        data_pass.unchecked,
        checker.note,
    )
