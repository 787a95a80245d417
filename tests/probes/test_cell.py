"""The rules behind a verdict, including those for devices that a test machine may lack."""

import numpy as np
import pytest

from probes.api.backend import Execution
from probes.api.outcome import Cell
from probes.case import round_to
from probes.cell import judge
from probes.compare import Difference, difference
from probes.dtypes import TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "error", "execution", "status", "runs_as", "works"),
    [
        ("float32", 1e-6, Execution(tfloat32=True), "ok", None, True),
        ("float32", 1e-3, Execution(tfloat32=True), "emulated", "tfloat32", True),
        ("float32", 1e-3, Execution(), "wrong", None, False),
        ("float64", 1e-7, Execution(), "emulated", "float32", True),
        ("float16", 1e-4, Execution("float32"), "emulated", "float32", True),
        ("float16", 1e-4, Execution(on_cpu=True), "emulated", "cpu", False),
        ("float16", 0.5, Execution("float32"), "wrong", None, False),
    ],
)
def test_verdict(dtype, error, execution, status, runs_as, works):
    outcome = judge(Cell("torch", "cuda", dtype, "matmul"), Difference(error), execution, TOLERANCE[dtype])
    assert (outcome.status, outcome.runs_as, bool(outcome)) == (status, runs_as, works)
    assert outcome.works(native=True) == (status == "ok")


def test_one_bad_value_is_enough():
    expected = np.ones(1000)
    got = expected.copy()
    got[500] = 1.5
    assert difference([got], [expected]).error == 0.25


def test_integers_are_exact_unless_the_op_rounds():
    got, expected = [np.array([1, 101])], [np.array([1, 100])]
    assert not difference(got, expected).within(1.0)
    assert difference(got, expected, steps=1).within(0.0)


def test_bfloat16_is_rounded_as_torch_rounds_it():
    import torch

    values = np.concatenate([np.random.default_rng(0).normal(size=1000), [1 + 2**-8, 1 + 3 * 2**-8]]).astype("float32")
    np.testing.assert_array_equal(round_to(values, "bfloat16"), torch.tensor(values).bfloat16().float().numpy())
