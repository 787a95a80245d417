"""Whether a dtype is slow depends on the CPU, so the clock is a stand-in here."""

import pytest
import torch

from probes.backends.torch.notes import Notes
from probes.runtime import timer
from probes.watch.torch.speed import SlowProducts


@pytest.mark.parametrize(("milliseconds", "kinds"), [(30, ["slow-dtype"]), (3, [])])
def test_a_product_is_held_against_float32(monkeypatch, milliseconds, kinds):
    monkeypatch.setattr(timer, "turn", lambda run: 2 if run().dtype == torch.float32 else milliseconds)
    notes, x = Notes(), torch.ones(100, 100, dtype=torch.bfloat16)
    SlowProducts(notes).after(torch.ops.aten.mm.default, (x, x), {}, x @ x)
    assert [fault.kind for fault in notes.faults] == kinds
