"""The figures to ship by. Each is a function of rows, and gives None where these rows cannot show it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

_MOST_NEIGHBOURS, _RANKS_COUNTED, _LEAST_OVERLAP = 10, 10, 0.5
_FEWEST_ROWS = 8


class Row(NamedTuple):
    """One item, with a model's answer and the original's."""

    answer: Any
    original: Any
    item: Any = None
    label: Any = None
    target: Any = None
    group: str = ""


Rows = Sequence[Row]


class Metric(NamedTuple):
    name: str
    measure: Callable[[Rows], float | None]
    #: It gets only the rows that have a target. Any other metric holds the answers against the original's.
    needs_labels: bool = False
    lower_is_better: bool = False


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None


def groups_of(rows: Rows) -> list[list[Row]]:
    """A row with no group is one by itself."""
    found = defaultdict(list)
    for number, row in enumerate(rows):
        found[row.group or number].append(row)
    return list(found.values())


def _top_class(scores: np.ndarray) -> int:
    return int(scores.argmax() if scores.size > 1 else scores.item() > 0.5)


def _accuracy(rows: Rows) -> float | None:
    return _mean([_top_class(row.answer) == row.target for row in rows])


def _changed_predictions(rows: Rows) -> float | None:
    return _mean([_top_class(row.answer) != _top_class(row.original) for row in rows])


def _chosen(scores: np.ndarray) -> list[int]:
    return np.flatnonzero(scores > 0.5).tolist()


def _set_accuracy(rows: Rows) -> float | None:
    return _mean([_chosen(row.answer) == row.target for row in rows])


def _changed_sets(rows: Rows) -> float | None:
    return _mean([_chosen(row.answer) != _chosen(row.original) for row in rows])


def _unit(vectors: Sequence[np.ndarray]) -> np.ndarray:
    stacked = np.stack(vectors).astype(np.float64)
    return stacked / np.maximum(np.linalg.norm(stacked, axis=1, keepdims=True), 1e-30)


def _cosine(rows: Rows) -> float | None:
    return _mean((_unit([row.answer for row in rows]) * _unit([row.original for row in rows])).sum(axis=1))


def _similarities(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Of each with each other one."""
    similarities = _unit(vectors) @ _unit(vectors).T
    np.fill_diagonal(similarities, -np.inf)
    return similarities


def _distinct(rows: Rows) -> list[Row]:
    """A query that stands in several pairs would be its own nearest neighbour."""
    return list({str(row.item) if row.item else number: row for number, row in enumerate(rows)}.values())


def _neighbours_kept(rows: Rows) -> float | None:
    """The share of each item's nearest neighbours that are among its nearest for the original, too."""
    if len(rows := _distinct(rows)) < _FEWEST_ROWS:
        return None
    nearest = min(_MOST_NEIGHBOURS, len(rows) // 4)
    found = np.argpartition(-_similarities([row.answer for row in rows]), nearest, axis=1)[:, :nearest]
    true = _similarities([row.original for row in rows])
    least = np.partition(true, -nearest, axis=1)[:, -nearest, None]
    return _mean(np.take_along_axis(true, found, axis=1) >= least - 1e-6)


def _neighbour_accuracy(rows: Rows) -> float | None:
    """How often an item's nearest neighbour has its label."""
    if len(rows) < _FEWEST_ROWS or any(row.group for row in rows):
        return None
    nearest = _similarities([row.answer for row in rows]).argmax(axis=1)
    return _mean([row.target == rows[other].target for row, other in zip(rows, nearest)])


def _ranks(values: Sequence[float]) -> np.ndarray:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2


def _spearman(rows: Rows) -> float | None:
    """Between the labels of pairs and the cosines of their two texts."""
    pairs = [pair for pair in groups_of(rows) if len(pair) == 2 and isinstance(pair[0].target, float)]
    cosines = [float(np.prod(_unit([row.answer for row in pair]), axis=0).sum()) for pair in pairs]
    targets = [pair[0].target for pair in pairs]
    if len(set(targets)) < 2:
        return None
    return float(np.corrcoef(_ranks(cosines), _ranks(targets))[0, 1]) if len(set(cosines)) > 1 else 0.0


def _concordance(groups: Sequence[Rows], truth: Callable[[Row], float]) -> float | None:
    """Of each two rows of a group that ``truth`` tells apart: the share that the answers order alike. A tie is half."""
    agreeing = pairs = 0.0
    for rows in groups:
        true, scores = np.array([truth(row) for row in rows]), np.array([row.answer for row in rows], np.float64)
        above = true[:, None] > true
        agreeing, pairs = agreeing + ((np.sign(scores[:, None] - scores)[above] + 1) / 2).sum(), pairs + above.sum()
    return float(agreeing / pairs) if pairs else None


def _queries(rows: Rows) -> list[Rows]:
    """Passages compete within their query. Where most queries have only one, all the rows do."""
    several: list[Rows] = [group for group in groups_of(rows) if len(group) > 1]
    return several if 2 * sum(map(len, several)) > len(rows) else [rows]


def _rank_agreement(rows: Rows) -> float | None:
    return _concordance(_queries(rows), lambda row: float(row.original))


def _auc(rows: Rows) -> float | None:
    return _concordance([rows], lambda row: row.target)


def _discounted_gain(gains: Sequence[float]) -> float:
    return sum(gain / np.log2(rank + 2) for rank, gain in enumerate(gains[:_RANKS_COUNTED]))


def _ndcg(rows: Rows) -> float | None:
    """A tie goes against the model."""
    found = []
    for query in _queries(rows):
        gains = [max(row.target, 0.0) for row in sorted(query, key=lambda row: (-row.answer, row.target))]
        if len(set(gains)) > 1:
            found.append(_discounted_gain(gains) / _discounted_gain(sorted(gains, reverse=True)))
    return _mean(found) if len(found) > 1 else None


def _f1(counts: Sequence[tuple[int, int, int]]) -> float | None:
    """From each item's number of matches, of answers and of what they should be."""
    matched, found, wanted = np.sum(counts, axis=0)
    return float(2 * matched / (found + wanted)) if found + wanted else None


def _spans(entities: Sequence[Mapping[str, Any]]) -> set[tuple[Any, ...]]:
    """The pieces of one word may each begin an entity. Labels are for whole words, so those are joined."""
    spans: list[list[Any]] = []
    for entity in entities:
        if spans and spans[-1][1:] == [entity["start"], entity["entity_group"]]:
            spans[-1][1] = entity["end"]
        else:
            spans.append([entity["start"], entity["end"], entity["entity_group"]])
    return set(map(tuple, spans))


def _set_f1(pairs: Sequence[tuple[set[Any], set[Any]]]) -> float | None:
    return _f1([(len(found & wanted), len(found), len(wanted)) for found, wanted in pairs])


def _entity_f1(rows: Rows) -> float | None:
    return _set_f1([(_spans(row.answer), set(map(tuple, row.target))) for row in rows])


def _matched_entities(rows: Rows) -> float | None:
    return _set_f1([(_spans(row.answer), _spans(row.original)) for row in rows])


def _overlap(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    """Intersection over union."""

    def area(box: Mapping[str, float]) -> float:
        return max(box["xmax"] - box["xmin"], 0) * max(box["ymax"] - box["ymin"], 0)

    shared = area({side: (max if side.endswith("min") else min)(one[side], other[side]) for side in one})
    return 1.0 if one == other else shared / max(area(one) + area(other) - shared, 1e-30)


def _box_matches(found: Sequence[Mapping[str, Any]], wanted: Sequence[Mapping[str, Any]]) -> int:
    left = list(found)
    for box in sorted(wanted, key=lambda box: -box["score"]):
        overlaps = [_overlap(box["box"], one["box"]) if one["label"] == box["label"] else 0 for one in left]
        if overlaps and max(overlaps) >= _LEAST_OVERLAP:
            del left[int(np.argmax(overlaps))]
    return len(found) - len(left)


def _matched_boxes(rows: Rows) -> float | None:
    return _f1([(_box_matches(row.answer, row.original), len(row.answer), len(row.original)) for row in rows])


def _label_recall(rows: Rows) -> float | None:
    """The share of pictures with a box of the picture's label."""
    return _mean([any(box["label"] == row.target for box in row.answer) for row in rows])


def _edits(heard: Sequence[str], said: Sequence[str]) -> int:
    distances = list(range(len(said) + 1))
    for row, word in enumerate(heard, 1):
        above, distances = distances, [row]
        for column, other in enumerate(said):
            distances.append(min(above[column] + (word != other), above[column + 1] + 1, distances[column] + 1))
    return distances[-1]


def error_rate(pairs: Sequence[tuple[str, str]]) -> float | None:
    """Letter case and punctuation do not count."""
    words = [[re.findall(r"\w+(?:'\w+)*", text.casefold().replace("\u2019", "'")) for text in pair] for pair in pairs]
    total = sum(len(said) for _, said in words)
    return sum(_edits(heard, said) for heard, said in words if heard != said) / total if total else None


def _word_error_rate(rows: Rows) -> float | None:
    return error_rate([(row.answer, row.target) for row in rows])


def _changed_words(rows: Rows) -> float | None:
    return error_rate([(row.answer, row.original) for row in rows])


ACCURACY = Metric("accuracy", _accuracy, needs_labels=True)
CHANGED_PREDICTIONS = Metric("changed_predictions", _changed_predictions, lower_is_better=True)
SET_ACCURACY = ACCURACY._replace(measure=_set_accuracy)
CHANGED_SETS = CHANGED_PREDICTIONS._replace(measure=_changed_sets)
COSINE = Metric("cosine", _cosine)
NEIGHBOURS_KEPT = Metric("neighbours_kept", _neighbours_kept)
NEIGHBOUR_ACCURACY = Metric("neighbour_accuracy", _neighbour_accuracy, needs_labels=True)
SPEARMAN = Metric("spearman", _spearman, needs_labels=True)
RANK_AGREEMENT = Metric("rank_agreement", _rank_agreement)
AUC = Metric("auc", _auc, needs_labels=True)
NDCG = Metric("ndcg", _ndcg, needs_labels=True)
ENTITY_F1 = Metric("entity_f1", _entity_f1, needs_labels=True)
MATCHED_ENTITIES = Metric("matched_entities", _matched_entities)
MATCHED_BOXES = Metric("matched_boxes", _matched_boxes)
LABEL_RECALL = Metric("label_recall", _label_recall, needs_labels=True)
WORD_ERROR_RATE = Metric("word_error_rate", _word_error_rate, needs_labels=True, lower_is_better=True)
CHANGED_WORDS = Metric("changed_words", _changed_words, lower_is_better=True)
