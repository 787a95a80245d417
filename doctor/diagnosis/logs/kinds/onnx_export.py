"""What torch's two ONNX exporters refuse."""

from doctor.diagnosis.logs.kind import INSTALL, Kind
from doctor.diagnosis.logs.kinds.commands import pip

_REFUSED = "Exporting the operator '{op}' to ONNX opset version {opset} is not supported"

KINDS = [
    Kind(
        "export-opset-too-low",
        "{op} needs a newer ONNX opset than {opset}",
        "The exporter has {op} from opset {limit}, and opset {opset} was asked for.",
        "Export at that opset or a later one:",
        (f"{_REFUSED}. Support for this operator was added in version {{limit}}",),
        refine=lambda problem: {
            "command": f"torch.onnx.export(..., opset_version={max(problem.all('limit'), key=lambda n: (len(n), n))})"
        },
    ),
    Kind(
        "export-lacks-op",
        "torch cannot export {op} to ONNX",
        "The exporter has no translation for {op} in the opset that was asked for.",
        "Upgrade torch and try the other exporter (dynamo=True) at a newer opset. Failing that, rewrite the op "
        "through others, move it out of the model, or register a translation for it.",
        (
            _REFUSED,
            "ONNX export failed on an operator with unrecognized namespace {op}",
            "ONNX export failed: Couldn't export operator {op}",
            "ONNX export failed: Couldn't export Python operator {op}",
            "No ONNX function found for <OpOverload(op='{op}',",
            "Unsupported FX nodes: {'call_function': ['{op}'",
            "Unsupported: ONNX export of operator {op}. Please feel free",
        ),
    ),
    Kind(
        "export-refused",
        "torch cannot export this use of an op to ONNX",
        "The exporter knows the op, and not with these arguments, shapes or dtypes.",
        "Give the op fixed sizes and real tensors, or try the other exporter (dynamo=True).",
        (
            "Unsupported: ONNX export of",
            "does not currently support complex types",
            "ScalarType ComplexFloat is an unexpected tensor scalar type",
            "Failed to export a node ... because it is not constant",
        ),
        near=("onnx",),
    ),
    Kind(
        "export-opset-too-high",
        "This torch cannot export opset {opset}",
        "Its exporter stops at an earlier opset.",
        "Ask for a lower opset_version, or upgrade torch.",
        ("Unsupported ONNX opset version: {opset}",),
    ),
    Kind(
        "export-data-dependent",
        "The export met a branch or a size that depends on the data",
        "An export records one graph, and here Python decides from a tensor's values.",
        "Use torch.where or torch.cond, state sizes with torch._check, or move that step out of the model.",
        ("Could not guard on data-dependent expression", "Could not extract specialized integer from data-dependent"),
    ),
    Kind(
        "export-needs-package",
        "The ONNX exporter needs the package {package}",
        "torch does not install it.",
        "Install it:",
        ("No module named '{package}'", "OnnxExporterError: Module {package} is not installed"),
        pip("install onnx onnxscript"),
        near=("onnx", "torch"),
        when=lambda values: values["package"] in ("onnx", "onnxscript"),
    ),
    Kind(
        "exporter-mismatch",
        "onnxscript does not match this torch",
        "torch's exporter calls parts of onnxscript that the installed release lacks.",
        "Upgrade it:",
        (
            "module 'onnxscript ... ' has no attribute",
            "No module named 'onnxscript.",
            "cannot import name '{name}' from 'onnxscript",
        ),
        pip("install --upgrade onnx onnxscript"),
        depth=INSTALL,
    ),
    Kind(
        "trace-fails",
        "torch's tracer cannot record this model",
        "An export traces one call, and this model does something in it that a trace cannot hold.",
        "Export a fresh copy in eval mode, without DataParallel, through a wrapper that passes only tensors.",
        (
            "getTracingState: Assertion",
            "Only tuples, lists and Variables are supported as JIT inputs/outputs",
            "Cannot insert a Tensor that requires grad as a constant",
            "Tracer cannot infer type of",
            "Encountering a dict at the output of the tracer",
            "torch.nn.DataParallel is not supported by ONNX exporter",
            "the only valid use of a module is looking up an attribute",
        ),
    ),
]
