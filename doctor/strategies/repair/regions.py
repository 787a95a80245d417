"""Which nodes can compute in float16, and which regions must stay in float32.

A region is kept whole: between two float32 nodes nothing goes through float16, for that round
trip would overflow just the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from doctor.evaluation.float16 import halvable
from doctor.models.graphs.model import OnnxModel
from doctor.models.graphs.walk import CONTROL_FLOW
from doctor.strategies.repair.passes.fused import REWRITES
from probes.dtypes import FLOAT16_MAX
from probes.onnx_graph.expression import MICROSOFT
from probes.runtime.sweep.ranges import HARM_DB, Range
from probes.runtime.sweep.scales import RESIZES

#: Other inputs give other values, so half of float16's range is left spare.
_ROOMY = FLOAT16_MAX / 2
#: A tensor this small holds sizes or scales. It costs nothing in float32, and must be exact.
_TINY = 8
_MOVES = (
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Identity",
    "Expand",
    "Concat",
    "Slice",
    "Split",
    "Gather",
    "Cast",
)
_PASSES_A_MASK = (*_MOVES, "Add", "Sub", "Mul", "Where", "Max", "Min", "Trilu")
_ANGLES = (*_MOVES, "Add", "Sub", "Mul", "Div", "Range", "MatMul", "Einsum")
_FUSED = (
    *REWRITES,
    "Attention",
    "FusedMatMul",
    "FusedConv",
    "EmbedLayerNormalization",
    "SkipSimplifiedLayerNormalization",
)
_MAKES_FLOATS = ("Cast", "ConstantOfShape")


class Regions:
    def __init__(self, graph: OnnxModel, ranges: dict[str, Range]) -> None:
        self._graph, self._ranges = graph, ranges
        computing = [node for node in graph.nodes.values() if node.op_type != "Constant"]
        self._producer = {name: node.name for node in computing for name in node.output if name}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for node in graph.nodes.values():
            for name in filter(None, node.input):
                self._readers[name].append(node.name)
        self._able = set(self._can_be_half())

    def _can_be_half(self) -> Iterator[str]:
        usual = set(halvable(self._graph))
        for name, node in self._graph.nodes.items():
            types = self._graph.typing.of[name]
            has_containers = any("(" in (dtype or "") for dtype in (*types.inputs, *types.outputs))
            if has_containers or node.op_type in CONTROL_FLOW or "uantize" in node.op_type:
                continue
            makes = node.op_type in _MAKES_FLOATS and types.outputs == ["float32"]
            is_fused = node.domain == MICROSOFT and node.op_type in _FUSED and "float32" in types.inputs
            if name in usual or makes or is_fused:
                yield name

    def _feeders(self, name: str, only_wide_slots: bool = False) -> list[str]:
        """The nodes that give this one float32 values."""
        types = self._graph.typing.of[name]
        values = self._graph.nodes[name].input
        positions = [position for position, dtype in enumerate(types.inputs) if dtype == "float32"]
        if only_wide_slots:
            positions = [one for one in positions if types.slots and "float16" not in types.slots[0][one].allowed]
        return [self._producer[values[position]] for position in positions if values[position] in self._producer]

    def _followers(self, name: str) -> list[str]:
        outputs = zip(self._graph.nodes[name].output, self._graph.typing.of[name].outputs, strict=True)
        return [reader for value, dtype in outputs if dtype == "float32" for reader in self._readers[value]]

    @staticmethod
    def _spread(start: Iterable[str], onward: Callable[[str], Iterable[str]]) -> set[str]:
        reached, waiting = set(start), list(start)
        while waiting:
            fresh = set(onward(waiting.pop())) - reached
            reached |= fresh
            waiting.extend(fresh)
        return reached

    def _seen(self, name: str) -> Range:
        return self._ranges.get(name, Range())

    def _is(self, name: str, kinds: tuple[str, ...]) -> bool:
        return self._graph.nodes[name].op_type in kinds

    def _upstream(self, nodes: Iterable[str]) -> set[str]:
        """The nearest nodes that compute what these read, and those that only move it on the way."""
        first = [feeder for name in nodes for feeder in self._feeders(name)]
        return self._spread(first, lambda name: self._feeders(name) if self._is(name, _MOVES) else ())

    def _too_large(self) -> set[str]:
        large = [name for name, seen in self._ranges.items() if seen.largest > _ROOMY]
        # A huge constant is a mask. These inputs may have masked nothing, and others will.
        masks = [name for name, seen in self._ranges.items() if seen.largest_constant > FLOAT16_MAX]
        masked = self._spread(masks, lambda name: self._followers(name) if self._is(name, _PASSES_A_MASK) else ())
        return {*large, *masked, *(name for name, seen in self._ranges.items() if seen.largest_input > _ROOMY)}

    def _epsilons(self) -> set[str]:
        """As far as the root and the division that they guard, whether or not these inputs needed them."""
        guarded = {name for name, seen in self._ranges.items() if seen.vanishing}
        roots = ("Sqrt", "Pow", "Reciprocal", *_MOVES)
        return self._spread(
            guarded, lambda name: self._followers(name) if name in guarded or self._is(name, roots) else ()
        )

    def _positions(self) -> set[str]:
        """Angles that are computed from integers. float16 counts only to 2048, and other inputs may be longer."""
        kept: set[str] = set()
        for wave in (name for name in self._able if self._is(name, ("Sin", "Cos"))):
            angles = self._spread(
                [wave], lambda name: [item for item in self._feeders(name) if self._is(item, _ANGLES)]
            )
            if any(self._is(name, ("Range", "Cast")) and not self._feeders(name) for name in angles):
                kept |= angles
        return kept

    def _sizes_and_scales(self) -> set[str]:
        typing = self._graph.typing.of
        to_integers = [
            name for name in self._able if self._is(name, ("Cast",)) and "int" in (typing[name].outputs[0] or "")
        ]
        start = [*to_integers, *(feeder for name in typing for feeder in self._feeders(name, only_wide_slots=True))]
        return self._spread(
            start, lambda name: [feeder for feeder in self._feeders(name) if self._seen(feeder).size <= _TINY]
        )

    def _harmed(self, decibels: float) -> set[str]:
        """With what feeds them, since the harm comes in through the inputs, and what reads a faint result."""
        harmed = [name for name, seen in self._ranges.items() if seen.snr_db < decibels]
        harmed = [name for name in harmed if not self._is(name, RESIZES)]  # their scales stay float32 anyway
        faint = [name for name, seen in self._ranges.items() if 0 < seen.largest < 1e-4]
        readers = [follower for name in faint for follower in self._followers(name)]
        return {*harmed, *self._upstream(harmed), *faint, *readers}

    def half(self, level: int = 0) -> set[str]:
        """The nodes to convert. A higher level keeps more in float32, around regions and sensitive nodes."""
        needed = self._too_large() | self._harmed(HARM_DB)
        for _ in range(level):
            needed |= self._upstream(needed)
        wide = needed | self._sizes_and_scales() | self._harmed(min(30 + 10 * level, 66))
        # Nothing is known of the values of a node that these inputs did not reach.
        half = self._able.intersection(self._ranges) - wide - self._epsilons() - self._positions()
        # A node between float32 nodes would only add two casts.
        return {
            name
            for name in half
            if not (self._feeders(name) and self._followers(name))
            or not half.isdisjoint([*self._feeders(name), *self._followers(name)])
        }
