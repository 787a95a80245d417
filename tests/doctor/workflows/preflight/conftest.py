"""Small models, and a record of all that a check must leave alone."""

import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[4]


class Step(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def chain():
    """``chain(name=module_or_function, ...)`` applies them in turn."""

    def build(**steps):
        model = torch.nn.Sequential()
        for name, step in steps.items():
            model.add_module(name, step if isinstance(step, torch.nn.Module) else Step(step))
        return model

    return build


@pytest.fixture
def state_of():
    def values(tensor):
        return tensor is not None and (id(tensor), tensor.dtype, tensor.requires_grad, tensor._version, tensor.tolist())

    def record(model):
        return {
            "weights": [values(tensor) for tensor in (*model.parameters(), *model.buffers())],
            "gradients": [values(weight.grad) for weight in model.parameters()],
            "modules": [(type(one), {key: id(value) for key, value in vars(one).items()}) for one in model.modules()],
            "hooks": [(len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()],
            "random": (
                torch.get_rng_state().tolist(),
                random.getstate(),
                np.random.get_state()[1].tolist(),
                np.random.get_state()[2],
            ),
            "modes": (
                torch.is_grad_enabled(),
                torch._C._len_torch_dispatch_stack(),
                torch._C._len_torch_function_stack(),
            ),
        }

    return record


@pytest.fixture
def script(tmp_path):
    """``script(python, code)`` runs it from a file with no ``__main__`` guard, and gives what it printed."""

    def run(python, code, **variables):
        (tmp_path / "script.py").write_text(code, encoding="utf-8")
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8", **variables}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every import of another stack's torch compiles it
        done = subprocess.run(
            [python, "script.py"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
