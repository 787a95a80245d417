"""The thresholds."""

import numpy as np
import pytest

from doctor.evaluation.criteria import gate_of
from probes.api.trials import Fidelity
from probes.runtime.fidelity import measure


def test_the_gates():
    assert [gate_of(level).snr_db for level in ("strict", None, "LOOSE", "42dB")] == [30, 20, 15, 42]
    assert "top-1" in gate_of(None).miss(Fidelity(32, agreement=0.93))
    assert not gate_of("loose").miss(Fidelity(16, agreement=0.93))


@pytest.mark.parametrize(
    ("rows", "reason"), [(50, "top-1 agreement is 96%, within its error (±3%) of 95%"), (1000, "")]
)
def test_top_choices_must_clear_the_gate_by_their_own_error(rows, reason):
    true = np.tile([0.06, -0.06], (rows, 1))
    other = np.where(np.arange(rows)[:, None] % 25, true, -0.1 * true)
    assert gate_of(None).miss(measure([({}, {"logits": true}, {"logits": other})])) == reason
