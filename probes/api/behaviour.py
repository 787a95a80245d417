"""What running the original shows of it, before any backend is blamed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from probes.api.faults import Fault, FaultKind, SourceLine
from probes.api.trials import Sample

#: A trace runs the model's own kernels, so it is right only if it is this close.
TRACE_DB = 60.0


class Behaviour(NamedTuple):
    """How the original behaves on its typical call."""

    #: It is random, keeps state, was left in training mode, or takes or gives something that is no tensor.
    faults: Sequence[Fault] = ()
    #: It sorts or picks by value, so that ties, which saturated inputs bring, may fall either way.
    ranks_values: bool = False
    #: Its time and memory may grow with the square of an input's size.
    has_attention: bool = True
    #: The numbers in its code near a branch on its inputs, where the other side often begins. None with no branch.
    thresholds: Sequence[float] | None = None
    #: It is called with a tuple of tensors and gives tensors, so an exporter takes it with no wrapper.
    is_plain: bool = False
    #: For a hub model: the class that it was loaded as, and that class's task.
    architecture: str = ""
    task: str = ""

    def has(self, kind: FaultKind) -> bool:
        return any(fault.kind == kind for fault in self.faults)


class Frozen(NamedTuple):
    """The decisions of a module's Python code that a trace turns into constants, and that matter."""

    #: Those on its inputs' values, and those on their sizes.
    on_values: Sequence[Fault] = ()
    on_sizes: Sequence[Fault] = ()
    #: Those whose other side lies beyond the sizes tried, and by axis the largest size that was.
    unproven: Sequence[Fault] = ()
    limits: Mapping[str, int] = {}
    #: The calls on which a loop of the module did not end.
    endless: Sequence[Sample] = ()
    #: By a sample's ``expected``: the one of these faults for which the trace is wrong on that call.
    shown_by: Mapping[str, Fault] = {}

    @property
    def unreached(self) -> list[Fault]:
        """Those whose other side no call has shown."""
        return [fault for fault in (*self.on_values, *self.unproven) if fault not in self.shown_by.values()]


class Intermediate(NamedTuple):
    """A tensor that a model computed on the way to its outputs."""

    #: The node or the module that gave it, and the op.
    place: str
    op: str
    shape: Sequence[int]
    #: The positions of the earlier ones that it was computed from.
    parents: Sequence[int]
    where: tuple[SourceLine, ...] = ()


class Intermediates(NamedTuple):
    """Those of one call, in running order."""

    tensors: Sequence[Intermediate]
    #: The position of each output among them.
    outputs: Mapping[str, int]
    #: An .npz file with some values of each, under its position.
    values: str
