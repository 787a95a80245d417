"""The line that puts a torch model on a path."""

from __future__ import annotations

from probes.backends.spec import Device


def code(path: str, device: Device, dtype: str, version: str) -> str:
    return f"model = model.to({device.name!r}, torch.{dtype}).eval()  # and its float inputs likewise"
