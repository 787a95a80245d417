"""A torch model as a function from named tensors to named tensors, which is what converters take."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Callable

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from probes import dtypes
from probes.api.errors import BackendError, stage
from probes.api.faults import WHOLE_MODEL, SourceLine
from probes.api.models import TensorSpec
from probes.api.outcome import Status

#: Gets the model and the tensors by name, and calls the one with the others.
Caller = Callable[[Any, "dict[str, torch.Tensor]"], Any]
_PREFIX = "model."


def named_leaves(result: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    """Each tensor in a model's result, and each other value that holds none."""
    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, part in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from named_leaves(part, str(key) if name == "output" else f"{name}_{key}")
    elif dataclasses.is_dataclass(result):
        yield from named_leaves({field.name: getattr(result, field.name) for field in dataclasses.fields(result)}, name)
    elif isinstance(result, (list, tuple)):
        places = (f"{name}_{position}" if len(result) > 1 else name for position in range(len(result)))
        leaves = [leaf for part, place in zip(result, places) for leaf in named_leaves(part, place)]
        yield from leaves if not leaves or any(torch.is_tensor(one) for _, one in leaves) else [(name, result)]
    elif result is not None:
        yield name, result


def named_tensors(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, leaf) for name, leaf in named_leaves(result) if isinstance(leaf, torch.Tensor))


class FlatModule(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: Sequence[str], call: Caller) -> None:
        super().__init__()
        self.model = model
        self.names = list(names)
        self.call = call
        self.training = False

    def train(self, mode: bool = True) -> FlatModule:
        """Exporters switch modes, which an exported program refuses and which would outlast the export."""
        return self

    def result(self, *tensors: torch.Tensor) -> Any:
        return self.call(self.model, dict(zip(self.names, tensors)))

    def named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs: dict[str, torch.Tensor] = {}
        for name, tensor in named_tensors(self.result(*tensors)):
            while name in self.names or name in outputs:
                name += "_out"
            outputs[name] = tensor
        return outputs

    def forward(self, *tensors: torch.Tensor) -> Any:
        outputs = tuple(self.named(*tensors).values())
        return outputs[0] if len(outputs) == 1 else outputs


def module_path(name: str) -> str:
    """From a name under ``FlatModule`` to the name in the user's model."""
    return name[len(_PREFIX) :] if name.startswith(_PREFIX) else WHOLE_MODEL


class ModuleAdapter:
    """A module with named inputs. ``example`` is the call that came with the model, if one did."""

    def __init__(
        self,
        model: torch.nn.Module,
        inputs: list[TensorSpec],
        call: Caller,
        example: Sequence[torch.Tensor] = (),
        dtype: str = "float32",
    ) -> None:
        self.module = FlatModule(model, [spec.name for spec in inputs], call)
        self.inputs = inputs
        self.example = list(example)
        self.dtype = dtype
        #: The arguments that are no tensors, by name.
        self.constants: dict[str, Any] = {}
        #: Its ``forward`` takes these tensors, in this order, and nothing else.
        self.takes_plain_tensors = False
        #: The paths of the modules that came in training mode, and the user's line that gave the model.
        self.left_training: Collection[str] = ()
        self.built_at: tuple[SourceLine, ...] = ()
        #: The weights and inputs that were in float64 before the model was cast to float32.
        self.came_in_float64: list[str] = []
        #: What a hub model was loaded for.
        self.task = ""
        self._outputs: list[str] = []

    def tensors(
        self, feeds: Mapping[str, np.ndarray], device: str = "cpu", dtype: str = "float32"
    ) -> tuple[torch.Tensor, ...]:
        given = [torch.tensor(feeds[spec.name]) for spec in self.inputs]
        return tuple(
            tensor.to(device, getattr(torch, dtype) if tensor.is_floating_point() else None) for tensor in given
        )

    def feedable_example(self) -> list[torch.Tensor]:
        """A copy of the example, as the model takes it."""
        return [
            one.detach().to("cpu", torch.float32 if one.is_floating_point() else None, copy=True)
            for one in self.example
        ]

    def moved(self, device: str, dtype: str) -> FlatModule:
        if (device, dtype) == ("cpu", "float32"):
            return self.module
        with stage("load"):
            return copy.deepcopy(self.module).to(device, getattr(torch, dtype))

    def output_names(self, examples: Sequence[torch.Tensor]) -> list[str]:
        if not self._outputs:
            with torch.no_grad():
                self._outputs = list(self.module.named(*examples))
        return self._outputs


def _leaf_names(name: str, value: Any) -> list[str]:
    count = len(tree_flatten(value)[0])
    if isinstance(value, dict) and len(value) == count:
        return [str(key) for key in value]
    return [name] if count == 1 else [f"{name}_{position}" for position in range(count)]


def _spec_of(name: str, tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(
        name, "float32" if tensor.is_floating_point() else dtypes.canonical(tensor.dtype), tuple(tensor.shape)
    )


def from_example(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ModuleAdapter:
    """Tensors, however nested, become inputs. Other arguments stay as they are in the example."""
    scripted = isinstance(model, torch.jit.ScriptModule)
    parameters = () if scripted else inspect.signature(model.forward).parameters.values()
    positional = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    labels = [
        positional[position] if position < len(positional) else f"input_{position}" for position in range(len(args))
    ]
    names = [leaf for label, value in (*zip(labels, args), *kwargs.items()) for leaf in _leaf_names(label, value)]
    names = [f"{name}_{position}" if names.count(name) > 1 else name for position, name in enumerate(names)]
    leaves, layout = tree_flatten((tuple(args), dict(kwargs)))
    leaves = [torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    example = {name: leaf for name, leaf in zip(names, leaves) if isinstance(leaf, torch.Tensor)}

    def call(module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        call_args, call_kwargs = tree_unflatten([tensors.get(name, leaf) for name, leaf in zip(names, leaves)], layout)
        return module(*call_args, **call_kwargs)

    adapter = ModuleAdapter(model, [_spec_of(*pair) for pair in example.items()], call, list(example.values()))
    adapter.constants = {name: one for name, one in zip(names, leaves) if name not in example and one is not None}
    takes_no_more = scripted or len(parameters) == len(args)
    adapter.takes_plain_tensors = takes_no_more and not kwargs and all(map(torch.is_tensor, args))
    return adapter


def training_modules(model: torch.nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if module.training]


def float64_weights(model: torch.nn.Module) -> list[str]:
    named = (*model.named_parameters(), *model.named_buffers())
    return [name for name, tensor in named if tensor.dtype == torch.float64]


def refuse_sparse(adapter: ModuleAdapter) -> None:
    for name, tensor in zip(adapter.module.names, adapter.example):
        if tensor.layout != torch.strided or tensor.is_nested:
            why = f"its example '{name}' is a sparse or nested tensor, and exports take only dense ones"
            raise BackendError(Status.UNSUPPORTED, "build", why)


def adapter_of(model: torch.nn.Module, example: Any) -> ModuleAdapter:
    """An example is a mapping of keywords, a sequence of arguments, or one argument."""
    if hasattr(example, "keys"):
        return from_example(model, (), dict(example))
    return from_example(model, example if isinstance(example, (tuple, list)) else (example,), {})
