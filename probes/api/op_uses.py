"""What a model or a program asks of a machine, to be held against that machine's cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from probes.api.faults import Fault, SourceLine

#: The op whose cell shows whether a device has tensors of a dtype at all.
DTYPE_OP = "reshape"
#: The name under which putting a tensor on the device is reported.
MOVE = "to(device)"
#: The ops that take most of a model's time.
PRODUCTS = ("linear", "matmul", "bmm", "attention", "conv1d", "conv2d", "conv3d", "grouped_conv2d", "depthwise_conv2d")


class OpUse(NamedTuple):
    """One op in one dtype, at one place."""

    #: What the model calls it, and the op in the catalogue. That is empty if there is none.
    name: str
    op: str
    dtype: str
    #: A module's path, or a node's label.
    place: str = ""
    where: tuple[SourceLine, ...] = ()
    #: Its tensors were left on the CPU, while the model is on another device.
    stays_on_cpu: bool = False
    needs_gradient: bool = False


class OpUses(NamedTuple):
    """Of a pass of a torch model on the CPU, with a stand-in for the other device."""

    uses: Sequence[OpUse] = ()
    faults: Sequence[Fault] = ()
    #: The weights and inputs that came in float64, and were cast when the model was loaded.
    came_in_float64: Sequence[str] = ()

    @property
    def stopped_by(self) -> Fault | None:
        return next((fault for fault in self.faults if fault.kind == "run-failure"), None)

    @property
    def of_placement(self) -> list[Fault]:
        """Those that only a second device brings out."""
        kinds = "device-mismatch", "not-for-numpy", "other-device", "needs-cpu"
        return [fault for fault in self.faults if fault.kind in kinds]
