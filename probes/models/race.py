"""Judge and time models that stay open in this worker, so that the host can let them take turns."""

from __future__ import annotations

import gc
import json
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from probes.backends import BACKENDS
from probes.models import PERFECT, calls, fidelity
from probes.stages import stage

_open: dict[str, Any] = {}
_warm: set[str] = set()
#: In seconds: a turn has four runs unless that is longer than the one, and more while it is shorter than the other.
_LONG_TURN, _SHORT_TURN, _MOST_RUNS = 0.2, 0.04, 50
#: torch's and TensorRT's compilers settle only after a few runs.
_WARM_UP_RUNS = 3


def _opened(model: dict[str, Any]) -> Any:
    """A model has a ``runtime`` and either a saved model's ``path`` or an eager model's ``source``."""
    key, spec = json.dumps(model), BACKENDS[model["runtime"]]
    if key not in _open:
        with stage("load"):
            if "source" in model:
                import_module("torch").set_num_threads(model["settings"]["threads"])
                _open[key] = spec.part("models").open_model(model["source"], "cpu", "float32").run
            else:
                open_runner = spec.part("standalone").open_runner
                _open[key] = open_runner(model["path"], model["settings"], model["outputs"])
    return _open[key]


def close(models: Sequence[dict[str, Any]] = ()) -> None:
    """Also hands back the memory that a build has left, which glibc would keep."""
    for key in map(json.dumps, models):
        _open.pop(key, None)
        _warm.discard(key)
    gc.collect()
    if sys.platform == "linux":
        getattr(import_module("ctypes").CDLL(None), "malloc_trim", int)(0)


def forget() -> None:
    _open.clear()
    _warm.clear()


def _go_quiet() -> None:
    """A runtime's idle threads spin for a while after a run, and would slow whoever is timed next."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02 if sys.platform == "win32" else 0.011)  # longer than a tick of the clock
        if time.process_time() - before < 0.001:
            return


def turn(model: dict[str, Any], call: str) -> float:
    """The milliseconds of the best of a few runs, which other programs and cold caches disturbed least."""
    run, feeds, key = _opened(model), calls.load(call), json.dumps(model)

    def seconds() -> float:
        start = time.perf_counter()
        run(feeds)
        return time.perf_counter() - start

    with stage("run"):
        if key not in _warm:
            _warm.add(key)
            for _ in range(_WARM_UP_RUNS - 1 if seconds() < 1 else 0):
                seconds()
        times = [seconds()]
        while len(times) < _MOST_RUNS and sum(times) < (_SHORT_TURN if len(times) >= 4 else _LONG_TURN):
            times.append(seconds())
    _go_quiet()
    return 1000 * min(times)


def _measured(run: Any, pairs: Sequence[Sequence[str]], logits: Sequence[str], hopeless_db: float) -> fidelity.Fidelity:
    def runs() -> Iterator[tuple[Any, Any, Any]]:
        for call, expected in pairs:
            feeds = calls.load(call)
            with stage("run"):
                results = calls.flat(run(feeds))
            yield feeds, calls.load(expected), results

    return fidelity.measure(runs(), logits, hopeless_db)


def judge(
    model: dict[str, Any], pairs: Sequence[Sequence[str]], logits: Sequence[str], hopeless_db: float
) -> fidelity.Fidelity:
    """``pairs`` has the files with each call's inputs and the original's outputs."""
    return _measured(_opened(model), pairs, logits, hopeless_db)


def judge_folder(
    script: str, groups: Sequence[Sequence[Sequence[str]]], logits: Sequence[str]
) -> list[fidelity.Fidelity]:
    """By the folder's own script, as its users will run it."""
    with stage("load"):
        model = import_module("runpy").run_path(script)["load"]()
    return [_measured(lambda feeds: model(**feeds), pairs, logits, -PERFECT) for pairs in groups]
