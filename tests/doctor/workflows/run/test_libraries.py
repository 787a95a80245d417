"""`doctor run`: NNCF, exports and ONNX Runtime."""

import sys

import onnxruntime
import pytest


@pytest.mark.parametrize("name", ["current", "2023"])
def test_a_forward_that_accelerate_replaced(script, stack, name):
    program = script("""
        import nncf
        from accelerate import Accelerator
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)
            def forward(self, x):
                return self.b(self.a(x).relu())
        net = Accelerator(mixed_precision="bf16", cpu=True).prepare(Net().eval())
        data = nncf.Dataset(range(4), lambda _: torch.randn(1, 3, 4, 4))
        done = nncf.quantize(net, data, subset_size=4)  # fault: autocast-statistics
        print("quantizers:", sum(type(one).__name__.endswith("Quantizer") for one in done.modules()) > 2)
    """)
    result = program.assert_faults("--python", sys.executable if name == "current" else stack(name))
    assert "quantizers: True" in result.err


def test_a_wrapper_and_the_data_of_a_calibration(script):
    result = script("""
        import nncf, numpy as np, openvino
        class Inner:
            scaled = staticmethod(lambda x: x / 2)
            batched = staticmethod(lambda x: x[None])
        class Outer:
            inner = Inner()
        outer, items = Outer(), list(np.random.rand(4, 3).astype("f4"))
        model = openvino.convert_model(nn.Linear(3, 3), example_input=torch.rand(1, 3), input=[1, 3])
        data = nncf.Dataset(items, lambda x: outer.batched(outer.scaled(x)))
        nncf.quantize(model, data)  # fault: wrapper-lacks-attributes
        nncf.quantize(model, nncf.Dataset(items, Inner.batched))
        items[2][0] = np.inf
        nncf.quantize(model, nncf.Dataset(items, Inner.batched))  # fault: data-not-finite
    """).assert_faults()
    assert result.findings["wrapper-lacks-attributes"]["nodes"] == ["batched", "scaled"]


def test_an_export_that_is_wrong_on_other_inputs(script):
    result = script("""
        import io
        class Branches(nn.Module):
            def forward(self, x):
                if x.min() >= 0:  # fault: frozen-branch
                    return x * 2
                return -x
        class Keywords(nn.Module):
            def forward(self, x, scale=None, shift=None):
                return x * scale + shift
        x = torch.rand(2, 4)
        torch.onnx.export(Branches().eval(), x, "wrong.onnx", dynamo=False)
        torch.onnx.export(Keywords().eval(), (x, {"shift": x + 1, "scale": x * 3}), io.BytesIO(), dynamo=False)
        torch.onnx.export(nn.Linear(4, 2).eval(), (x,), dynamic_shapes=({0: "batch"},), verbose=False)
    """).assert_faults()
    assert result.json["ended"] == "finished"


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="it needs the CPU build")
def test_sessions(script):
    program = script(
        """
        def saved(name, body):
            head = '<ir_version: 8, opset_import: ["": 17]> model (int8[2] a, float[2] x) => (float[2] y)'
            onnx.save(onnx.parser.parse_model(f"{head} {{ {body} }}"), name)
            return name
        good = saved("good.onnx", "y = Relu(x)")
        session = ort.InferenceSession(good, providers=["CPUExecutionProvider"])
        session.set_providers(["CUDAExecutionProvider"])  # fault: provider-lost
        ort.InferenceSession(good, None, [("CUDAExecutionProvider", {})])  # fault: provider-lost
        bad = saved("bad.onnx", "d = Cast<to=11>(x) e = Erf(d) f = Atan(e) y = Cast<to=1>(f)")
        try:
            ort.InferenceSession(bad)
        except Exception:
            print("caught")
        session = ort.InferenceSession(bad)  # fault: no-kernel
        print(session.run(None, {"a": np.zeros(2, "i1"), "x": np.zeros(2, "f4")})[0])
        """,
        head="import numpy as np, onnx, onnx.parser, onnxruntime as ort",
    )
    result = program.assert_faults()
    assert "Atan" in result.findings["no-kernel"]["title"]
    assert result.findings["no-kernel"]["command"] == "doctor repair bad.onnx -o repaired.onnx"
    assert "caught\n[0. 0.]" in result.err
