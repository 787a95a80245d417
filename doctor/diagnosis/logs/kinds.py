"""The kinds of error that ``explain`` knows, read from the catalogue."""

from typing import Any

from doctor.diagnosis import catalogue
from doctor.diagnosis.logs.kind import TEXT_FIELDS, Case, Conditions, Depth, Kind, Rules
from doctor.diagnosis.logs.rules import RULES

#: The narrower of two kinds comes first.
FAMILIES = (
    "installs",
    "versions",
    "mixed_precision",
    "attention",
    "low_bit",
    "compile",
    "torch_export",
    "torch_quantization",
    "tensorrt",
    "onnx_quantization",
    "torch_dtypes",
    "torch_devices",
    "onnx_export",
    "torchscript",
    "onnxruntime",
    "onnx_graphs",
    "openvino",
    "calibration",
    "coreml",
    "missing_names",
    "steps",
)
_DENIED = r"((?<!openvi)no|nomore|nolonger|never|without|(without|not|nt)(get|see)?any)$"
#: The fields of a fault's texts, as far as a log can fill them.
_FAULT_FIELDS = {"ops": "{op|an op}", "nodes": "{node|a node}", "target": "The runtime", "tensors": ""}


def _texts(fields: dict[str, Any]) -> dict[str, str]:
    table, _, name = fields.get("shares", "").partition(".")
    fault = catalogue.FAULTS[table][name] if table else {}
    shared = {
        part: fault[part].format_map(_FAULT_FIELDS) for part in TEXT_FIELDS if part in fault and part not in fields
    }
    return shared | {part: fields[part] for part in TEXT_FIELDS if part in fields}


def _conditions(fields: dict[str, Any]) -> Conditions:
    return Conditions(
        fields.get("values", {}), fields.get("near", ()), fields.get("frames", ()), "in_own_code" in fields
    )


def _wordings(fields: dict[str, Any]) -> dict[str, Conditions]:
    conditions = _conditions(fields)
    in_context = conditions._replace(near=[fields.get("context", ""), *conditions.near])
    own = dict.fromkeys(fields.get("wordings", ()), conditions)
    return own | dict.fromkeys(fields.get("general_wordings", ()), in_context)


def _kind(name: str, fields: dict[str, Any]) -> Kind:
    return Kind(
        name,
        _texts(fields),
        _wordings(fields),
        _DENIED if fields.get("deniable") else fields.get("unless", ""),
        Depth[fields.get("depth", "fault").upper()],
        fields.get("step_frames", ()),
        "on_import" in fields,
        fields.get("explains", ()),
        [Case(_conditions(case), _texts(case)) for case in fields.get("cases", ())],
        RULES.get(name, Rules()),
    )


KINDS = [_kind(*entry) for family in FAMILIES for entry in catalogue.errors(family).items()]
