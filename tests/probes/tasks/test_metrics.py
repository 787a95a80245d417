"""Each metric against a figure worked out by hand, and labels as people write them."""

import numpy as np
import pytest

from probes.tasks import labels, metrics
from probes.tasks.metrics import Row


def box(left, label="cat", score=0.9):
    return {"score": score, "label": label, "box": {"xmin": left, "ymin": 0, "xmax": left + 10, "ymax": 10}}


def entity(start, end, kind="PER"):
    return {"start": start, "end": end, "entity_group": kind}


def test_two_boxes_fewer_is_a_small_loss():
    wanted = [box(20 * number) for number in range(71)]
    found = [box(20 * number + 1) for number in range(69)][::-1]
    assert metrics.MATCHED_BOXES.measure([Row(found, wanted)]) == pytest.approx(2 * 69 / 140)
    assert metrics.MATCHED_BOXES.measure([Row([box(0, "dog"), box(6), box(1), box(2)], [box(0)])]) == 2 / 5
    assert metrics.MATCHED_BOXES.measure([Row([], [])]) is None


def test_word_error_rate_is_over_all_words():
    rows = [Row("THE CAT SAT DOWN", "", target="The cat sat."), Row("IT'S", "", target="it\u2019s a big dog, no?")]
    assert metrics.WORD_ERROR_RATE.measure(rows) == (1 + 4) / (3 + 5)


def test_ranks_count_within_a_query():
    scores = {"a": [(3, 3, 1), (2, 1, 0), (1, 2, 0)], "b": [(10, 30, 1), (20, 20, 0)]}
    rows = [
        Row(one, original, target=target, group=query) for query in scores for one, original, target in scores[query]
    ]
    assert metrics.RANK_AGREEMENT.measure(rows) == 2 / 4
    assert metrics.NDCG.measure(rows) == pytest.approx((1 + 1 / np.log2(3)) / 2)
    assert metrics.AUC.measure(rows) == 4 / 6


def test_a_constant_score_earns_nothing():
    rows = [Row(0.0, rank, target=float(rank == 1), group=query) for query in "ab" for rank in (1, 0)]
    assert metrics.RANK_AGREEMENT.measure(rows) == 0.5
    assert metrics.NDCG.measure(rows) == pytest.approx(1 / np.log2(3))


def test_neighbours_survive_a_rotation_and_not_a_shuffle():
    generator = np.random.default_rng(0)
    vectors, rotation = generator.normal(size=(60, 16)), np.linalg.qr(generator.normal(size=(16, 16)))[0]
    rotated, shuffled = (
        [Row(*pair) for pair in zip(one, vectors, strict=True)] for one in (vectors @ rotation, vectors[::-1])
    )
    assert metrics.NEIGHBOURS_KEPT.measure(rotated) == 1
    assert metrics.COSINE.measure(rotated) < 0.5
    assert metrics.NEIGHBOURS_KEPT.measure(shuffled) < 0.3


def test_the_pieces_of_a_word_are_one_entity():
    rows = [Row([entity(0, 3), entity(3, 6), entity(10, 12, "LOC")], [], target=[[0, 6, "PER"], [10, 14, "LOC"]])]
    assert metrics.ENTITY_F1.measure(rows) == 0.5


@pytest.mark.parametrize(
    ("given", "classes", "names", "targets"),
    [
        (["Positive", "negative", "meh"], ["NEGATIVE", "POSITIVE"], (), [1, 0, None]),
        (["tabby_cat", "tench"], ["tench, Tinca tinca", "tabby, tabby cat"], (), [1, 0]),
        (["1", "0", "-1"], ["NEGATIVE", "POSITIVE"], (), [1, 0, None]),
        (["1", "2"], ["bad", "good"], (), [None, None]),
        (["1", "2"], ["2", "1"], (), [1, 0]),
        (["0", "1"], ["NEGATIVE", "POSITIVE"], ["positive", "negative"], [1, 0]),
        (["dog", "cat"], ["LABEL_0", "LABEL_1"], (), [1, 0]),
        (["dog", "cat"], ["LABEL_0", "LABEL_1", "LABEL_2"], (), [None, None]),
        (["-1", "1"], ["LABEL_0", "LABEL_1"], (), [0, 1]),
        (["neg", "pos"], ["NEGATIVE", "POSITIVE"], (), [0, 1]),
        (["bad", "positive"], ["NEGATIVE", "POSITIVE"], (), [None, None]),
        (["0", "1", "unsure"], [], (), [0, 1, None]),
        (["True", "False"], ["LABEL_0", "LABEL_1"], (), [1, 0]),
    ],
)
def test_classes(given, classes, names, targets):
    assert labels.classes(labels.Labelled(given, given, given, names), {"labels": classes}) == targets


@pytest.mark.parametrize(
    "label",
    [
        ["B-PER", "I-PER", "O", "B-PER"],
        "B-PER I-PER O B-PER",
        [1, 2, 0, 1],
        [[0, 6, "PER"], [11, 13, "PER"]],
        [{"start": 0, "end": 6, "label": "PER"}, {"start": 11, "end": 13, "label": "PER"}],
    ],
)
def test_entities(label):
    found = labels.entities(labels.Labelled(["Al Roe met Jo"], [label]), {"labels": ["O", "B-PER", "I-PER"]})
    assert found == [[[0, 6, "PER"], [11, 13, "PER"]]]


def test_several_labels_at_once():
    given = ["b, a", [1, 1, 0], [1, 0], "x"]
    assert labels.class_sets(labels.Labelled(given, given), {"labels": [*"abc"]}) == [[0, 1], [0, 1], [0, 1], None]
    assert metrics.CHANGED_SETS.measure([Row(np.array([0.9, 0.1, 0.8]), np.array([0.9, 0.8, 0.1]))]) == 1
