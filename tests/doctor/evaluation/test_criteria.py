"""The thresholds."""

from doctor.evaluation.criteria import gate_of
from probes.api.trials import Fidelity


def test_the_gates():
    assert [gate_of(level).snr_db for level in ("strict", None, "LOOSE", "42dB")] == [30, 20, 15, 42]
    assert "top-1" in gate_of(None).miss(Fidelity(32, agreement=0.93))
    assert not gate_of("loose").miss(Fidelity(16, agreement=0.93))
