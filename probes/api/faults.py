"""What is wrong with a model, as data. ``doctor.diagnosis`` puts it into words."""

from __future__ import annotations

from typing import Literal, NamedTuple

FaultKind = Literal[
    "autocast-refuses",
    "autocast-refuses-elsewhere",
    "clipped-while-scaled",
    "constant-too-large",
    "conversion-fails",
    "converter-lacks-op",
    "cpu-fallback",
    "crash",
    "custom-op",
    "device-mismatch",
    "device-unavailable",
    "differs-from-original",
    "dropped-input",
    "dropped-output",
    "dtype-mismatch",
    "dtype-promoted",
    "epsilon-vanishes",
    "float16-overflow",
    "float16-rounding",
    "frozen-branch",
    "frozen-size",
    "frozen-value",
    "given-not-finite",
    "gradients-underflow",
    "inaccurate",
    "invalid-graph",
    "invalid-node",
    "invalid-types",
    "keeps-state",
    "loses-accuracy",
    "missing-weights",
    "model-fails",
    "needs-cpu",
    "no-gradient",
    "no-kernel",
    "not-examined",
    "not-finite",
    "not-for-numpy",
    "nothing-compared",
    "op-too-new",
    "optimizer-bug",
    "other-device",
    "other-provider-op",
    "provider-lost",
    "random",
    "rounded-scales",
    "route-not-tried",
    "run-failure",
    "scaler-with-bfloat16",
    "scaler-with-float16",
    "shape-mismatch",
    "slow-dtype",
    "stale-shapes",
    "training-mode",
    "tuning-bug",
    "unproven-sizes",
    "version-too-new",
    "wrong-in-a-corner",
]


class VersionLimit(NamedTuple):
    """An ONNX version that a runtime does not reach. ``domain`` is an opset's, or ``ir``."""

    domain: str
    needed: int
    highest: int


#: The path of the outermost module.
WHOLE_MODEL = "(model)"


class SourceLine(NamedTuple):
    """A line of the user's own code."""

    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class Fault(NamedTuple):
    """One thing that is wrong, at one node, in one module, or in the model as a whole."""

    kind: FaultKind
    #: What the library said, or what was measured.
    detail: str = ""
    #: In a graph: the node's unique name, and the name by which the user knows it.
    node: str = ""
    label: str = ""
    #: In a torch model: the module's path, the function that it called, and whether in the backward pass.
    module: str = ""
    function: str = ""
    backward: bool = False
    op: str = ""
    dtype: str = ""
    #: The title of the backend and device that it is a fault on. Empty if it is one anywhere.
    target: str = ""
    #: A dtype in which the op does run there, or ``cpu``.
    works_as: str = ""
    limit: VersionLimit | None = None
    #: The user's own lines, nearest to the fault first.
    where: tuple[SourceLine, ...] = ()
    #: In a torch model: the kind of device that the op ran on.
    device: str = ""

    @property
    def place(self) -> str:
        """Empty for a fault of the whole model."""
        return f"{self.module} ({self.op})" if self.module else self.label
