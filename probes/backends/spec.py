"""The interface of a backend.

A backend is a folder. Its ``__init__`` holds a ``Spec`` and imports no library, so any process
may read it. Its other modules are reached through ``Spec.part``:

``devices``  ``discover() -> list[Device]``, and ``examine(device) -> Device``, which tries one
``ops``      ``prepare(case, device, timed) -> Runner``
``script``   ``script(case, device) -> str``, the reproducer; it imports no library either
``models``   ``open_model(source, device, dtype)``, whose result has ``run(feeds)`` and ``executed()``;
             ``open_node`` if it opens ONNX; ``convert`` and ``quantize`` if it offers them
``usage``    ``code(path, device, dtype, version) -> str``, the lines that load a model, and
             ``settings(device, dtype, threads, ...)`` for ``standalone``; it imports no library
``standalone``  ``open_runner(path, settings, outputs)``, which runs what ``optimize`` saved; it imports no ``probes``
"""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Spec:
    name: str
    title: str
    module: str
    #: Distributions that provide the module. The first is the one to install.
    distributions: tuple[str, ...]
    devices: tuple[str, ...]
    dtypes: tuple[str, ...]
    #: The forms of an op record that it takes. The first that an op has is its route,
    #: and a later one is another export route, for fallbacks.
    routes: tuple[str, ...]
    #: Prefixes of the environment variables that it reads.
    variables: tuple[str, ...]
    #: Rough seconds, used only to schedule: for each library that its import loads, and for a cell.
    import_seconds: dict[str, float]
    cell_seconds: float
    #: Backends share a worker only with those that name the same process, since one library can
    #: change another's verdicts: torch loads CUDA libraries that ONNX Runtime would not find
    #: by itself, and NNCF 2 patches torch.
    process: str
    #: The formats of whole models that it opens: torch, onnx, openvino or coreml.
    opens: tuple[str, ...]
    #: What it can do to a whole model beside running it: "convert" one from torch, "quantize"
    #: one, or "retype": it computes in 16 bits only where the graph itself says so.
    offers: tuple[str, ...] = ()
    #: Other backends without which it cannot run a cell.
    needs: tuple[str, ...] = ()
    #: int8 always means a quantized float op here, never plain integers.
    only_quantized: bool = False
    #: Set in workers before the import.
    environment: dict[str, str] = field(default_factory=dict)
    #: Optional packages that its import would load and that no probe uses.
    hidden_at_import: tuple[str, ...] = ()

    def part(self, name: str) -> Any:
        return import_module(f"probes.backends.{self.name}.{name}")


class Device(NamedTuple):
    """A device that the backend lists. ``problem`` says why it does not load, if it does not."""

    name: str
    description: str = ""
    problem: str = ""
    #: The dtype in which it runs float32 models unless told otherwise, if that is another.
    default_dtype: str = ""


class Execution(NamedTuple):
    """What the runtime really did, where that is not what was asked for."""

    dtype: str | None = None
    on_cpu: bool = False
    #: The device may multiply float32 at TensorFloat-32 precision.
    tfloat32: bool = False
    #: TensorRT left it to the CUDA provider.
    on_cuda: bool = False


class Runner(Protocol):
    def run(self) -> list[np.ndarray]:
        """Compute the op's outputs."""

    def executed(self) -> Execution:
        """After ``run``: what the runtime says that it did."""
