"""A Core ML cell as a script."""

from probes.backends.coreml import stored_type
from probes.backends.torch.script import module_lines
from probes.case import Case
from probes.script_parts import around

_CONVERT = """feeds = {{name: np.atleast_1d(inputs[name]).astype(dtype) for name, dtype in {stored}.items()}}
model = ct.convert(
    module,
    inputs=[ct.TensorType(name=name, shape=values.shape, dtype=values.dtype.type) for name, values in feeds.items()],
    convert_to="mlprogram",
    minimum_deployment_target=ct.target.iOS17,
    compute_precision=ct.precision.{precision},
    compute_units=ct.ComputeUnit.CPU_ONLY,
    skip_model_load=sys.platform != "darwin",
)
"""

_QUANTIZE = """compress = ct.optimize.coreml
config = compress.OptimizationConfig(compress.OpLinearQuantizerConfig(weight_threshold=0))
model = compress.linear_quantize_weights(model, config)
ran_as = "float32"  # only the weights are int8
"""

_PREDICT = """if sys.platform != "darwin":
    print("unverified: converted, and Core ML predicts only on macOS")
    sys.exit()
feeds = {name: values.astype("float32") if values.dtype == bool else values for name, values in feeds.items()}
results = model.predict(feeds)
outputs = [results[output.name] for output in model.get_spec().description.output]"""


def script(case: Case, device: str) -> str:
    half = case.dtype == "float16"
    stored = {name: stored_type(values.dtype.kind) for name, values in case.feeds.items()}
    convert = _CONVERT.format(stored=stored, precision="FLOAT16" if half else "FLOAT32")
    head = f"import sys\nimport coremltools as ct\n{module_lines(case, 'float32' if half else None)}"
    return around(f"{head}{convert}{_QUANTIZE if case.quantized else ''}{_PREDICT}", case, device, case.inputs)
