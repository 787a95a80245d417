"""What float16 would do to each node, judged on float32 values: a CPU runtime hides the overflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from probes.api.trials import PERFECT
from probes.dtypes import FLOAT16_MAX
from probes.runtime.fidelity import snr
from probes.runtime.sweep.engine import Operand
from probes.runtime.sweep.plan import Step

#: Below this many dB a value or a node's result counts as harmed by rounding.
HARM_DB = 20.0


class Range(NamedTuple):
    #: The largest finite magnitude among the node's results, and among its constants.
    largest: float = 0.0
    largest_constant: float = 0.0
    #: Its results when its inputs and results are rounded to float16, against the true ones.
    snr_db: float = PERFECT
    #: The Constant nodes whose rounding changes the shape of its result.
    shaped_by: Sequence[str] = ()
    #: The number of values in its largest result.
    size: int = 0
    #: It gives NaN or infinity from finite inputs.
    breaks: bool = False
    #: The largest magnitude among the inputs that are no constants.
    largest_input: float = 0.0
    #: It has a constant, such as an epsilon, that float16 turns into zero.
    vanishing: bool = False

    def merged(self, other: Range) -> Range:
        return Range(
            max(self.largest, other.largest),
            max(self.largest_constant, other.largest_constant),
            min(self.snr_db, other.snr_db),
            list({*self.shaped_by, *other.shaped_by}),
            max(self.size, other.size),
            self.breaks or other.breaks,
            max(self.largest_input, other.largest_input),
            self.vanishing or other.vanishing,
        )


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def _largest(values: Sequence[Any]) -> float:
    """Of the finite values: a mask of -inf fits float16."""
    found = 0.0
    for value in filter(_is_float, values):
        top = max(float(value.max()), -float(value.min()))
        found = max(found, top if np.isfinite(top) else float(np.abs(value[np.isfinite(value)]).max(initial=0)))
    return found


def _finite(values: Sequence[Any]) -> bool:
    return all(np.isfinite(value).all() for value in filter(_is_float, values))


def _rounded(value: Any) -> Any:
    return value.astype(np.float16).astype(np.float32) if _is_float(value) and value.dtype == np.float32 else value


def _flushed(value: Any) -> bool:
    return _is_float(value) and bool(((_rounded(value) == 0) & (value != 0)).any())


def _agreement(step: Step, true: Any, rounded: Any) -> float:
    if not isinstance(true, np.ndarray) or true.dtype.kind not in "fiub":
        return PERFECT
    if rounded is None or rounded.shape != true.shape:
        return 0.0
    if true.dtype.kind == "f":
        return snr(true, _rounded(rounded))
    # Near ties flip a few comparisons in any precision, but a cast to integers must be exact.
    allowed = 0.0 if step.op_type == "Cast" else 0.25
    return 0.0 if true.size and np.mean(true != rounded) > allowed else PERFECT


class Ranges:
    """An observer for a sweep. ``rerun`` computes a node on other operands."""

    def __init__(self, rerun: Callable[[Step, list[Operand]], list[Any] | None]) -> None:
        self._rerun = rerun
        self.found: dict[str, Range] = {}
        #: By value, for the ops outside the standard domain.
        self.types: dict[str, str] = {}

    def _note(self, node: str, seen: Range) -> None:
        self.found[node] = self.found.get(node, Range()).merged(seen)

    def _rounding(self, step: Step, operands: Sequence[Operand], results: list[Any]) -> Range:
        values = [operand.value for operand in operands]
        if not any(_is_float(value) and value.dtype == np.float32 for value in (*values, *results)):
            return Range()
        rounded = [operand._replace(value=_rounded(operand.value), weight=None) for operand in operands]
        computed = [
            (old.value, new.value) for old, new in zip(operands, rounded) if not old.weight and _is_float(old.value)
        ]
        if _largest([*values, *results]) > FLOAT16_MAX or any(snr(*pair) < HARM_DB for pair in computed):
            return Range()  # the harm was done before this node, or is overflow
        again = self._rerun(step, rounded) or [None] * len(results)
        agreement = min((_agreement(step, *pair) for pair in zip(results, again)), default=PERFECT)
        reshaped = any(
            np.shape(true) != np.shape(other) for true, other in zip(results, again) if isinstance(true, np.ndarray)
        )
        stored = [(old.weight, old.value, new.value) for old, new in zip(operands, rounded) if old.weight]
        changed = [weight.node for weight, before, after in stored if not np.array_equal(before, after)]
        return Range(snr_db=agreement, shaped_by=list(filter(None, changed)) if reshaped else [])

    def __call__(self, step: Step, operands: Sequence[Operand], results: list[Any]) -> None:
        constants = [operand for operand in operands if operand.weight]
        for operand in constants:
            if operand.weight and operand.weight.node:
                self._note(operand.weight.node, Range(_largest([operand.value]), size=np.size(operand.value)))
        if step.domain:
            self.types.update(
                {name: value.dtype.name for name, value in zip(step.outputs, results) if isinstance(value, np.ndarray)}
            )
        size = max((value.size for value in results if isinstance(value, np.ndarray)), default=0)
        breaks = not _finite(results) and _finite([operand.value for operand in operands])
        vanishing = any(np.size(operand.value) == 1 and _flushed(operand.value) for operand in constants)
        # Where such a constant is all that keeps a result from zero, it was needed.
        harm = 1.0 if vanishing and any(map(_flushed, results)) else PERFECT
        largest = [_largest([item.value for item in operands if bool(item.weight) == kind]) for kind in (True, False)]
        self._note(step.name, Range(_largest(results), largest[0], harm, (), size, breaks, largest[1], vanishing))
        self._note(step.name, self._rounding(step, operands, results))
