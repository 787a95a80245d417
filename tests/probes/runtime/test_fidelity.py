"""The measure of how close a model's outputs are to the original's."""

import numpy as np
import pytest

from probes.api.trials import PERFECT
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
