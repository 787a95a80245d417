"""When the search gives up on a path that seems slower than the best."""

from types import SimpleNamespace

import pytest

from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.strategies import precision
from probes.api.models import Target
from probes.api.outcome import Status


@pytest.mark.parametrize(
    ("speedups", "could_win"), [([1.02], True), ([0.9, 1.1], True), ([0.9, 0.9], False), ([0.5], False)]
)
def test_a_close_loss_is_timed_again_and_a_loser_stays_out(monkeypatch, speedups, could_win):
    best, rival = (
        Evaluation(Candidate(Target(backend, "cpu", "int8")), Status.OK) for backend in ("onnxruntime", "nncf")
    )
    for one in (best, rival):
        one.timing, one.run = precision.Timing(10.0, 10.0), SimpleNamespace(config=None)
    evaluator = SimpleNamespace(session=None, dataset=SimpleNamespace(timed=None))
    search = precision.PrecisionSearch(
        SimpleNamespace(evaluator=evaluator, goal=SimpleNamespace(aim="speed"), say=print), None
    )
    left = list(speedups)
    monkeypatch.setattr(search, "best", lambda: best)
    monkeypatch.setattr(precision, "benchmark", lambda *_: [best.timing, rival.timing._replace(speedup=left.pop(0))])
    assert search.could_win(rival) is could_win
    assert not left
    assert could_win or not search.could_win(rival)
