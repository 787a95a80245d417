"""An op at odd and empty sizes, on strided inputs, and on values near its dtype's limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from probes import dtypes
from probes.case import Case, round_to, widen
from probes.compare import difference
from probes.ops.record import Input

#: Each leaves a tail after whole vectors of 8, 16 or 32 values. The smaller is for axes that multiply.
_ODD_ROWS, _ODD_LENGTH, _ODD_SIDE = 5, 37, 9
_LARGEST = {"float64": 1.7e308, "float32": 3.4e38, "float16": dtypes.FLOAT16_MAX, "bfloat16": 3.3e38}
#: What a record may raise for inputs that it was not written for.
_DOES_NOT_FIT = (ArithmeticError, LookupError, TypeError, ValueError, np.linalg.LinAlgError)


def _with_inputs(case: Case, inputs: dict[str, Input], title: str) -> Case:
    other = Case(replace(case.op, inputs={**case.op.inputs, **inputs}), case.asked, case.variant, case.quantized)
    other.title = title
    return other


def _has_answer(case: Case) -> bool:
    try:
        with np.errstate(all="ignore", over="raise"):  # after an overflow, even a finite result may be wrong
            return all(np.isfinite(output).all() for output in case.expected)
    except _DOES_NOT_FIT:
        return False


def _resized_input(spec: Input, shape: Sequence[int]) -> Input:
    if spec.values is None:
        return spec._replace(shape=tuple(shape))
    repeated = np.ix_(*(np.arange(new) % old for new, old in zip(shape, spec.shape)))
    return spec._replace(shape=tuple(shape), values=np.asarray(spec.values)[repeated])


def _resized(case: Case, shapes: dict[str, Sequence[int]]) -> Iterator[Case]:
    first = next(iter(case.feeds))
    inputs = {name: _resized_input(case.op.inputs[name], shape) for name, shape in shapes.items() if shape}
    other = _with_inputs(case, inputs, f"with {first} of shape {'x'.join(map(str, shapes[first]))}")
    if _has_answer(other):
        yield other


def _with_rows(case: Case, rows: int) -> Iterator[Case]:
    """The feeds that begin like the first one get so many."""
    first = next(iter(case.feeds.values()))
    if 0 in case.op.free_axes and first.ndim:
        alike = {name: values.shape for name, values in case.feeds.items() if values.shape[:1] == first.shape[:1]}
        yield from _resized(case, {name: (rows, *shape[1:]) for name, shape in alike.items()})


def _with_odd_length(case: Case) -> Iterator[Case]:
    """Every axis that is as long as the first feed's last one."""
    shape = next(iter(case.feeds.values())).shape
    if -1 in case.op.free_axes and shape and shape[-1] > 1:
        are_several = any(values.shape.count(shape[-1]) > 1 for values in case.inputs.values())
        odd = _ODD_SIDE if are_several else _ODD_LENGTH
        shapes = {name: values.shape for name, values in case.inputs.items()}
        yield from _resized(case, {name: [odd if n == shape[-1] else n for n in own] for name, own in shapes.items()})


def _strided(case: Case) -> Case:
    other = _with_inputs(case, {}, "on strided inputs")
    other.is_strided = True
    return other


def _is_fair_in_floats(case: Case) -> bool:
    """The result fits, and neither a rounding of the inputs nor the reference's own steps in float32 change it.

    So an op is not blamed for the sine of 1e37, nor for a square that any plain kernel would overflow.
    """
    if any(np.abs(output).max(initial=0) > _LARGEST[case.dtype] / 2 for output in case.expected):
        return False
    random, rounding = np.random.RandomState(0), dtypes.TOLERANCE[case.dtype] / 16
    exact = [widen(values) for values in case.inputs.values()]
    is_float = [values.dtype.kind == "f" for values in exact]
    rounded = [
        values * (1 + rounding * random.uniform(-1, 1, values.shape)) if moves else values
        for values, moves in zip(exact, is_float)
    ]
    working = np.float64 if case.dtype == "float64" else np.float32
    plain = [values.astype(working) if moves else values for values, moves in zip(exact, is_float)]
    return all(
        difference(case.reference(inputs), case.expected, case.op.steps).within(case.tolerance / 2)
        for inputs in (rounded, plain)
    )


def _is_fair_in_integers(case: Case) -> bool:
    """The result fits. The reference in floats shows where it would wrap around in int64."""
    limits = np.iinfo(case.dtype)
    try:
        unwrapped = case.reference([values.astype(np.float64) for values in case.inputs.values()])
    except _DOES_NOT_FIT:  # an input is an index, or the op is on bits
        unwrapped = case.expected
    if any(
        np.abs(np.asarray(rough, float) - exact).max(initial=0) > 2.0**32
        for rough, exact in zip(unwrapped, case.expected)
    ):
        return False
    return all(limits.min <= output.min(initial=0) and output.max(initial=0) <= limits.max for output in case.expected)


def _scaled_up(values: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """From the largest. The smaller ones leave room for a sum, and then for products."""
    if dtype in dtypes.FLOATS:
        largest, unit = _LARGEST[dtype], widen(values) / (np.abs(values[np.isfinite(values)]).max(initial=0) or 1)
        peaks = {
            largest / (4 if dtype == "float16" else 64),
            largest / 1024,
            largest**0.5 / 16,
            min(largest**0.25 / 4, 1e4),
            80,
            10,
        }
        yield from (round_to(unit * peak, dtype) for peak in sorted(peaks, reverse=True))
        return
    exact, largest = widen(values), int(np.iinfo(dtype).max)
    for peak in (largest, largest // 2, largest // 32, int(largest**0.5) // 4, int(largest**0.2)):
        factor = peak // (int(np.abs(exact).max()) + 1)
        if factor > 2:  # an odd factor keeps the lowest bits in use
            yield exact * (factor if factor % 2 else factor - 1)


def _with_large_values(case: Case) -> Iterator[Case]:
    """The first feed in the cell's dtype, as large as the op has a well-defined result for."""
    name = next((name for name in case.feeds if not case.op.inputs[name].dtype), None)
    if name is None or case.quantized or case.dtype == "bool" or not case.op.takes_large_values:
        return
    is_fair = _is_fair_in_floats if case.dtype in dtypes.FLOATS else _is_fair_in_integers
    kept = {key: spec._replace(values=case.inputs[key]) for key, spec in case.op.inputs.items()}
    for values in _scaled_up(case.inputs[name], case.dtype):
        title = f"with values up to {np.abs(widen(values)[np.isfinite(values)]).max(initial=0):.2g} in {name}"
        other = _with_inputs(case, {**kept, name: kept[name]._replace(values=values)}, title)
        with np.errstate(all="ignore"):
            is_found = _has_answer(other) and is_fair(other)
        if is_found:
            yield other
            return


def cases(case: Case) -> Iterator[Case]:
    """The usual one first, as a control. An empty input is last, since a refusal of it hides no wrong result."""
    yield case
    yield from _with_rows(case, _ODD_ROWS)
    yield from _with_odd_length(case)
    yield _strided(case)
    yield from _with_large_values(case)
    if not case.quantized:  # no range can be taken of nothing
        yield from _with_rows(case, 0)
