"""The candidates that missed the gate and are faster than any that is as faithful, with the flag that admits each."""

import math
from collections.abc import Sequence
from dataclasses import replace

from doctor.evaluation.benchmark import LEAST_GAIN
from doctor.evaluation.criteria import gate_of
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator

_LOWEST_DB, _LARGEST_DROP = 10, 0.2


def _snr_db(evaluation: Evaluation) -> float:
    return evaluation.fidelity.judged_db if evaluation.fidelity else -math.inf


def on_the_front(tried: Sequence[Evaluation], winner: Evaluation | None, by_size: bool) -> list[Evaluation]:
    """From the most faithful, each clearly better than the one before."""
    front, to_beat = [], winner.cost(by_size) if winner else math.inf
    for evaluation in sorted((one for one in tried if one.miss), key=_snr_db, reverse=True):
        if LEAST_GAIN * evaluation.cost(by_size) < to_beat and _snr_db(evaluation) > 0:
            front.append(evaluation)
            to_beat = evaluation.cost(by_size)
    return front


def admitting_flags(evaluator: Evaluator, evaluation: Evaluation) -> list[str]:
    """The strictest of each kind under which its trial passes. None for one that was tried on only some inputs."""
    run, criteria, target = evaluation.run, evaluator.criteria, evaluation.target
    evaluator = evaluator.narrowed(evaluation.candidate.inputs)
    if not run or len(run.trial.compared) < len(evaluator.dataset.held_out(target)):
        return []
    trial, flags = run.trial._replace(scores=evaluation.scores or None), []
    if criteria.max_drop is None:
        levels = range(math.floor(min(_snr_db(evaluation), criteria.gate.snr_db)), _LOWEST_DB - 1, -1)
        passed = (db for db in levels if not replace(criteria, gate=gate_of(db)).miss(evaluator.model, target, trial))
        flags += [f"--fidelity {level}"] if (level := next(passed, None)) else []
    if evaluation.scores and not evaluator.model.generation:  # --max-drop would judge one forward pass
        drop = max(math.ceil(1000 * (evaluation.scores[0].drop + evaluation.scores[0].drop_error)), 1) / 1000
        by_metric = replace(
            criteria, max_drop=drop, drop_replaces_gate=criteria.max_drop is None or criteria.drop_replaces_gate
        )
        if drop <= _LARGEST_DROP and not by_metric.miss(evaluator.model, target, trial):
            flags.append(f"--max-drop {drop:g}")
    return flags
