"""What ONNX's schemas say of an op's types, and of the opsets in which it is the same op."""

from functools import cache
from typing import Any, NamedTuple

import onnx
from onnx import defs

from probes.onnx_graph.types import from_schema


class Slot(NamedTuple):
    """An input or output. Slots of one ``group`` must have the same type."""

    name: str
    group: str
    allowed: frozenset[str]


#: Those of the inputs, and those of the outputs.
Slots = tuple[tuple[Slot, ...], tuple[Slot, ...]]


@cache
def schema_of(op_type: str, domain: str, version: int) -> Any:
    try:
        return defs.get_schema(op_type, version, domain)
    except (defs.SchemaError, TypeError):
        return None


def knows(domain: str, version: int) -> bool:
    """For a later opset than this ``onnx`` has, its schemas may be out of date."""
    return domain != "" or version <= defs.onnx_opset_version()


def _slots(schema: Any, formals: list[Any], count: int) -> tuple[Slot, ...] | None:
    variadic = bool(formals) and formals[-1].option == defs.OpSchema.FormalParameterOption.Variadic
    if count > len(formals) and not variadic:
        return None
    parameters = {constraint.type_param_str for constraint in schema.type_constraints}
    slots = []
    for position in range(count):
        formal = formals[min(position, len(formals) - 1)]
        # onnx 1.14 renamed these two.
        group = formal.type_str if hasattr(formal, "type_str") else formal.typeStr
        alike = formal.is_homogeneous if hasattr(formal, "is_homogeneous") else formal.isHomogeneous
        group = group if alike and group in parameters else f"{formal.name} {position}"
        slots.append(Slot(formal.name, group, frozenset(map(from_schema, formal.types))))
    return tuple(slots)


@cache
def slots_of(op_type: str, domain: str, version: int, inputs: int, outputs: int) -> Slots | None:
    """None if the op has no schema, or not that many inputs and outputs."""
    schema = schema_of(op_type, domain, version)
    if schema is None:
        return None
    ins, outs = _slots(schema, schema.inputs, inputs), _slots(schema, schema.outputs, outputs)
    return None if ins is None or outs is None else (ins, outs)


def defaults_of(schema: Any) -> dict[str, onnx.AttributeProto]:
    return {
        name: attribute.default_value for name, attribute in schema.attributes.items() if attribute.default_value.name
    }


def _value(attribute: onnx.AttributeProto | None) -> Any:
    return attribute and onnx.helper.get_attribute_value(attribute)


def attributes_to_drop(node: onnx.NodeProto, version: int, lower: int) -> list[str] | None:
    """What must go for the node to mean the same in a lower opset. None if it cannot mean the same."""
    new, old = schema_of(node.op_type, "", version), schema_of(node.op_type, "", lower)
    if new is None or (old is not None and old.since_version == new.since_version):
        return []
    counts = len(node.input), len(node.output)
    slots = [slots_of(node.op_type, "", opset, *counts) for opset in (version, lower)]
    if slots[0] is None or slots[1] is None or old.deprecated:
        return None
    if [slot.name for slot in slots[0][0]] != [slot.name for slot in slots[1][0]]:
        return None
    given = {attribute.name: attribute for attribute in node.attribute}
    defaults, old_defaults = defaults_of(new), defaults_of(old)
    added = [name for name in given if name not in old.attributes]
    if any(_value(given[name]) != _value(defaults.get(name)) for name in added):
        return None
    moved = any(
        _value(default) != _value(defaults.get(name)) for name, default in old_defaults.items() if name not in given
    )
    return None if moved else added
