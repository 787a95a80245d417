"""Make the real libraries fail, and write each traceback to a file named for its kind: ``provoke.py FOLDER``."""

import os
import sys
import traceback

from probes.runtime.loading import send_nothing

send_nothing()
os.chdir(sys.argv[1])
sys.modules["transformers"] = None  # coremltools would spend seconds on importing it

import coremltools as ct  # noqa: E402
import nncf  # noqa: E402
import numpy as np  # noqa: E402
import onnx  # noqa: E402
import onnx.parser  # noqa: E402
import onnxruntime  # noqa: E402
import openvino  # noqa: E402
import torch  # noqa: E402

X = torch.ones(1, 4)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Tiler:
    pass


def model(body, x="float[1,1,2,2]", y="float[1,1,2,2]", ir=8, opset=17):
    head = f'<ir_version: {ir}, opset_import: ["": {opset}, "com.microsoft": 1, "session": 1]>'
    return onnx.parser.parse_model(f"{head} g ({x} x) => ({y} y) {{ {body} }}")


def session(source):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def without_its_data():
    graph = model("y = Add(x, w)")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1, 2, 2), np.float32), "w"))
    onnx.save(graph, "split.onnx", save_as_external_data=True, location="split.onnx.data", size_threshold=0)
    os.unlink("split.onnx.data")
    return "split.onnx"


def to_coreml(function):
    ct.convert(torch.jit.trace(Calls(function).eval(), X), inputs=[ct.TensorType(shape=X.shape)], skip_model_load=True)


def quantize(items, transform):
    nncf.quantize(openvino.convert_model(torch.nn.Linear(4, 4), example_input=X), nncf.Dataset(items, transform))


def transform_fn(item):
    return Tiler().resize(item)


HALF = "float16[1,1,2,2]"
SCALES = "f = Constant<value = float[4] {1, 1, 1, 1}>() s = Cast<to = 10>(f)"
FAULTS = {
    "cpu-half-kernel.cdist": lambda: torch.cdist(X.half(), X.half()),
    "cpu-half-kernel.inv": lambda: torch.linalg.inv(torch.eye(2).half()),
    "cpu-half-kernel.fft": lambda: torch.fft.rfft(X.bfloat16()),
    "dtype-kernel": lambda: X.long().softmax(-1),
    "needs-wider-dtype": lambda: X.bfloat16().numpy(),
    "mixed-dtypes.linear": lambda: torch.nn.Linear(4, 4).half()(X),
    "mixed-dtypes.matmul": lambda: X.double() @ X.T,
    "mixed-dtypes.conv": lambda: torch.nn.Conv1d(1, 1, 1).half()(X),
    "mixed-dtypes.norm": lambda: torch.nn.LayerNorm(4).half()(X),
    "float16-constant": lambda: X.half().masked_fill(X > 0, -1e9),
    "nan-output": lambda: torch.multinomial(X * float("nan"), 1),
    "quantized-backend": lambda: torch.ao.nn.quantized.Linear(4, 4)(X),
    "export-lacks-op": lambda: torch.onnx.export(Calls(torch.special.bessel_j0), (X,), "a.onnx", dynamo=False),
    "export-opset-too-low": lambda: torch.onnx.export(
        Calls(torch.triu), (X,), "a.onnx", dynamo=False, opset_version=11
    ),
    "ir-version": lambda: session(model("y = Neg(x)", ir=99)),
    "opset-version": lambda: session(model("y = Neg(x)", opset=99)),
    "float16-scales": lambda: session(model(f"{SCALES} y = Resize(x, , s)", HALF, HALF)),
    "stale-type": lambda: session(model("y = Cast<to = 1>(x)", y=HALF)),
    "mixed-types": lambda: session(model("h = Cast<to = 10>(x) y = Add(x, h)")),
    "other-provider-op": lambda: session(model("y = com.microsoft.NhwcConv(x, x)", y="float[]")),
    "no-kernel": lambda: session(model("y = Det(x)", "double[2,2]", "double")),
    "unknown-op": lambda: session(model("y = session.Warp(x)")),
    "invalid-graph": lambda: session(model("y = Add(x, gone)")),
    "not-onnx": lambda: session(b"version 1 of a pointer"),
    "external-data.runtime": lambda: session(without_its_data()),
    "external-data.onnx": lambda: onnx.load(without_its_data()),
    "external-data.openvino": lambda: openvino.Core().read_model(without_its_data()),
    "input-dtype": lambda: session(model("y = Neg(x)")).run(None, {"x": np.ones((1, 1, 2, 2))}),
    "input-names": lambda: session(model("y = Neg(x)")).run(None, {"z": X.numpy()}),
    "input-shape": lambda: session(model("y = Neg(x)")).run(None, {"x": X.numpy()}),
    "openvino-lacks-op.torch": lambda: openvino.convert_model(Calls(torch.special.bessel_j0), example_input=X),
    "openvino-lacks-op.onnx": lambda: openvino.Core().read_model(model("y = session.Warp(x)").SerializeToString()),
    "openvino-device": lambda: openvino.Core().get_property("ABSENT", "FULL_DEVICE_NAME"),
    "calibration-empty": lambda: quantize([], None),
    "calibration-items": lambda: quantize([(X.numpy(), np.ones(1))], None),
    "wrapper-attributes": lambda: quantize([X], transform_fn),
    "coreml-lacks-op": lambda: to_coreml(torch.special.bessel_j0),
    "coreml-rank": lambda: to_coreml(lambda x: x.reshape(1, 1, 1, 1, 2, 2) * 2),
    "coreml-source": lambda: ct.convert(object()),
}

for name, fault in FAULTS.items():
    with open(f"{name}.log", "w", encoding="utf-8") as file:
        try:
            fault()
        except Exception:
            traceback.print_exc(file=file)
