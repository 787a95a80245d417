"""Each scenario as a script. A function here has its scenario's name."""

from probes.api.outcome import Cell
from probes.backends.nncf import script as nncf_script
from probes.backends.torch.script import IMPORTS, tensor_lines
from probes.case import Case
from probes.cell import case_of
from probes.scenarios import EXPORTED
from probes.script_parts import around

_AUTOCAST = """import nncf
import nncf.torch
import torch
import torch.utils.cpp_extension
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters

torch.utils.cpp_extension.load = None  # NNCF then uses plain torch, and compiles no C++

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3)

    def forward(self, x):
        return self.second(torch.relu(self.first(x)))

def quantizers(model):
    data = nncf.Dataset([torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)], torch.clone)
    old = nncf.__version__.startswith("2.")
    advanced = None if old else AdvancedQuantizationParameters(disable_bias_correction=True)
    model = nncf.quantize(model.eval(), data, subset_size=1, advanced_parameters=advanced)
    return sum(type(module).__name__.endswith("Quantizer") for module in model.modules())

control = quantizers(Net())
model = Net()
original = model.forward

def forward(x):  # what accelerate's mixed precision puts on the instance
    on_cpu = "{dtype}" == "bfloat16" or torch.__version__ >= "2.2"
    with torch.autocast("cpu" if on_cpu else "cuda", dtype=torch.{dtype}):
        return original(x).float()

model.forward = forward
count = quantizers(model)
if count != control:
    raise SystemExit(f"wrong: {{count}} quantizers, and {{control}} without the wrapper")
print(f"ok: {{count}} quantizers, as without the wrapper")
"""

_EXPORT = """
class Net(torch.nn.Module):
    def forward(self, x):
        return {call}

import inspect, io
file = io.BytesIO()
route = {{"dynamo": False}} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {{}}
torch.onnx.export(Net().eval(), (x,), file, input_names=["x"], opset_version=17, **route)

import onnxruntime
session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
outputs = session.run(None, {{"x": inputs["x"]}})"""


def autocast_statistics(cell: Cell) -> str:
    return _AUTOCAST.format(dtype=cell.dtype)


def int8_saturation(cell: Cell) -> str:
    return nncf_script.script(case_of(cell._replace(op="matmul")), cell.device, overflow_fix=False)


def onnx_export(cell: Cell) -> str:
    case = Case(EXPORTED, cell.dtype)
    body = f"{IMPORTS}\n{tensor_lines(case, cell.device)}{_EXPORT.format(call=case.torch)}"
    return around(body, case, cell.device, case.inputs)
