"""A small model that gains from int8, its inputs, and a place for the result."""

import numpy as np
import pytest

MLP = """mlp (float[batch, 256] x) => (float[batch, 256] y, float[batch, 256] a) {
    a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Relu(c)  y = MatMul(d, w3) }"""


@pytest.fixture
def mlp(model, normal):
    return model(MLP, **{f"w{number}": normal(256, 256) / 16 for number in (1, 2, 3)})


@pytest.fixture
def data(tmp_path, normal):
    def write(number=40, make=lambda: {"x": normal(4, 256)}):
        (tmp_path / "data").mkdir()
        for position in range(number):
            np.savez(tmp_path / "data" / f"{position:02}.npz", **make())
        return tmp_path / "data"

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "résultat ici"
