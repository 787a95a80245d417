"""The calls that are made from a real one."""

import numpy as np
import pytest

from doctor.models.edge_cases import left_padded


@pytest.mark.parametrize(
    ("ids", "real"), [([1, 5, 6, 2, 0, 0, 0, 0], [1, 5, 6, 2]), ([1, 3, 4, 5, 6, 7, 8, 2], [1, 3, 4, 5, 6, 2])]
)
def test_padding_on_the_left_leaves_a_whole_text(ids, real):
    rows = np.array([ids, [1, 9, 2, 0, 0, 0, 0, 0]])
    (call,) = left_padded({"input_ids": rows, "attention_mask": np.sign(rows)})
    assert call["attention_mask"][0].tolist() == [0] * (8 - len(real)) + [1] * len(real)
    assert call["input_ids"][0, -len(real) :].tolist() == real
    assert (call["input_ids"][1].tolist(), call["attention_mask"][1].sum()) == (rows[1].tolist(), 3)
