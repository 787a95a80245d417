"""GPTQ, through ONNX Runtime's own quantizer and kernels."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from probes.api.models import ONNX, ModelFile
from probes.api.recipes import BuildRequest
from probes.backends.onnxruntime.recipes import BlockInt4Weights


def test_it_lowers_the_error_on_other_inputs_and_leaves_kept_layers_alone(tmp_path):
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(128, 48)).astype("float32") for name in ("rounded", "kept")}
    mixing = random.normal(size=(8, 128))
    seen, unseen = (
        (random.normal(size=(256, 8)) @ mixing + 0.1 * random.normal(size=(256, 128))).astype("float32") for _ in "ab"
    )
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", f"{name}_weight"], [name], name) for name in weights],
        "two products",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", 128])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 48]) for name in weights],
        [numpy_helper.from_array(values, f"{name}_weight") for name, values in weights.items()],
    )
    path, calls = str(tmp_path / "model.onnx"), [str(tmp_path / "seen.npz")]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    np.savez(calls[0], x=seen)

    def errors(uses_gptq):
        (folder := tmp_path / str(uses_gptq)).mkdir()
        request = BuildRequest(ModelFile(path, ONNX), (), str(folder), calls, calls)
        built = BlockInt4Weights(keep=("kept",), uses_gptq=uses_gptq).build(request)
        found = onnxruntime.InferenceSession(built.path).run(list(weights), {"x": unseen})
        return [np.square(one - unseen @ weight).mean() for one, weight in zip(found, weights.values(), strict=True)]

    (plain, plain_kept), (fitted, fitted_kept) = errors(False), errors(True)
    assert fitted < plain / 2
    assert fitted_kept == plain_kept
