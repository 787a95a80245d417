"""Open sessions, and read from the profiler what they really executed."""

from __future__ import annotations

import json
import os
from functools import lru_cache
from typing import Any, Callable, NamedTuple

import onnxruntime as ort

from probes.api.backend import CUSTOM_OPS
from probes.api.errors import BackendError, stage
from probes.api.outcome import Status
from probes.backends.onnxruntime import CPU, device_of, provider_chain
from probes.backends.onnxruntime.runner import preload
from probes.runtime import scratch


class Kernel(NamedTuple):
    node: str
    op_type: str
    provider: str
    #: ONNX Runtime's names for the element types of its inputs and outputs.
    types: frozenset[str]
    milliseconds: float = 0.0


@lru_cache(maxsize=None)
def providers_for(device: str) -> list[str]:
    """The device's provider, then those that take the nodes that it leaves. Their libraries are loaded."""
    listed = {device_of(provider): provider for provider in ort.get_available_providers()}
    providers = [provider for provider in provider_chain(listed.get(device, CPU)) if provider in listed.values()]
    preload(providers)
    return providers


def options(profile: bool = False, tiny: bool = False) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    if tiny:  # starting threads and an arena costs more than a tiny op does
        settings.intra_op_num_threads = 1
        settings.enable_cpu_mem_arena = False
    if profile:
        settings.enable_profiling = True
        settings.profile_file_prefix = os.path.join(scratch.folder(), "profile")
    return settings


def with_custom_ops(settings: Any) -> Any:
    with stage("load"):
        for library in json.loads(os.environ.get(CUSTOM_OPS, "[]")):
            settings.register_custom_ops_library(library)
    return settings


def open_session(model: bytes | str, device: str, settings: Any) -> Any:
    """A session on that device, and on no other in its place. Old releases ignore ``enable_fallback``."""
    providers = providers_for(device)
    with stage("load"):
        session = ort.InferenceSession(model, settings, providers=providers, enable_fallback=0)
    session.disable_fallback()
    if device not in map(device_of, session.get_providers()):
        raise BackendError(
            Status.UNAVAILABLE, "load", f"ONNX Runtime accepted {device} and used {session.get_providers()[0]}"
        )
    return session


def function_of(path: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A graph on the CPU, from its inputs by name to its outputs by name. It passes over inputs that it lacks."""
    session = open_session(path, "cpu", with_custom_ops(options()))
    taken = {one.name for one in (*session.get_inputs(), *session.get_overridable_initializers())}
    outputs = [one.name for one in session.get_outputs()]
    return lambda feeds: dict(zip(outputs, session.run(None, {name: feeds[name] for name in taken & set(feeds)})))


def kernels_run(session: Any) -> list[Kernel]:
    """End a profiled session's profile, and list the kernels in it."""
    path = session.end_profiling()
    with open(path, encoding="utf-8", errors="replace") as file:
        events = json.load(file, strict=False)
    os.unlink(path)
    return [_kernel(event) for event in events if event["name"].endswith("_kernel_time")]


def _kernel(event: dict[str, Any]) -> Kernel:
    args = event["args"]
    tensors = [*args.get("input_type_shape", ()), *args.get("output_type_shape", ())]
    types = frozenset(name for tensor in tensors for name in tensor)
    return Kernel(event["name"][: -len("_kernel_time")], args["op_name"], args["provider"], types, event["dur"] / 1000)
