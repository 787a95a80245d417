"""The backends, in the order in which reports show them."""

from __future__ import annotations

from importlib import import_module

from probes.backends.spec import Spec

BACKENDS: dict[str, Spec] = {
    name: import_module(f"{__name__}.{name}").SPEC for name in ("torch", "onnxruntime", "openvino", "nncf", "coreml")
}
