"""The controls on a module itself: is it random, does it keep state, and does all that it takes and gives survive?"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from probes.api.behaviour import Behaviour
from probes.api.errors import stage
from probes.api.faults import Fault, SourceLine
from probes.api.models import ExportedProgram, HubModel, ModelSpec
from probes.backends.torch import frozen, loaders, models, torchscript
from probes.backends.torch.adapter import ModuleAdapter, named_leaves
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.preserve_state import preserve_state
from probes.backends.torch.seeding import seed
from probes.runtime import npz, user_code
from probes.runtime.fidelity import snr

#: Two runs may add in another order. Closer than this, they are the same.
_REPEAT_DB = 100.0
_RANKING = {"topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "median", "mode", "nms", "unique"}
_ATTENDING = ("softmax", "attention", "cdist", "bmm", "einsum")
#: A tensor of no more values than this is watched by its contents, since ``.data`` changes it unnoticed.
_WATCHED_VALUES = 4096


def _run(adapter: ModuleAdapter, feeds: Mapping[str, np.ndarray], draw: int = 0) -> dict[str, np.ndarray]:
    seed(draw, adapter.example)
    with torch.no_grad():
        return {name: to_numpy(one).copy() for name, one in adapter.module.named(*adapter.tensors(feeds)).items()}


def _difference(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> str:
    """How far apart two runs are, or nothing."""
    if [(name, one.shape) for name, one in first.items()] != [(name, one.shape) for name, one in second.items()]:
        return "give other shapes"
    snr_db = min((snr(first[name], second[name]) for name in first), default=_REPEAT_DB)
    return "" if snr_db >= _REPEAT_DB else f"agree to {snr_db:.0f} dB" if snr_db > 0 else "give unrelated results"


def _first_change(run: Callable[[], object], read: Callable[[], object]) -> tuple[SourceLine, ...]:
    """The user's line during which ``read`` first gives something else."""
    before: object = None
    current: tuple[SourceLine, ...] = ()
    found: list[tuple[SourceLine, ...]] = []

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal before, current
        if found or not user_code.is_own(frame):
            return None
        now = read()
        if current and now != before:
            found.append(current)
        before, current = now, user_code.own_lines(frame.f_back if event == "return" else frame)
        return on_event

    outer = sys.gettrace()
    sys.settrace(on_event)
    try:
        run()
    finally:
        sys.settrace(outer)
    return found[0] if found else ()


def _torch_generator() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _python_generators() -> object:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _fingerprint(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        is_watched = value.layout == torch.strided and value.numel() <= _WATCHED_VALUES and not value.is_quantized
        return id(value), value._version, to_numpy(value).tobytes() if is_watched else None
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, dict):
        return [_fingerprint(part) for part in value.values()]
    return [_fingerprint(part) for part in value] if isinstance(value, list) else id(value)


def _state(model: torch.nn.Module) -> object:
    return [_fingerprint(vars(module)) for module in model.modules()]


def _instability(adapter: ModuleAdapter, feeds: Mapping[str, np.ndarray]) -> Iterator[Fault]:
    """Another call comes between the first two, for a model that remembers only its last input."""
    run = partial(_run, adapter, feeds)
    first = run()
    with suppress(Exception):
        _run(adapter, {name: one / 2 + 0.25 if one.dtype.kind == "f" else one for name, one in feeds.items()})
    if difference := _difference(first, run()):
        where = _first_change(run, partial(_state, adapter.module.model)) or adapter.built_at
        yield Fault("keeps-state", f"Two runs on one input, with one seed, {difference}.", where=where)
        return
    seed()
    untouched = _torch_generator(), _python_generators()
    run()
    draws = _torch_generator() != untouched[0], _python_generators() != untouched[1]
    may_draw = any(draws) or any(tensor.device.type != "cpu" for tensor in adapter.example)
    differences = (_difference(first, run(draw)) for draw in range(1, 33)) if may_draw else ()
    if difference := next(filter(None, differences), ""):
        where = _first_change(run, _torch_generator if draws[0] else _python_generators) or adapter.built_at
        yield Fault("random", f"Two runs on one input {difference}.", where=where)
        if draws[1]:
            detail = "It draws from Python's or numpy's generator, and an export keeps one draw."
            yield Fault("frozen-value", detail, where=_first_change(run, _python_generators))


def _training_mode(adapter: ModuleAdapter, feeds: Mapping[str, np.ndarray]) -> Iterator[Fault]:
    """Only if it makes a difference: a model with no dropout and no batch statistics is the same in both modes."""
    if not adapter.left_training:
        return
    evaluating = _run(adapter, feeds)
    with preserve_state(adapter.module.model) as model:
        for name, module in model.named_modules():
            module.training = name in adapter.left_training
        try:
            difference = _difference(evaluating, _run(adapter, feeds))
        except Exception:  # such as a batch norm on one row
            difference = "do not both run"
    if difference:
        yield Fault("training-mode", f"Its two modes {difference}.", where=adapter.built_at)


def _not_tensors(adapter: ModuleAdapter, result: Any) -> Iterator[Fault]:
    if lost := [f"'{name}' ({type(one).__name__})" for name, one in named_leaves(result) if not torch.is_tensor(one)]:
        yield Fault("dropped-output", f"Left out: {', '.join(lost)}.")
    if adapter.constants:
        kept = ", ".join(f"{name}={value!r:.40}" for name, value in adapter.constants.items())
        yield Fault("dropped-input", f"No tensors, and kept as in the example: {kept}.")


def _is_plain(result: Any) -> bool:
    parts: Sequence[Any] = [result]
    if type(result) in (tuple, list, dict):
        parts = list(result.values() if isinstance(result, dict) else result)
    return all(isinstance(part, torch.Tensor) for part in parts)


def _thresholds(adapter: ModuleAdapter, call: str) -> tuple[list[float] | None, list[Fault]]:
    """And a fault, if a model that can be traced could not be examined."""
    if not torchscript.can_trace():
        detail = "With no tracer in this torch, its code was not searched for branches. Only other inputs tested it."
        return None, [Fault("not-examined", detail)]
    try:
        suspects = frozen.Tracer(adapter, call).suspects()
    except Exception as error:
        try:
            with torch.no_grad():
                torchscript.trace(adapter.module, adapter.tensors(npz.load(call)))
        except Exception:  # then it has no trace to be wrong
            return None, []
        return None, [Fault("not-examined", f"Its code was not searched for branches: {error!r:.200}")]
    return frozen.thresholds(list(suspects.values())) if suspects else None, []


def observe(model: ModelSpec, call: str) -> Behaviour:
    """Raises ``BackendError`` if the model fails on that call."""
    adapter, feeds = loaders.load(model), npz.load(call)
    with stage("run"):
        with torch.no_grad():
            result = adapter.module.result(*adapter.tensors(feeds))
        faults = [*_instability(adapter, feeds), *_training_mode(adapter, feeds), *_not_tensors(adapter, result)]
    functions = models.functions(model, call)
    is_library_code = isinstance(model, ExportedProgram) or (isinstance(model, HubModel) and not model.trust)
    thresholds, unexamined = (None, []) if is_library_code else _thresholds(adapter, call)
    is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in adapter.module.modules())
    return Behaviour(
        [*faults, *unexamined],
        not _RANKING.isdisjoint(functions),
        any(word in name for name in functions for word in _ATTENDING),
        thresholds,
        adapter.takes_plain_tensors and _is_plain(result) and not is_scripted,
        type(adapter.module.model).__name__ if isinstance(model, HubModel) else "",
        adapter.task,
    )
