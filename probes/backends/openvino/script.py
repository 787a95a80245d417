"""An OpenVINO cell as a script."""

from probes import dtypes
from probes.backends.openvino import FUSED, HINTS, PLUMBING, PRODUCTS
from probes.backends.torch.script import module_lines
from probes.case import Case
from probes.script_parts import around, model_lines

IMPORTS = """import openvino as ov
if not hasattr(ov, "Core"):
    import openvino.runtime as ov
core = ov.Core()
"""

_RUN = """try:
    compiled = core.compile_model(model, "{device}", {{"INFERENCE_PRECISION_HINT": "{hint}"}})
except RuntimeError:
    compiled = core.compile_model(model, "{device}", {{"INFERENCE_PRECISION_HINT": "f32"}})
outputs = list(compiled([inputs[name] for name in {fed}]).values())
layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
layers = [[str(getattr(info[key], "value", info[key])) for key in ("layerType", "runtimePrecision")] for info in layers]
print(layers)
used = {{precision.lower().replace("fp", "f") for kind, precision in layers if kind not in {plumbing}}}{narrowed}
ran_as = {substitute}"""

_THE_WORK = f"""
products = {{precision for kind, precision in layers if kind in {PRODUCTS}}}
apart = {{precision for kind, precision in layers if kind not in {(*PLUMBING, FUSED)}}}
floats = {{precision.lower().replace("fp", "f") for precision in products or apart}} & {{"f32", "f16", "bf16"}}
own = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
used = floats if floats and own == "HINT" else {{own}}"""

_SHORT = {"float64": "f64", "int64": "i64", "int32": "i32", "int8": "i8", "uint8": "u8", "bool": "boolean", **HINTS}


def run_lines(case: Case, device: str) -> str:
    own = {_SHORT.get(case.asked, case.asked), *(["u8"] if case.quantized or case.asked == "bool" else [])}
    if case.asked in dtypes.FLOATS:
        substitute = f"sorted(used.intersection({sorted({_SHORT[dtype] for dtype in dtypes.FLOATS} - own)}))"
    elif case.asked in dtypes.LOW_PRECISION:
        ports = "(port for node in compiled.get_runtime_model().get_ops() for port in node.outputs())"
        packed = f"any(port.get_element_type().bitwidth == 4 for port in {ports})"
        substitute = f"None if {packed} else sorted(used.intersection({sorted(HINTS.values())}))"
    else:
        substitute = f"sorted(used) if used.isdisjoint({sorted(own)}) else None"
    hint = HINTS.get(case.dtype, "f32")
    narrowed = _THE_WORK.replace('"HINT"', f'"{hint}"') if device == "cpu" and case.asked in dtypes.HALVES else ""
    return _RUN.format(
        device=device.upper(),
        hint=hint,
        fed=list(case.feeds),
        plumbing=PLUMBING,
        narrowed=narrowed,
        substitute=substitute,
    )


def read_lines(case: Case) -> str:
    return f'{model_lines(case)}\nmodel = core.read_model(model, b"")\n'


def script(case: Case, device: str) -> str:
    if case.onnx:
        return around(f"{IMPORTS}\n{read_lines(case)}{run_lines(case, device)}", case, device, case.feeds)
    module = module_lines(case, "float32" if case.dtype in dtypes.HALVES else None)
    convert = "model = ov.convert_model(module, example_input=examples, input=[list(x.shape) for x in examples])\n"
    return around(f"{IMPORTS}{module}{convert}{run_lines(case, device)}", case, device, case.inputs)
