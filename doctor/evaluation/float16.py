"""What float16 would do to the nodes of an ONNX model, judged on its float32 values."""

from collections.abc import Iterator

from doctor.evaluation.culprits import blame
from doctor.models.graphs import plan
from doctor.models.graphs.model import OnnxModel
from probes.api.faults import Fault
from probes.dtypes import FLOAT16_MAX
from probes.runtime.sweep.ranges import HARM_DB, Range


def hazards(graph: OnnxModel, ranges: dict[str, Range]) -> Iterator[Fault]:
    """A node that only reads a value that is too large is healthy: the one that gives it is to blame."""
    fed = {spec.name for spec in graph.inputs}
    large = {value for name, seen in ranges.items() if seen.largest > FLOAT16_MAX for value in graph.nodes[name].output}
    for name, seen in ranges.items():
        reads = graph.nodes[name].input
        if seen.largest > FLOAT16_MAX:
            yield blame(graph, "float16-overflow", name, f"its result reaches {seen.largest:.3g}")
        elif seen.largest_constant > FLOAT16_MAX:
            yield blame(graph, "float16-overflow", name, f"one of its constants reaches {seen.largest_constant:.3g}")
        elif seen.largest_input > FLOAT16_MAX and large.isdisjoint(reads) and not fed.isdisjoint(reads):
            yield blame(graph, "float16-overflow", name, f"the model's input reaches {seen.largest_input:.3g}")
        elif seen.vanishing and seen.snr_db < HARM_DB:
            yield blame(graph, "float16-rounding", name, "a tiny constant that it needs becomes zero")
        elif seen.snr_db < HARM_DB:
            harm = f"its result falls to {max(seen.snr_db, 0):.0f} dB"
            if not seen.snr_db:
                harm = "its result changes its size or its integers"
            for node in (name, *seen.shaped_by):
                yield blame(graph, "float16-rounding", node, harm if node == name else "")


def halvable(graph: OnnxModel) -> list[str]:
    """The nodes that compute in float32 and whose schema admits float16."""
    found = []
    for name, types in graph.typing.of.items():
        main = plan.principal(types)[0]
        if types.slots and main and types.inputs[main[0]] == "float32" and "float16" in types.slots[0][main[0]].allowed:
            found.append(name)
    return found


def overflows(graph: OnnxModel, ranges: dict[str, Range]) -> list[Fault]:
    """For a graph that is in float16 already: the nodes at which NaN or infinity starts."""
    detail = "it gives NaN or infinity from finite values"
    return [blame(graph, "float16-overflow", name, detail) for name, seen in ranges.items() if seen.breaks]
