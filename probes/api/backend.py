"""All that a backend must give.

A backend is a folder in ``probes/backends``. Its ``__init__.py`` holds a ``Backend``, which any process may import.
Its ``library.py`` holds a ``Library`` and its ``runner.py`` a ``Runner``. They import the library, so only jobs may.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, ClassVar, NamedTuple, Protocol

from probes.api.faults import Fault
from probes.api.models import Format, ModelFile, ModelSpec, RunnerConfig, RunnerSettings, Signature, Target, TensorSpec
from probes.modes import EDGES

if TYPE_CHECKING:
    import numpy as np

    from probes.api.behaviour import Behaviour, Frozen, Intermediates
    from probes.api.recipes import Quantizer, Recipe, Tuner
    from probes.api.trials import KernelTime, Placement, Sample
    from probes.case import Case

EVERY_PASS = "graph optimizations"


class Device(NamedTuple):
    """A device that the backend lists. ``problem`` says why it does not load, if it does not."""

    name: str
    description: str = ""
    problem: str = ""
    #: The dtype in which it runs float32 models unless told otherwise, if that is another.
    default_dtype: str = ""


class Execution(NamedTuple):
    """What the runtime really did with one op, where that is not what was asked for."""

    dtype: str | None = None
    on_cpu: bool = False
    #: The device may multiply float32 at TensorFloat-32 precision.
    tfloat32: bool = False
    #: TensorRT left it to the CUDA provider.
    on_cuda: bool = False
    #: The compiler left it to eager mode.
    is_eager: bool = False


class PreparedOp(Protocol):
    """One cell's op, ready to run."""

    def run(self) -> list[np.ndarray]: ...

    def executed(self) -> Execution: ...


class Runner(Protocol):
    """A loaded model: the class ``Runner(path, settings, outputs)`` in the backend's ``runner.py``.

    It is what gets checked and timed, and what ``doctor.load`` returns. That file is copied into a result's
    ``run.py``, so it imports nothing of optdoctor.
    """

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]: ...


#: The variable in which a worker finds the user's custom-op libraries, as a JSON list.
CUSTOM_OPS = "OPTDOCTOR_CUSTOM_OPS"


class RunnerOptions(NamedTuple):
    """What a backend makes its runner's settings from."""

    device: Device
    dtype: str
    threads: int
    inputs: Sequence[TensorSpec]
    original: ModelSpec
    #: The size of each input, if the model may be compiled for that one size.
    usual_shapes: dict[str, list[int]] | None = None
    #: The runtime's graph passes that are to stay off: some of ``Backend.passes``, or ``EVERY_PASS``.
    disabled_passes: tuple[str, ...] = ()
    #: Only weights are to be rounded, also by a runtime that would round activations to match them.
    float_activations: bool = False
    release: tuple[int, ...] = ()
    #: The files of ONNX Runtime's custom-op libraries.
    custom_ops: Sequence[str] = ()
    tuning: str = ""


class Backend(ABC):
    """What is known of a library that runs ops and models, without importing it."""

    name: str
    title: str
    #: Its place in reports. The first backend that opens a format gives the reference for models in it.
    rank = 100
    module: str
    #: Distributions that provide the module. The first is the one to install.
    distributions: tuple[str, ...]
    devices: tuple[str, ...] = ("cpu",)
    #: Other backends without which it cannot run a cell.
    needs: tuple[str, ...] = ()
    #: Prefixes of the environment variables that it reads.
    variables: tuple[str, ...] = ()
    #: Set in workers before the import.
    environment: ClassVar[Mapping[str, str]] = {}
    #: Optional packages that its import would load and that no probe uses.
    hidden_at_import: tuple[str, ...] = ()
    #: Rough seconds, used only to schedule: for each library that its import loads, and for a cell.
    import_seconds: ClassVar[Mapping[str, float]] = {}
    cell_seconds = 0.01
    #: The backend whose workers it shares. One library can change another's verdicts: torch loads CUDA
    #: libraries that ONNX Runtime would not find by itself, and NNCF 2 patches torch.
    shares_process_with = ""

    #: The dtypes of its cells.
    dtypes: tuple[str, ...]
    #: The forms of an op record that it takes: ``torch`` or ``onnx``. A second one is a fallback.
    op_forms: tuple[str, ...]
    #: The other ways in which it runs a cell.
    modes: tuple[str, ...] = (EDGES,)
    #: int8 always means a quantized float op here, never plain integers.
    only_quantized = False

    #: The formats that its runner opens.
    opens: tuple[Format, ...]
    #: The float dtypes in which it runs a float32 model. A quantizer has none.
    precisions: tuple[str, ...] = ("float32",)
    #: It computes in 16 bits only where the graph itself says so.
    needs_typed_graph = False
    #: Its converter often fails, or goes wrong, on dynamic axes.
    prefers_fixed_axes = False
    #: The only ``sys.platform`` on which it runs models, if there is such a limit.
    platform = ""
    #: Its own files can run code as they load.
    loads_pickles = False
    #: It can run one node at a time, so the nodes to blame can be found. It may need their shapes for that.
    runs_nodes = False
    needs_node_shapes = False
    #: The graph passes of its runtime that can be switched off, one by one.
    passes: tuple[str, ...] = ()

    @property
    def process(self) -> str:
        return self.shares_process_with or self.name

    @property
    def runtime(self) -> str:
        """The backend that runs its results."""
        return self.name if self.precisions else self.needs[0]

    @abstractmethod
    def reproducer(self, case: Case, device: str) -> str:
        """A script that shows a cell's result without optdoctor."""

    def converters(self) -> Sequence[Recipe]:
        """From one format to another, in the model's own precision."""
        return ()

    def decoder_builder(self) -> Recipe | None:
        """For the CPU: it writes a Llama-like decoder from its weights, in kernels that no export would reach."""
        return None

    def savers(self) -> Sequence[Recipe]:
        """The ways to write a model that it opens in its own format. With none, the model's file is copied."""
        return ()

    def tuners(self) -> Sequence[Tuner]:
        return ()

    def quantizers(self) -> Sequence[Quantizer]:
        return ()

    def int8_quantizer(self) -> Quantizer | None:
        """The one that ``int8`` means here when no scheme is named."""
        return next((one for one in self.quantizers() if one.quantization.rounds_activations), None)

    def settings(self, options: RunnerOptions) -> RunnerSettings:
        return {}

    def usage(self, path: str, device: Device, dtype: str, release: tuple[int, ...]) -> str:
        """Lines of Python that load a model. ``path`` is an expression."""
        return ""

    def library(self) -> Library:
        return import_module(f"{type(self).__module__}.library").LIBRARY

    def runner_class(self) -> Callable[[str, Any, Sequence[str]], Runner]:
        return import_module(f"{type(self).__module__}.runner").Runner

    # A backend keeps no state, so these can be sent to a worker as jobs.

    def examine(self, device: Device) -> Device:
        return self.library().examine(device)

    def signature(self, model: ModelSpec, example: str, every_axis: bool) -> Signature:
        """For a format that only this library reads. If the model brings an example, it goes to that file."""
        raise NotImplementedError

    def ops_used(self, model: ModelSpec, call: str) -> list[str]:
        """For a model that is code: the names of the functions that this call uses."""
        return []

    def scan(self, model: ModelSpec, target: Target, calls: Sequence[str]) -> list[Fault]:
        """For a model in a format of its own: every op that fails or overflows."""
        return []

    def observe(self, model: ModelSpec, call: str) -> Behaviour:
        """For a model that is code. Raises ``BackendError`` if it fails on that call."""
        raise NotImplementedError

    def frozen(self, model: ModelSpec, inputs: Sequence[TensorSpec], samples: Sequence[Sample]) -> Frozen:
        """For a model that is code, and has a branch: what a trace on the first sample gets wrong on the others."""
        raise NotImplementedError

    def intermediates(self, model: ModelSpec, target: Target, call: str, folder: str) -> Intermediates:
        """For a model that is code: what it computes on that call."""
        raise NotImplementedError


class Library(ABC):
    """What a backend does in a worker."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def build_flags(self) -> dict[str, str | None]:
        """What this wheel was compiled for."""
        return {}

    def discover(self) -> list[Device]:
        return [Device("cpu")]

    def examine(self, device: Device) -> Device:
        """Try a device that ``discover`` listed. Raises ``BackendError`` if it does not work."""
        return device

    def release_devices(self) -> None:  # noqa: B027
        """Give back the device memory that no job needs any more."""

    @abstractmethod
    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp: ...

    def open(self, config: RunnerConfig) -> Runner:
        if config.generation:
            from probes.prediction.loop import Loop

            return Loop.open(path_of(config.model), config.settings, config.generation, self.backend.runner_class())
        return self.backend.runner_class()(path_of(config.model), config.settings, config.outputs)

    def placement(self, runner: Runner, config: RunnerConfig, target: Target, calls: Sequence[str]) -> Placement | None:
        """Ask the runtime what it did with these calls, which the runner has run."""
        return None

    def profile(self, config: RunnerConfig, call: str) -> list[KernelTime]:
        """Where the time of that call goes, by the runtime's own profiler. Empty if it has none."""
        return []

    def try_custom_ops(self) -> None:
        """Load the libraries in ``CUSTOM_OPS``, which every node that is opened by itself gets too."""
        raise NotImplementedError

    def open_node(self, model: bytes, device: str) -> Callable[[dict[str, Any]], list[Any]]:
        """With ``runs_nodes``: load an ONNX model of one node."""
        raise NotImplementedError

    def read_node(self, model: bytes) -> None:
        """With ``needs_node_shapes``: only read such a model, since its shapes are not known."""
        raise NotImplementedError


def path_of(model: ModelSpec) -> str:
    assert isinstance(model, ModelFile)
    return model.path
