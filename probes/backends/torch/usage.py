"""The line that puts a torch model on a path."""

from __future__ import annotations

from typing import Any

from probes.backends.spec import Device


def code(path: str, device: Device, dtype: str, version: str) -> str:
    return f"model = model.to({device.name!r}, torch.{dtype}).eval()  # and its float inputs likewise"


def settings(device: Device, dtype: str, threads: int, inputs: Any, source: Any, **_: Any) -> dict[str, Any]:
    named = {"function": source["target"].rpartition(":")[2]} if source["kind"] == "factory" else {}
    return {"device": device.name, "dtype": dtype, "threads": threads, "inputs": inputs, **named}
