"""Sizes are foreseen from runs near the usual call."""

import numpy as np

from probes.runtime.growth import Growth

USUAL = {"scales": np.float32([1, 2, 3]), "strength": np.array(0.5, np.float32)}


def test_the_size_at_large_settings_is_foreseen_from_small_runs():
    sizes = []

    def resized(call):
        sizes.append(round(float(call["scales"].prod()) * 8))
        return {"y": np.zeros(sizes[-1])}

    growth = Growth(resized, USUAL, 48)
    assert not growth.rules_out({**USUAL, "strength": -100 * USUAL["strength"]})
    assert len(sizes) == 1
    ruled_out = [growth.rules_out({**USUAL, "scales": factor * USUAL["scales"]}) for factor in (-1, 70, 80)]
    assert (ruled_out, max(sizes)) == ([True, False, True], 96)


def test_only_the_sides_of_a_picture_are_resized():
    usual = {"picture": np.zeros((1, 1, 4, 4)), "scales": np.float32([1, 1, 2, 1])}
    growth = Growth(lambda call: {"y": np.zeros(round(float(call["scales"].prod()) * 16))}, usual, 32)
    cases = [{"scales": usual["scales"] * factors} for factors in 1 + np.eye(4, dtype=np.float32) / 4]
    assert [growth.rules_out(case) for case in cases] == [True, True, False, False]
