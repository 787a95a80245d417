"""Save a model so that it runs in torch without optdoctor."""

import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import torch

from probes.api.errors import BackendError, stage
from probes.api.models import ModelFunction, ModelSpec
from probes.api.outcome import Status
from probes.api.recipes import Artifact, BuildRequest
from probes.backends.torch import export, loaders, torchscript
from probes.runtime import npz


def _copy_code(model: ModelSpec, folder: str) -> str:
    if not isinstance(model, ModelFunction) or not os.path.isfile(file := model.place):
        raise BackendError(Status.UNSUPPORTED, "convert", "the model was not given as a file of code")
    home = Path(file).resolve().parent
    for name, module in list(sys.modules.items()):  # the neighbours that it imported
        path = Path(str(vars(module).get("__file__") if isinstance(module, ModuleType) else None))
        top = home / name.partition(".")[0]
        if path.suffix == ".py" and (path == top.with_suffix(".py") or top in path.parents):
            os.makedirs(Path(folder, path.relative_to(home)).parent, exist_ok=True)
            shutil.copyfile(path, Path(folder, path.relative_to(home)))
    return shutil.copyfile(file, os.path.join(folder, "rebuilt_model.py"))


def as_code(request: BuildRequest) -> Artifact:
    adapter = loaders.load(request.model)
    with stage("convert"):
        path = _copy_code(request.model, request.folder)
        torch.save(adapter.module.model.state_dict(), os.path.join(request.folder, "rebuilt_model.pt"))
        return Artifact(path, adapter.output_names(adapter.tensors(npz.load(request.examples[0]))))


def as_graph(request: BuildRequest, device: str, dtype: str, traced: bool) -> Artifact:
    """As a TorchScript trace, or as an exported program."""
    if traced and not torchscript.is_offered():
        raise torchscript.absence()
    adapter = loaders.load(request.model, device)
    path = os.path.join(request.folder, "model.pt" if traced else "model.pt2")
    # torch's own opening fails on some names with accents.
    with stage("convert"), torch.no_grad(), open(path, "wb") as file:
        module = adapter.moved(device, dtype)
        typical = npz.load(request.examples[0])
        outputs = list(module.named(*adapter.tensors(typical, device, dtype)))
        if traced:
            torch.jit.save(torchscript.trace(module, adapter.tensors(typical, device, dtype)), file)
        else:
            examples = export.example_for_export(adapter, request, device, dtype)
            torch.export.save(torch.export.export(module, examples, **export.dynamic_shapes(request.inputs)), file)
    return Artifact(path, outputs)
