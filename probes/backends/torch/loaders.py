"""Load a torch model from where the user keeps it. Its float32 form on the CPU is the original."""

from contextlib import suppress
from functools import lru_cache
from importlib import import_module

import torch

from probes.api.errors import BackendError, stage
from probes.api.models import ExportedProgram, HubModel, LiveModel, ModelFunction, ModelSpec, ScriptedModel
from probes.api.outcome import Status
from probes.backends.torch import hub_inputs, live, networks, pipelines, scripted
from probes.backends.torch.adapter import ModuleAdapter, adapter_of, float64_weights, from_example, training_modules
from probes.backends.torch.seeding import seed
from probes.runtime import user_code


def _from_function(model: ModelFunction) -> ModuleAdapter:
    """Seeded, so that a model with random weights is the same one in every worker."""
    seed()
    made, last_line = user_code.call(model.place, model.function)
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and isinstance(made[0], torch.nn.Module)):
        why = f"it must return (module, example_inputs), and returned a {type(made).__name__}"
        raise BackendError(Status.UNSUPPORTED, "build", why)
    left_training, wide = training_modules(made[0]), float64_weights(made[0])
    adapter = adapter_of(made[0].eval().float().cpu(), made[1])
    adapter.left_training, adapter.built_at, adapter.came_in_float64 = left_training, last_line, wide
    return adapter


def _from_program(model: ExportedProgram, device: str) -> ModuleAdapter:
    """Its graph has devices written into it, which ``to`` would leave."""
    with open(model.path, "rb") as file:
        program = torch.export.load(file)
    with suppress(ImportError):  # before 2.5 it stays where it was exported
        program = import_module("torch.export.passes").move_to_device_pass(program, device)
    wide = float64_weights(module := program.module())
    adapter = from_example(module.float(), *program.example_inputs)
    adapter.came_in_float64 = wide
    adapter.takes_plain_tensors = False  # the user has a file, and no module to export
    user_inputs = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs]
    tensors = [value for value in (node.meta.get("val") for node in nodes) if isinstance(value, torch.Tensor)]
    adapter.inputs = [
        spec._replace(dims=tuple(size if isinstance(size, int) else str(size) for size in tensor.shape))
        for spec, tensor in zip(adapter.inputs, tensors)
    ]
    return adapter


@lru_cache(maxsize=1)
def _load(model: ModelSpec, device: str) -> ModuleAdapter:
    with stage("build"):
        if isinstance(model, ModelFunction):
            return _from_function(model)
        if isinstance(model, ExportedProgram):
            return _from_program(model, device)
        if isinstance(model, ScriptedModel):
            return scripted.load(model)
        assert isinstance(model, HubModel)
        if model.network:
            return networks.load(model)
        return pipelines.load(model) if model.recorded_arguments else hub_inputs.load(model)


def load(model: ModelSpec, device: str = "cpu") -> ModuleAdapter:
    """The last model stays loaded, since job after job asks for it. ``device`` is where it will be moved to."""
    if isinstance(model, LiveModel):
        return live.REGISTERED[model.key]
    return _load(model, device if isinstance(model, ExportedProgram) else "cpu")
