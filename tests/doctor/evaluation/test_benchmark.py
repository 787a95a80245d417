"""From the turns of a benchmark to a speed-up."""

from doctor.evaluation.benchmark import timing_of


def test_a_gain_within_the_noise_is_none():
    assert timing_of([8, 8.1, 7.9, 8, 8], [10] * 5).is_clearly_faster
    assert not timing_of([8, 11, 6, 12, 5], [10] * 5).is_clearly_faster
    assert not timing_of([9.7] * 5, [10] * 5).is_clearly_faster
