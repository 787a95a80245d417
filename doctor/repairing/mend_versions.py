"""Lower the opset and the IR version. Needs ops that mean the same there, or that ONNX defines through such."""

from __future__ import annotations

from collections.abc import Sequence

from doctor.checking.faults import Fault
from doctor.graphs import schemas, walk
from doctor.repairing.editing import Surgery, Unmendable
from doctor.repairing.mend_kernels import spell_out
from probes.onnx_graph.wire import lowest_ir_version


def _lower_nodes(surgery: Surgery, own: int, lower: int) -> None:
    for name, proto in surgery.source.nodes.items():
        if walk.domain_of(proto):
            continue
        dropped = schemas.attributes_to_drop(proto, own, lower)
        if dropped is None and not spell_out(surgery, surgery.nodes[name]):
            raise Unmendable(f"{surgery.source.label(name)} ({proto.op_type}) has no form in opset {lower}")
        for attribute in dropped or ():
            del surgery.nodes[name].attributes[attribute]


def mend(surgery: Surgery, faults: Sequence[Fault]) -> None:
    model = surgery.model
    for domain, most in (fault.limit for fault in faults if fault.limit):
        if domain == "ir":
            lowest = min(most, max(lowest_ir_version(surgery.opset), 10))
            surgery.note(f"Lowered the IR version from {model.ir_version} to {lowest}")
            model.ir_version = lowest
            continue
        own, model.opset_imports[domain] = model.opset_imports[domain], most
        surgery.note(f"Lowered the {domain} opset from {own} to {most}".replace("  ", " "))
        if not domain:
            _lower_nodes(surgery, own, most)
