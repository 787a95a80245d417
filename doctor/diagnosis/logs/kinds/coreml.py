"""Core ML: gaps in the converter, its limits, its native parts, and mixed-bit recipes."""

from doctor.diagnosis.logs.kind import INSTALL, SYMPTOM, USUAL, Kind, Named, Values
from doctor.diagnosis.logs.kinds.commands import pip
from matrix.atlas import parse_version

#: No lossy model comes near it, so a higher PSNR is that of equal outputs.
_IDENTICAL_DB = 150


def _is_unreachable(values: Values) -> bool:
    return "number" not in values or _IDENTICAL_DB <= parse_version(values["number"])[0] < 1000


KINDS = [
    Kind(
        "coreml-native",
        "coremltools was installed without its native libraries",
        "Its compiled parts (such as libmilstoragepython) are missing, so it cannot write or run a model.",
        "Use a Python version and a system (macOS or x86-64 Linux) for which coremltools has a wheel. "
        "This refuses to install it otherwise:",
        (
            "BlobWriter not loaded",
            "BlobReader not loaded",
            "No module named 'coremltools.libmilstoragepython'",
            "No module named 'coremltools.libmodelpackage'",
            "Unable to load libmodelpackage",
            "Unable to load CoreML.framework. Cannot make predictions",  # raised only on a Mac
        ),
        pip("install --force-reinstall --only-binary coremltools coremltools"),
        "There is no wheel for Python {python|in this version} on this system, so pip built it from source.",
        depth=INSTALL,
    ),
    Kind(
        "coreml-needs-macos",
        "Core ML models run only on macOS",
        "Elsewhere coremltools converts and saves a model, and cannot load or run it.",
        "Convert with skip_model_load=True, and call predict on a Mac.",
        ("Model prediction is only supported on macOS",),
    ),
    Kind(
        "coreml-lacks-op",
        "coremltools has no translation for {op}",
        "Its converter does not implement {op}.",
        "Upgrade coremltools, rewrite the op through others, or register a composite op with @register_torch_op.",
        (
            "PyTorch convert function for op '{op}' not implemented",
            "Conversion for TF op '{op}' not implemented",
            "Unsupported fx node ... , kind {op}",
        ),
        "doctor check MODEL --backend coreml",
        cells=lambda sighting: [Named("coreml", "cpu", USUAL, sighting.values["op"])],
    ),
    Kind(
        "coreml-op-form",
        "coremltools cannot convert this use of an op",
        "It has a translation for the op, and not for these arguments, dtypes or dynamic shapes.",
        "Upgrade coremltools, trace with fixed shapes in float32, or rewrite the op that the traceback ends in.",
        (
            "Received invalid arguments for PyTorch conversion of op",
            "(op_type: {op}) Input ... expects tensor or scalar of dtype from type domain",
            "(op_type: {op}) Input ... must be const at compile time",
            "tensor should have value of type ndarray",
        ),
        "doctor check MODEL --backend coreml",
    ),
    Kind(
        "coreml-rank",
        "A tensor has more dimensions than Core ML allows",
        "Core ML takes tensors up to rank 5, and {node|a layer} gives rank {rank|6 or more}.",
        "Merge or drop axes around that reshape, so that no tensor has more than 5.",
        (
            'Core ML only supports tensors with rank <= 5. Layer "{node}", with type ... outputs a rank {rank} tensor',
            "Core ML only supports tensors with rank <= 5",
            "Core ML only supports list of elements with rank <= 4",
        ),
    ),
    Kind(
        "coreml-numpy",
        "coremltools does not work with this NumPy",
        "Its converter turns an array of one element into a number, which NumPy 2.4 refuses.",
        "Convert under an older NumPy, or upgrade coremltools:",
        ("only 0-dimensional arrays can be converted to Python scalars",),
        pip('install "numpy<2.4"'),
        near=("coreml|mil|frontend", "coreml|milops"),
    ),
    Kind(
        "coreml-target",
        "The deployment target is too old for the model",
        "An op, a dtype or a compression that it uses came with a later iOS or macOS.",
        "Convert with a newer minimum_deployment_target, such as ct.target.iOS18.",
        (
            *(f"{words} minimum_deployment_target" for words in ("Please set the", "Please set", "Please update the")),
            "is only supported ... for minimum deployment target",
            "only supported since iOS",
        ),
    ),
    Kind(
        "coreml-source",
        "coremltools does not take the model in this form",
        "It converts a traced or exported torch model, and neither a plain module nor an ONNX file.",
        "Trace the model first:",
        (
            "Unable to determine the type of the model, i.e. the source framework",
            "module 'coremltools.converters' has no attribute 'onnx'",
        ),
        "ct.convert(torch.jit.trace(model.eval(), example), inputs=[...])",
    ),
    Kind(
        "self-psnr-thresholds",
        "The mixed-bit recipe search set thresholds that no recipe can meet",
        "Its thresholds run down from the model's PSNR against itself, and stop above linear 8-bit. So only recipes "
        "of 16 and about 8 bits come out.",
        "Search with absolute thresholds in dB, or with a budget of bits:",
        (
            "recipe_16.00_bit",
            "recipe_16_bit",
            '"original": {number}',
            *(f"PSNR{between}{{number}}" for between in (": ", " = ", " of ", " is ")),
            "{number} dB",
            "16-bit and 8.",
            "16 bit and 8.",
        ),
        "doctor optimize MODEL --backend coreml --bits 4 -o DIR",
        "The device is deterministic, so the two outputs are identical, and the formula's epsilon gives over 200 dB.",
        near=(
            "recipe|palett|mixed",
            r"paletti[sz]|mixedpalette|mixed.?bit|psnr.*recipe|recipe.*psnr|bitrecipe|recipe_\d",
        ),
        when=_is_unreachable,
        depth=SYMPTOM,
    ),
]
