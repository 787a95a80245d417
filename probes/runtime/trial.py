"""Load a whole model, run it on samples, compare it with the original and time it."""

from __future__ import annotations

import ctypes
import math
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Callable

import numpy as np

from probes.api.backend import Runner
from probes.api.errors import BackendError, stage
from probes.api.models import RunnerConfig
from probes.api.trials import PERFECT, Fidelity, Placement, Sample, Trial, TrialRequest
from probes.backends import BACKENDS
from probes.runtime import fidelity, npz, timer

#: A model that is too slow to win is verified only for this long.
_LOSERS_MILLISECONDS = 3000
_PROFILED_CALLS = 4
#: The models that take turns in a benchmark, each ready to run on the timed call.
_benchmarked: dict[str, Callable[[], object]] = {}


def _open(config: RunnerConfig) -> Runner:
    with stage("load"):
        if not config.script:
            return BACKENDS[config.runtime].library().open(config)
        model = runpy.run_path(config.script)["load"]()
    return lambda inputs: model(**inputs)


def _release_memory() -> None:
    """glibc would keep what a model or a build has freed."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


class _TrialRunner:
    """One runner's way through the samples. A sample that fails does not stop the others."""

    def __init__(self, request: TrialRequest) -> None:
        self._request, self._runner = request, _open(request.config)
        self._failures: list[tuple[Sample, str]] = []
        self._ran: list[str] = []
        self._nan_outputs: dict[str, None] = {}
        self._all_finite = True

    def _call(self, feeds: dict[str, Any]) -> dict[str, Any]:
        with stage("run"):
            return self._runner(feeds)

    def _note_values(self, sample: Sample, outputs: dict[str, np.ndarray]) -> None:
        for name, values in outputs.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                self._all_finite = False
                if np.isnan(values).any() and not os.path.exists(sample.expected):
                    self._nan_outputs[name] = None

    def _runs(self, samples: Sequence[Sample], are_edge_cases: bool) -> Iterator[fidelity.Comparison]:
        for sample in samples:
            feeds = npz.load(sample.inputs)
            try:
                outputs = npz.flat(self._call(feeds))
            except BackendError as error:
                if error.spoils_process:
                    raise
                if not (sample.optional and self._request.records):
                    self._failures.append((sample, error.message))
                continue
            self._ran.append(sample.inputs)
            if not are_edge_cases:
                self._note_values(sample, outputs)
            if self._request.records:
                npz.save(sample.expected, outputs)
            elif os.path.exists(sample.expected):
                yield feeds, npz.load(sample.expected), outputs

    def _fidelity(self, samples: Sequence[Sample], early_stop_db: float, are_edge_cases: bool) -> Fidelity | None:
        found = fidelity.measure(self._runs(samples, are_edge_cases), self._request.logits, early_stop_db)
        return found if found.calls or found.mismatch else None

    def _milliseconds(self, turns: int) -> float | None:
        if self._request.timed and not self._failures:
            run = partial(self._call, npz.load(self._request.timed.inputs))
            if not self._ran:
                timer.warm_up(run)
            return min(timer.turn(run) for _ in range(turns))
        return None

    def run(self) -> Trial:
        request, samples, early = self._request, self._request.samples, None
        if math.isfinite(request.time_to_beat):
            with suppress(BackendError):  # the sample will fail again, and be named
                early = self._milliseconds(1)
        if early and early > request.time_to_beat:
            samples = samples[: max(int(_LOSERS_MILLISECONDS / early), 1)]
        found = self._fidelity(samples, request.early_stop_db, are_edge_cases=False)
        on_edge_cases = self._fidelity(request.edge_cases, -PERFECT, are_edge_cases=True)
        late = self._milliseconds(request.turns)
        with stage("run"):
            config, calls = request.config, self._ran[:_PROFILED_CALLS]
            library = BACKENDS[config.runtime].library()
            placement = None if config.script else library.placement(self._runner, config, request.target, calls)
        return Trial(
            self._failures,
            found,
            on_edge_cases,
            list(self._nan_outputs),
            self._all_finite,
            placement or Placement(),
            min(filter(None, (early, late)), default=None),
        )


def run(request: TrialRequest) -> Trial:
    """Raises ``BackendError`` if the model does not load."""
    try:
        return _TrialRunner(request).run()
    finally:
        _release_memory()


def take_turn(config: RunnerConfig, sample: Sample) -> float:
    """One timing, in milliseconds. The model stays open for its next turn."""
    key = repr(config)
    with stage("run"):
        if key not in _benchmarked:
            _benchmarked[key] = partial(_open(config), npz.load(sample.inputs))
            timer.warm_up(_benchmarked[key])
        milliseconds = timer.turn(_benchmarked[key])
    timer.wait_until_idle()
    return milliseconds


def end_turns(config: RunnerConfig) -> None:
    _benchmarked.pop(repr(config), None)
    _release_memory()
