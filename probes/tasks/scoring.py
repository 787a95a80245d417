"""Turn a model's outputs into answers, and score those beside the original's."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from probes.api import wire
from probes.api.errors import BackendError
from probes.api.tasks import Annotation, Score, Scoring
from probes.api.trials import Sample
from probes.prediction.decoding import Decoder
from probes.runtime import npz
from probes.tasks import task_named
from probes.tasks.metrics import Metric, Row, Rows, groups_of
from probes.tasks.user_metric import MetricError, user_metric

_BLOCKS, _SHUFFLES = 20, 16


def save_annotations(path: str, annotations: Sequence[Annotation]) -> None:
    with open(path, "w", encoding="ascii") as file:
        json.dump(wire.encode(list(annotations)), file)


def annotations_of(sample: Sample) -> list[Annotation]:
    with open(sample.annotations, "rb") as file:
        return wire.decode(json.load(file))


def _as_original(rows: Rows) -> list[Row]:
    return [row._replace(answer=row.original) for row in rows]


def _without_each_block(rows: Rows) -> Iterator[Rows]:
    """For the jackknife. The rows of a group stay together, unless they are all of one."""
    groups = groups_of(rows) if len(groups_of(rows)) > 2 else [[row] for row in rows]
    blocks = min(len(groups), _BLOCKS)
    for block in range(blocks if blocks > 1 else 0):
        yield [row for number, group in enumerate(groups) if number % blocks != block for row in group]


def _standard_error(estimates: Sequence[float]) -> float:
    return math.sqrt((len(estimates) - 1) * np.var(estimates)) if estimates else 0.0


def _is_chance(metric: Metric, rows: Rows, original: float) -> bool:
    """The original does not beat what it scores on shuffled labels by twice their spread."""
    generator, groups, found = random.Random(0), groups_of(rows), []
    # The rows of a pair share one label, while the passages of a query have one each.
    parts = (
        groups if all(row.target == group[0].target for group in groups for row in group) else [[row] for row in rows]
    )
    for _ in range(_SHUFFLES):
        others = generator.sample(parts, len(parts))
        shuffled = [row._replace(target=other[0].target) for part, other in zip(parts, others) for row in part]
        found.append(metric.measure(_as_original(shuffled)))
    chance = [figure for figure in found if figure is not None] or [original]
    return bool((original - np.mean(chance)) * (-1 if metric.lower_is_better else 1) <= 2 * np.std(chance) + 1e-9)


def _score(metric: Metric, every_row: Rows, only_compares: bool, tests_labels: bool) -> Score | None:
    def figures(rows: Rows) -> tuple[float, float] | None:
        result, original = metric.measure(rows), metric.measure(_as_original(rows))
        return None if result is None or original is None else (result, original)

    rows = [row for row in every_row if row.target is not None or not metric.needs_labels]
    if not rows or not (whole := figures(rows)):
        return None
    parts: list[tuple[float, float]] = []
    for fewer in _without_each_block(rows):
        with suppress(MetricError):  # it may need a class that was left out
            parts += filter(None, [figures(fewer)])
    result, original = whole
    return Score(
        metric.name,
        result,
        _standard_error([one for one, _ in parts]),
        None if only_compares else original,
        result - original if metric.lower_is_better else original - result,
        _standard_error([one - other for one, other in parts]),
        len(rows),
        metric.lower_is_better,
        tests_labels and metric.needs_labels and (2 * len(rows) < len(every_row) or _is_chance(metric, rows, original)),
    )


class Scorer:
    """Gathers the answers of call after call."""

    def __init__(self, scoring: Scoring) -> None:
        processing = scoring.processing
        self._metric, self._task = scoring.metric, task_named(processing.task)
        self._uses_targets = scoring.uses_targets
        self._decode = getattr(Decoder(processing.folder, processing.decoding), self._task.decoder)
        self._rows: list[Row] = []
        self._failure = ""

    def add(self, sample: Sample, expected: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        if not sample.annotations:
            return
        annotations = annotations_of(sample)
        contexts = [annotation.context for annotation in annotations]
        try:
            with np.errstate(all="ignore"):
                answers, originals = self._decode(outputs, contexts), self._decode(expected, contexts)
            if not len(answers) == len(originals) == len(annotations):
                raise ValueError(f"{len(annotations)} items got {len(answers)} answers")
        except (ValueError, LookupError, TypeError) as error:
            self._failure = f"its outputs are not those of its task: {error}"
            return
        for answer, original, (item, label, target, group, _) in zip(answers, originals, annotations):
            self._rows.append(Row(answer, original, item, label, target if self._uses_targets else None, group))

    def _scores(self, tests_labels: bool) -> list[Score]:
        found: list[Any] = []
        with np.errstate(all="ignore"):
            if self._metric:
                own = user_metric(*self._metric, self._rows)
                if not (score := _score(own, self._rows, False, False)):
                    raise MetricError("it gives no finite number")
                found.append(score)
            others = [one for one in self._task.metrics if not found or one.name != found[0].name]
            found += [_score(metric, self._rows, not metric.needs_labels, tests_labels) for metric in others]
        return [score for score in found if score and math.isfinite(score.result + score.error + score.drop_error)]

    def result(self, tests_labels: bool = False) -> tuple[list[Score], str]:
        """The scores, the user's own first, or else why there are none.

        ``tests_labels`` also finds out whether the labels mean anything.
        """
        try:
            return ([], self._failure) if self._failure or not self._rows else (self._scores(tests_labels), "")
        except (MetricError, BackendError) as error:
            return [], str(error)
        except ValueError as error:
            return [], f"its answers cannot be compared: {error}"


def of_original(scoring: Scoring, samples: Sequence[Sample]) -> tuple[list[Score], str]:
    """From the outputs that were recorded."""
    scorer = Scorer(scoring)
    for sample in samples:
        expected = npz.load(sample.expected)
        scorer.add(sample, expected, expected)
    return scorer.result(tests_labels=True)
