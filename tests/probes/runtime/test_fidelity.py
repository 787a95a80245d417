"""The measure of how close a model's outputs are to the original's."""

import numpy as np
import pytest

from probes.api.trials import PERFECT
from probes.runtime import npz
from probes.runtime.fidelity import measure


def test_the_worst_output_counts():
    ones = np.ones(10)
    found = measure([({}, {"a": ones, "b": ones}, {"a": ones * 1.001, "b": ones * 1.1})])
    assert (found.output, found.snr_db) == ("b", pytest.approx(20))


def test_padded_positions_do_not_count():
    true = np.ones((1, 3, 2))
    other = true + np.array([0, 0, np.nan]).reshape(1, 3, 1)
    assert measure([({"attention_mask": np.array([[1, 1, 0]])}, {"h": true}, {"h": other})]).snr_db == PERFECT
    assert "NaN" in measure([({}, {"h": true}, {"h": other})]).mismatch


def test_logits_are_compared_after_softmax():
    true, other = np.array([[100.0, 102.0]]), np.array([[102.0, 100.0]])
    assert measure([({}, {"scores": true}, {"scores": other})]).snr_db > 30
    as_logits = measure([({}, {"scores": true}, {"scores": other})], logits=["scores"])
    assert as_logits.snr_db < 0
    assert as_logits.agreement == 0


def test_a_quiet_call_is_judged_by_itself():
    loud, quiet = np.full(64, 100.0), np.full(64, 0.1)
    found = measure([({}, {"y": loud}, {"y": loud}), ({}, {"y": quiet}, {"y": -quiet})])
    assert found.snr_db > 50
    assert (found.weakest_call.call, found.weakest_call.snr_db) == (1, pytest.approx(-6, abs=0.1))


def test_a_part_with_its_own_scale_is_judged_by_itself():
    true = np.random.default_rng(0).random((50, 5)) * [600, 600, 600, 600, 1]
    found = measure([({}, {"y": true}, {"y": true * [1, 1, 1, 1, 0]})])
    assert found.snr_db > 50
    assert (found.weakest_part.part, found.weakest_part.snr_db) == ("at 4 along axis -1", pytest.approx(0))


def test_integers_are_judged_by_how_many_are_equal():
    ids = np.arange(5000, 5100)
    assert measure([({}, {"ids": ids}, {"ids": ids + (ids % 4 == 0)})]).equal == pytest.approx(0.75)


@pytest.mark.parametrize("calls", [1, 100])
@pytest.mark.parametrize("usual", [0, -1])
def test_rare_hits_do_not_hide_among_the_usual_value(usual, calls):
    true = np.where(np.arange(1000) % 200, usual, 7).reshape(calls, -1)
    assert measure([({}, {"hit": row}, {"hit": np.full_like(row, usual)}) for row in true]).equal == 0


@pytest.mark.parametrize("mask", [[[False, False, True]], [[False, False, False]]])
def test_a_mask_that_marks_the_padding_hides_nothing(mask):
    true = np.arange(6.0).reshape(1, 3, 2)
    assert measure([({"attention_mask": np.array(mask)}, {"h": true}, {"h": true * [[0], [0], [1]]})]).snr_db < 10


def test_an_output_is_empty_only_if_it_is_on_every_call():
    nothing, boxes = ({}, {"y": np.ones((0, 4))}, {"y": np.ones((0, 4))}), ({}, {"y": np.eye(4)}, {"y": np.eye(4)})
    assert list(measure([nothing, nothing]).empty) == ["y"]
    assert (list(measure([nothing, boxes]).empty), measure([nothing, boxes]).snr_db) == ([], PERFECT)


@pytest.mark.parametrize("filler", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize("name", ["logits", "scores"])
def test_masked_values_hide_no_error_in_the_others(name, filler):
    true, other = np.where(np.tri(8), np.random.default_rng(0).standard_normal((2, 8, 8)), filler)
    assert measure([({}, {name: true}, {name: other})]).weakest_call.snr_db < 10
    assert measure([({}, {name: true}, {name: true * 1.0001})]).weakest_call.snr_db > 70


def test_a_sequence_with_more_items_differs():
    assert measure([({}, npz.flat({"y": [np.ones(2)]}), npz.flat({"y": [np.ones(2)] * 2}))]).equal == 0


def test_values_whose_square_overflows():
    true = {"y": np.linspace(1, 2, 8) * 1e200}
    assert measure([({}, true, true)]).snr_db == PERFECT
    assert measure([({}, true, {"y": true["y"] / 2})]).snr_db < 10
