"""Seeded torch models from a grammar of healthy parts and of faults that fool an exporter.

The judge is torch itself, on calls that the command never saw.
"""

import os
import random
import runpy

import numpy as np
import pytest
import torch

import doctor as library

TRIES = int(os.environ.get("DOCTOR_TEST_TRIES", "8"))
#: Each is the body of a forward from x to x, of shape [batch, length, 8].
HEALTHY = (
    "x = self.linear(x)",
    "x = F.gelu(x) + x",
    "x = x + x.mean(1, keepdim=True)",
    "x = x / x.shape[1] ** 0.5",
    "x = x + self.conv(x.transpose(1, 2)).transpose(1, 2)",
    "x = torch.where(x > {level}, x * 0.5, x)",
    "x = x + torch.arange(x.shape[1])[:, None] / {size}",
    "x = F.pad(x, (0, 0, 0, {multiple} - x.shape[1] % {multiple}))",
    "x = x + x.cumsum(1) / {size}",
    "x = x + (x.tanh() @ x.tanh().transpose(1, 2)).softmax(-1) @ x",
    "assert x.shape[-1] == 8\nx = x * 2",
    "if x.shape[1] < 1:\n    raise ValueError('no tokens')",
    "if not torch.isfinite(x).all():\n    raise ValueError('not finite')",
    "if x.dim() == 2:\n    x = x[None]",
    "x = F.dropout(x, 0.5, self.training)",
    "for _ in range({multiple}):\n    x = x + x.sin() / 4",
)
#: The first line of each is the one to name.
FAULTS = (
    "if x.shape[1] % {multiple}:\n    x = F.pad(x, (0, 0, 0, {multiple} - x.shape[1] % {multiple}))",
    "if x.shape[1] > {size}:\n    x = x[:, : {size}]",
    "if x.shape[1] > {size}:\n    x = x[:, : {size}]\nx = (x + 3).mean(1, keepdim=True)",
    "if x.shape[0] == 1:\n    x = x * 2",
    "if x.abs().max() > {level} * 50:\n    x = x / x.abs().max()",
    "if x.abs().mean() < {level} / 500:\n    x = x + 1",
    "if x.max() > {level} * 100 and x.min() < -{level} * 100:\n    x = x / 7",
    "if x.shape[1] > {size} and x.shape[0] > 2:\n    x = x / 7",
    "x = x * torch.tensor(data=[x.shape[0]])",
    "x = x / len(x)",
    "x = x * int(x.shape[1])",
    "x = x / (1 + x.abs().max().item())",
    "x = x - torch.from_numpy(x.detach().numpy().mean((0, 1)))",
    "x = torch.stack([step * (number + 1) for number, step in enumerate(x.unbind(1))], 1)",
    "x = x * min(x.shape[1], {size})",
    "self.calls += 1\nx = x * self.calls",
)
HEAD = """import torch
import torch.nn.functional as F
class Part(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv, self.calls = torch.nn.Linear(8, 8), torch.nn.Conv1d(8, 8, 3, padding=1), 0
"""


def write_model(path, chance, fault):
    """Gives the line of the fault, if there is one."""
    bodies = chance.sample(HEALTHY, chance.randint(2, 4))
    faulty = chance.randint(0, len(bodies)) if fault else None
    if fault:
        bodies.insert(faulty, fault)
    lines, line = HEAD.splitlines(), None
    for number, body in enumerate(bodies):
        lines += [f"class Part{number}(Part):", "    def forward(self, x):"]
        line = len(lines) + 1 if number == faulty else line
        body = body.format(level=chance.randint(1, 9), size=chance.randint(20, 300), multiple=chance.choice((2, 3, 4)))
        lines += [f"        {text}" for text in (*body.splitlines(), "return x")]
    parts = ", ".join(f"Part{number}()" for number in range(len(bodies)))
    lines += [
        "def build():",
        "    torch.manual_seed(0)",
        f"    return torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), {parts}).eval(), torch.randn(2, 12, 8)",
    ]
    path.write_text("\n".join(lines))
    return line


def later_calls(chance):
    yield torch.randn(2, 12, 8)
    for _ in range(40):
        shape = chance.choice((1, 2, 2, 5)), chance.choice((12, 12, chance.randint(1, 30), chance.randint(30, 700))), 8
        yield torch.randn(shape) * chance.choice((1, 1, 1e-4, 0.02, 30, 2000))


#: Every fault once, or more often in a long hunt, and as many healthy models as there are tries.
CASES = [*(FAULTS * max(TRIES // 8, 1)), *[None] * TRIES]


@pytest.mark.parametrize(("seed", "fault"), list(enumerate(CASES)), ids=range(len(CASES)))
def test_no_false_success_and_no_false_alarm(seed, fault, run, snr, tmp_path):
    chance, file = random.Random(seed), tmp_path / "net.py"
    line = write_model(file, chance, fault)
    target = ("--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32")
    said = run("optimize", f"{file}:build", *target, "-o", tmp_path / "out")
    alarms = [one for one in said["findings"] if one["id"] not in ("few-inputs", "no-gain", "noisy-timing")]
    if line is None:
        assert (said.code, alarms) == (0, []), file.read_text()
    else:
        assert line in [place["line"] for one in alarms for place in one["where"]], file.read_text()
    if said.code:
        return
    model, result = runpy.run_path(str(file))["build"]()[0], library.load(tmp_path / "out")
    for x in later_calls(chance):
        try:
            (got,) = result(input=x.numpy()).values()
        except Exception:
            assert fault and x.shape != (2, 12, 8), f"it refuses {x.shape}"
            continue
        with torch.no_grad():
            expected = model(x).numpy()
        assert np.array_equal(expected, got) or snr(expected, got) > 40, (x.shape, file.read_text())
