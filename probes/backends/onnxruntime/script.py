"""An ONNX Runtime cell as a script."""

from probes.backends.onnxruntime import INT4_KERNELS, narrow_types
from probes.case import Case
from probes.dtypes import HALVES, LOW_PRECISION
from probes.onnx_graph.expression import BFLOAT16_OPSET
from probes.script_parts import around, model_lines

_OPEN = """import json, os, tempfile
import onnxruntime as ort
{preload}
def start(model):
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = os.path.join(tempfile.mkdtemp(), "profile")
    listed = [name for name in ort.get_available_providers() if name.lower() == "{device}executionprovider"]
    session = ort.InferenceSession(model, options, providers=listed or ["CPUExecutionProvider"], enable_fallback=0)
    if not listed or listed[0] not in session.get_providers():
        raise SystemExit("unavailable: the session is not on {device}")
    return session
"""

_CUDA = 'if hasattr(ort, "preload_dlls"):\n    ort.preload_dlls()\n'
_PRELOAD = {"cuda": _CUDA, "tensorrt": f"try:\n    import tensorrt_libs\nexcept ImportError:\n    pass\n{_CUDA}"}

_RETRY = """try:
    session = start(model)
except Exception as error:
    if "Type Error" not in str(error):
        raise
    # Many ops admit bfloat16 only in a later opset.
    {model}
    session = start(model)"""

_RUN = """outputs = session.run(None, inputs)
with open(session.end_profiling()) as profile:
    kernels = [event["args"] for event in json.load(profile) if event["name"].endswith("_kernel_time")]
for kernel in kernels:
    types = {{name for tensor in kernel["input_type_shape"] + kernel["output_type_shape"] for name in tensor}}
    print(kernel["op_name"], "ran on", kernel["provider"], "with", sorted(types))
    if not any(word in kernel["op_name"] for word in ("Cast", "Memcpy", "uantizeLinear")):
"""


def _emulation_lines(case: Case, device: str) -> str:
    narrow = narrow_types(case.asked)
    tests = {"cpu": 'kernel["provider"] == "CPUExecutionProvider"'} if device != "cpu" else {}
    if device == "tensorrt":
        tests["cuda"] = 'kernel["provider"] == "CUDAExecutionProvider"'
    if case.asked in (*HALVES, "int8", *LOW_PRECISION):
        tests["float32"] = f'"float" in types and types.isdisjoint({sorted(narrow)})'
    if case.asked == "int4":
        tests["float32"] = f'not any(one["op_name"] in {INT4_KERNELS} for one in kernels)'
    lines = [f'        if {test}:\n            ran_as = "{name}"' for name, test in reversed(tests.items())]
    return _RUN.format() + "\n".join(lines) if lines else "outputs = session.run(None, inputs)"


def script(case: Case, device: str) -> str:
    start = "session = start(model)"
    if case.dtype == "bfloat16" and case.opset < BFLOAT16_OPSET:
        start = _RETRY.format(model=model_lines(case, BFLOAT16_OPSET).replace("\n", "\n    "))
    opening = _OPEN.format(device=device, preload=_PRELOAD.get(device, ""))
    body = "\n".join([opening, model_lines(case), start, _emulation_lines(case, device)])
    return around(body, case, device, case.feeds)
