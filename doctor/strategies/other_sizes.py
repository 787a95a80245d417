"""Whether the winner is also the fastest on the user's smallest and largest calls."""

import os
from collections.abc import Sequence

from doctor.evaluation.benchmark import BenchmarkError, benchmark
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import Dataset, shapes_of
from doctor.report import Finding, Severity
from doctor.wording import listed, typed
from probes.api.trials import Sample
from probes.runtime import npz

#: A call is of another size if the larger of two has this many times the values.
_OTHER_SIZE = 1.3
_ROUNDS = 3
#: Less than this is not worth choosing again for.
_CLEAR_GAIN = 1.15


def _values(sample: Sample) -> int:
    return max(sum(values.size for values in npz.load(sample.inputs).values()), 1)


def _other_calls(dataset: Dataset) -> list[Sample]:
    by_size = sorted(dataset.everything, key=lambda sample: os.path.getsize(sample.inputs))
    found: list[Sample] = []
    for sample in (by_size[0], by_size[-1]):
        ratios = (_values(sample) / _values(other) for other in (dataset.timed, *found))
        if all(max(ratio, 1 / ratio) > _OTHER_SIZE for ratio in ratios):
            found.append(sample)
    return found


def _shapes(sample: Sample) -> dict[str, str]:
    return {name: "x".join(map(str, shape)) for name, shape in shapes_of(sample).items() if shape}


def _size_in_words(sample: Sample) -> str:
    return ", ".join(dict.fromkeys(_shapes(sample).values()))


def compare(evaluator: Evaluator, winner: Evaluation, rivals: Sequence[Evaluation]) -> tuple[list[str], list[Finding]]:
    """A note on where it stays ahead, and a finding for each size at which it does not."""
    holds_at, findings = [], []
    configs = [one.run.config for one in (winner, *rivals) if one.run]
    for sample in _other_calls(evaluator.narrowed(winner.candidate.inputs).dataset) if rivals else ():
        try:
            _, *timings = benchmark(evaluator.session, configs, sample, _ROUNDS)
        except BenchmarkError:
            continue
        timing, rival = max(zip(timings, rivals, strict=True), key=lambda pair: pair[0].speedup)
        if not (timing.is_clearly_faster and timing.speedup > _CLEAR_GAIN):
            holds_at.append(_size_in_words(sample))
            continue
        title = f"At {_size_in_words(sample)}, {rival.path().id} is {timing.speedup:.1f}x as fast as the result"
        cause = (
            f"The result is the fastest at {_size_in_words(evaluator.dataset.timed)}, and your calls differ in size."
        )
        on_own_target = (
            other for other, one in zip(timings, rivals, strict=True) if one.target == evaluator.own_target
        )
        if (original := next(on_own_target, None)) and original.is_clearly_faster:
            cause += f" At this size it is slower than the original, with {1 / original.speedup:.2f}x its speed."
        flags = " ".join(f"--shape {typed(f'{name}={shape}')}" for name, shape in _shapes(sample).items())
        findings.append(
            Finding("winner-changes", Severity.WARNING, title, cause, "To choose for that size, add:", flags)
        )
    return [f"No other path is clearly faster at {listed(holds_at, 'or')}."] if holds_at else [], findings
