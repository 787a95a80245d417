"""OpenVINO: gaps in its converters, its default precision, and its plugins."""

from doctor.diagnosis.logs.kind import DENIED, INSTALL, SYMPTOM, USUAL, Kind, Named, Sighting
from doctor.diagnosis.logs.kinds.commands import pip


def _cells(sighting: Sighting) -> list[Named]:
    """An op of torch's is also tried through ONNX, which is the usual way round."""
    ops = [op.strip() for op in sighting.values.get("ops", sighting.values.get("op", "")).split(",")]
    routes = [(op, route) for op in ops for route in (("torch", "") if "::" in op else ("",))]
    return [Named("openvino", "cpu", USUAL, op, route) for op, route in routes]


_DIFFER = ("differ", "are different", "are wrong", "do not match", "don't match", "diverge")
_LOWERING = r"gpu|npu(?!t)|xeon|bf16|bfloat16|amx|sapphire|zen[45]|arm64|aarch64|(mac|apple|macbook(pro|air)?)m\d"

KINDS = [
    Kind(
        "openvino-lacks-op",
        "OpenVINO's converter has no rule for {op}",
        "Its frontend has no translation for {op}.",
        "Upgrade OpenVINO, rewrite the op through others, or move it out of the model. "
        "From torch, going through ONNX may also work.",
        (
            "No conversion rule found for operations: {ops}",
            "OpenVINO does not support the following ONNX operations: {ops}",
            "nGraph does not support the following ONNX operations: {ops}",
            "No translator found for {op} node",
        ),
        "doctor check MODEL --backend openvino",
        explains=("openvino-conversion",),
        cells=_cells,
    ),
    Kind(
        "openvino-conversion",
        "OpenVINO cannot convert {op|the model}",
        "The converter stopped at a use of an op, a shape or a type that it does not handle.",
        "Give example_input and the inputs' shapes and dtypes, upgrade OpenVINO, or go through ONNX.",
        (
            "Conversion is failed for: {ops}",
            "Model wasn't fully converted",
            "While validating ONNX node '<Node({op}):",
            "Errors during ONNX translation",
            "Couldn't get TorchScript module by",
        ),
        "doctor check MODEL --backend openvino",
    ),
    Kind(
        "openvino-plugin-op",
        "The OpenVINO device cannot run {op|this model}",
        "The model converts, and the device's plugin has no kernel for an op with these shapes.",
        "Give the model static shapes with model.reshape, use another device, or upgrade OpenVINO.",
        (
            "Unsupported operation of type: {op} name:",
            "plug-in doesn't support {op} operation with dynamic rank",
            "Operation: ... of type {op}(op ... is not supported",
            "get_shape was called on a descriptor::Tensor with dynamic shape",
            "to_shape was called on a dynamic shape",
        ),
        "doctor check MODEL --backend openvino",
    ),
    Kind(
        "default-precision",
        "OpenVINO's results differ where it lowers the precision",
        "By default OpenVINO runs float32 models in float16 on a GPU or an Arm CPU, "
        "and in bfloat16 on a CPU that has it.",
        "Set the inference precision hint to f32, and save with compress_to_fp16=False:",
        (
            "Not equal to tolerance",
            "Mismatched elements:",
            "Tensor-likes are not close",
            *(f"{noun} {verb}" for noun in ("results", "outputs") for verb in _DIFFER),
            *(f"{adjective} results" for adjective in ("different", "wrong", "incorrect")),
            "accuracy drop",
            "max abs diff",
            "Max absolute difference",
            *(f"{noun} NaN" for noun in ("returns", "output is", "outputs are")),
        ),
        'core.compile_model(model, device, {"INFERENCE_PRECISION_HINT": "f32"})',
        "That lower precision causes the difference.",
        near=("openvino|compile", r"openvino|compile_model", _LOWERING),
        unless=DENIED,
        depth=SYMPTOM,
        explains=("float16-nan",),
    ),
    Kind(
        "openvino-device",
        "OpenVINO cannot use the {device|GPU} device",
        "Its plugin or its driver is missing, or finds no hardware.",
        "Install the device's driver (for a GPU, Intel's OpenCL runtime), and give a container /dev/dri. "
        "This lists the devices that load:",
        (
            'Device with "{device}" name is not registered in the',
            "[GPU] Context was not initialized for",
            "[GPU] Can't get ... property as no supported devices found",
            "Failed to create plugin ... for device {device}",
        ),
        "doctor --backend openvino",
        depth=INSTALL,
    ),
    Kind(
        "openvino-api",
        "The code was written for another release of OpenVINO",
        "OpenVINO moved its Python API: from openvino.inference_engine to openvino.runtime, and then to openvino.",
        "With a current release, use openvino.Core and openvino.convert_model. Old code needs an old release.",
        (
            *(f"No module named 'openvino.{name}" for name in ("runtime", "inference_engine", "tools.mo", "tools.pot")),
            *(f"module 'openvino' has no attribute '{name}'" for name in ("Core", "convert_model", "runtime", "Node")),
            "cannot import name 'Core' from 'openvino'",
        ),
        depth=INSTALL,
    ),
    Kind(
        "openvino-native",
        "OpenVINO's native libraries do not load",
        "Its Python module is there, and a library that it needs is missing or from another release.",
        "Take other OpenVINO installations off the library path, and reinstall. Windows also needs the Visual C++ "
        "runtime.",
        (
            "DLL load failed while importing _pyopenvino",
            "DLL load failed while importing ie_api",
            "No module named 'openvino._pyopenvino'",
            "libopenvino ... cannot open shared object file",
        ),
        pip("install --force-reinstall openvino"),
        depth=INSTALL,
    ),
    Kind(
        "openvino-unreadable",
        "OpenVINO cannot read the model's files",
        "The file is absent, cut off or in a format that this release does not read, or its .bin is not beside it.",
        "Check the path, keep the .xml and the .bin together, and use a release no older than the one that wrote them.",
        (
            "Unable to read the model ... Please check that model format",
            "[ NETWORK_NOT_READ ]",
            "Empty weights data in bin file or bin file cannot be found",
            "Incorrect weights in bin file",
            "Cannot create ... from unsupported opset",
        ),
    ),
    Kind(
        "exported-twice",
        "A model that is already converted was to be exported again",
        "export=True looks for torch weights, and the folder holds an OpenVINO model.",
        "Load it without export=True.",
        ("Cannot determine framework from given checkpoint location",),
        near=("openvino",),
    ),
]
