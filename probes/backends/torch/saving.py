"""Save a model so that it runs in torch without optdoctor."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from probes.backends.torch import export, sources
from probes.backends.torch.models import Session
from probes.models import calls
from probes.outcome import UNSUPPORTED
from probes.stages import Stopped, stage


def _as_code(source: dict[str, Any], folder: str) -> str:
    file = source["target"].rpartition(":")[0]
    if source["kind"] != "factory" or not os.path.isfile(file):
        raise Stopped(UNSUPPORTED, "convert", "the model was not given as a file of code")
    torch.save(sources.load(source).module.model.state_dict(), os.path.join(folder, "rebuilt_model.pt"))
    home = Path(file).resolve().parent
    for name, module in list(sys.modules.items()):  # the neighbours that it imported
        path = Path(str(vars(module).get("__file__") if isinstance(module, ModuleType) else None))
        top = home / name.partition(".")[0]
        if path.suffix == ".py" and (path == top.with_suffix(".py") or top in path.parents):
            os.makedirs(Path(folder, path.relative_to(home)).parent, exist_ok=True)
            shutil.copyfile(path, Path(folder, path.relative_to(home)))
    return shutil.copyfile(file, os.path.join(folder, "rebuilt_model.py"))


def save(
    source: dict[str, Any], inputs: Sequence[str], folder: str, device: str, dtype: str, form: str
) -> dict[str, Any]:
    """``form`` is trace, program or code."""
    with stage("convert"), torch.no_grad():
        if form == "code":
            return {"format": "saved", "path": _as_code(source, folder)}
        session = Session(source, device, dtype)
        examples = session.tensors(calls.load(max(inputs, key=os.path.getsize)))
        path = os.path.join(folder, "model.pt" if form == "trace" else "model.pt2")
        with open(path, "wb") as file:  # torch's own opening fails on some names with accents
            if form == "trace":
                torch.jit.save(torch.jit.trace(session.module, examples, check_trace=False), file)
            else:
                program = torch.export.export(session.module, examples, **export.dynamic_shapes(sources.load(source)))
                torch.export.save(program, file)
    return {"format": "saved", "path": path}
