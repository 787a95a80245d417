"""ONNX models that are invalid, too new or incomplete."""

import re
from collections.abc import Callable

from doctor.diagnosis import releases
from doctor.diagnosis.logs.kind import Kind, Problem
from doctor.diagnosis.logs.kinds.commands import CHECK, REPAIR, pip
from doctor.diagnosis.logs.kinds.onnxruntime import cells
from matrix.atlas import parse_version

_INVALID_TYPE = "Type 'tensor({dtype})' of input parameter ({detail}) of operator ({op}) in node ({node}) is invalid"


def _runtime_for(kind: str) -> Callable[[Problem], releases.Advice]:
    def advise(problem: Problem) -> releases.Advice:
        numbers = [parse_version(number)[0] for number in problem.all(kind)]
        known = numbers and not problem.near("domainai.onnx.ml|domaincom")
        return releases.for_format(kind, max(numbers)) if known else releases.Advice()

    return advise


def _data_file(problem: Problem) -> dict[str, str]:
    found = re.search(r"\w[\w.-]{0,80}(\.onnx_data|\.data|\.bin|\.weights)\b", problem.sightings[0].text)
    return {"title": f"The model's external data, {found[0]}, is missing or out of reach"} if found else {}


KINDS = [
    Kind(
        "float16-scales",
        "A float16 converter broke a Resize node",
        "Resize takes its scales only as float32, and {detail} is float16, which makes the graph invalid.",
        "Convert again with Resize's scales kept in float32, or mend this model:",
        (_INVALID_TYPE,),
        REPAIR,
        "The converter cast a Constant that feeds the scales.",
        when=lambda values: values["op"] in ("Resize", "Upsample") and values["dtype"] == "float16",
    ),
    Kind(
        "invalid-input-type",
        "{op} does not take {dtype} in this model's opset",
        "ONNX's schema for {op} does not allow {dtype} for the input {detail}, so the graph is invalid.",
        "Cast that input before the export, export at a newer opset, or mend this model:",
        (_INVALID_TYPE, "{op} typestr: {detail}, has unsupported type: tensor({dtype})"),
        REPAIR,
        cells=cells,
    ),
    Kind(
        "stale-type",
        "The declared type of {node|a value} is stale",
        "The graph marks the output {detail|of a node} as {one}, and the node gives {other}.",
        "Make the type and the node agree (for a Cast, through its `to` attribute):",
        (
            "Type (tensor({one})) of output arg ({detail}) of node ({node}) does not match expected type "
            "(tensor({other}))",
            "Inferred elem type differs from existing elem type: ({other}) vs ({one})",
        ),
        REPAIR,
        "A float16 converter changed the declared type, and left the node (a Cast's `to` attribute) as it was.",
    ),
    Kind(
        "mixed-types",
        "{op} gets inputs of different types",
        "{op} needs one type for its inputs, and has {one} and {other}, so the graph is invalid.",
        "Cast one of them, or mend this model:",
        (
            "of Optype ({op}) bound to different types (tensor({one}) and tensor({other})",
            "(op_type:{op}, node name: ... has inconsistent type tensor({one})",
        ),
        REPAIR,
        "A float16 converter or an export under autocast changed only one side.",
        refine=lambda problem: (
            {} if problem.one("other") else {"cause": "{op} needs one type for its inputs, and only one is {one}."}
        ),
    ),
    Kind(
        "ir-version",
        "The model's IR version is too new for the runtime",
        "A newer onnx package saved it with IR version {ir|that is too high}, and this runtime reads up to "
        "{limit|an older one}.",
        "Lower the model's ir_version, as `doctor repair` does.",
        (
            "Unsupported model IR version: {ir}, max supported IR version: {limit}",
            "Unknown model file format version",
        ),
        REPAIR,
        runtime=_runtime_for("ir"),
    ),
    Kind(
        "onnx-too-old",
        "The model's IR version is too new for the onnx package",
        "A newer onnx saved it, and this one's checker does not know that version.",
        "Upgrade onnx:",
        ("Your model ir_version ... is higher than the checker's",),
        pip("install --upgrade onnx"),
    ),
    Kind(
        "opset-version",
        "The model's opset is too new for the runtime",
        "It has opset {opset}, and this ONNX Runtime supports up to {limit|an older one}.",
        "Export at a lower opset, or have `doctor repair` lower it.",
        (
            "Opset {opset} is under development ... Current official support for domain ... is till opset {limit}",
            "Opset {opset} is under development and support for this is limited",
        ),
        REPAIR,
        runtime=_runtime_for("opset"),
    ),
    Kind(
        "external-data",
        "The model's external data is missing or out of reach",
        "The model keeps its weights in another file, which must lie beside it, whole and under the name it was "
        "saved with.",
        "Copy or download the data file too, and open the model by its path and not from bytes. This names the file:",
        (
            "should be stored in {file}, but it",
            "External data path does not exist",
            "External data path escapes model directory",
            "External data path validation failed",
            "GetFileLength for {file} failed",
            "cannot get file size ... onnx",
            "Invalid usage of method for externally stored data in file",
            "GetExtDataFromTensorProto",
            "Deserialize tensor ... failed.open file",
            "model_path must not be empty. Ensure that a path is provided",
            "size to read: ... are out of bounds or can not be read in full",
            "invalid external data: ExternalDataInfo",
            *(f"file_size: ... .onnx{end}" for end in ("_data", ".data")),
            *(f".onnx{end} failed" for end in ("_data", ".data")),
        ),
        CHECK,
        near=("onnx|openvino|tensorproto",),
        refine=_data_file,
    ),
    Kind(
        "over-2gb",
        "The model is over protobuf's limit of 2 GB",
        "An ONNX file that holds its own weights cannot be larger.",
        "Save the weights as external data, and give tools the model's path in place of the loaded model:",
        (
            "ModelProto exceeds maximum protobuf size of 2GB",
            "ModelProto exceeded maximum protobuf size of 2GB",
            "The serialized model is larger than the 2GiB limit",
            "This protobuf of onnx model is too large (>2G",
            "The proto size is larger than the 2 GB limit",
        ),
        "onnx.save(model, path, save_as_external_data=True)",
    ),
    Kind(
        "not-onnx",
        "The file is not a whole ONNX model",
        "Its bytes do not parse as one.",
        "Compare its size with the original's, and download or export it again.",
        (
            ": INVALID_PROTOBUF",
            "Error parsing message with type 'onnx.ModelProto'",
            "ModelProto does not have a graph",
            "No graph was found in the protobuf",
        ),
        guess="The download was cut off, or the file is a Git LFS pointer.",
    ),
    Kind(
        "invalid-graph",
        "The ONNX graph is invalid",
        "A node reads a value that nothing gives, is out of order, or does not fit its schema.",
        "Export the model again, without the tool that last edited it. This names the nodes:",
        (
            "is not a graph input, initializer, or output of a previous node",
            "Nodes in a graph must be topologically sorted",
            "Graph must be in single static assignment (SSA) form",
            "This is an invalid model. Error: ",
            "This is an invalid model. In Node, ... Unrecognized attribute",
            "Unrecognized attribute: {name} for operator {op}",
            "This is an invalid model. In Node, ... not in range",
            "[ShapeInferenceError]",
        ),
        CHECK,
    ),
    Kind(
        "frozen-size",
        "A Reshape or a broadcast does not fit the size of this input",
        "The shapes that reach the node differ from those that it was made for.",
        "Export again with dynamic axes and with sizes taken from tensors, or keep to the export's input size.",
        (
            "The input tensor cannot be reshaped to the requested shape",
            "Attempting to broadcast an axis by a dimension other than 1",
        ),
        CHECK,
        "A size became a constant during the export.",
    ),
]
