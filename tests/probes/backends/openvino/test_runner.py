"""The runner that a result's users get."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

from probes.runtime.in_process import quietly

MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[n, 512] x) => (float[n, 512] y) { y = Neg(x) }'


def test_threads_and_other_sizes_each_get_their_own_result(tmp_path):
    with quietly():
        from probes.backends.openvino.runner import Runner
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    settings = {"device": "CPU", "config": {"INFERENCE_PRECISION_HINT": "f32"}, "usual_shapes": {"x": [64, 512]}}
    runner = Runner(str(tmp_path / "model.onnx"), settings, ["y"])
    calls = [np.full((64 - number % 2, 512), number, "float32") for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: runner({"x": x})["y"], calls))
    assert all(np.array_equal(result, -x) for result, x in zip(results, calls, strict=True))


def test_integers_that_it_would_cut_are_refused(tmp_path):
    with quietly():
        from probes.backends.openvino.runner import Runner
    onnx.save(onnx.parser.parse_model(MODEL.replace("float", "int64")), tmp_path / "model.onnx")
    runner = Runner(str(tmp_path / "model.onnx"), {"device": "CPU", "config": {}, "usual_shapes": None}, ["y"])
    assert runner({"x": np.full((1, 512), 2**30)})["y"][0, 0] == -(2**30)
    with pytest.raises(ValueError, match="32 bits"):
        runner({"x": np.full((1, 512), 2**40)})
