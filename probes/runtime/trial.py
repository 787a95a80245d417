"""Load a whole model, run it on samples, compare it with the original and time it."""

from __future__ import annotations

import ctypes
import math
import os
import re
import runpy
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Callable

import numpy as np

from probes.api.backend import Runner
from probes.api.behaviour import TRACE_DB
from probes.api.errors import BackendError, stage, tolerating_refusal
from probes.api.models import RunnerConfig
from probes.api.trials import PERFECT, KernelTime, Placement, Sample, ServingStats, Trial, TrialRequest
from probes.backends import BACKENDS
from probes.prediction.loop import DECODER, Loop
from probes.runtime import noise_floor, npz, timer
from probes.runtime.cores import system_file
from probes.runtime.fidelity import Comparison, Meter, measure, snr
from probes.runtime.growth import Growth, size_of
from probes.tasks.scoring import Scorer
from probes.tasks.tokens import TokenScorer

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
    if hasattr(model, "pipeline"):
        from probes.runtime.standalone_pipeline import picture_as_array

        model.pipeline.safety_checker = None  # as in the original that it is held against
        return partial(picture_as_array, model.pipeline)
    return model.loop if config.generation else lambda inputs: model(**inputs)


def _of_decoder(config: RunnerConfig) -> RunnerConfig:
    assert config.generation
    ports = config.generation["networks"][DECODER]
    settings = {**config.settings, "inputs": ports["inputs"]}
    return config._replace(settings=settings, outputs=tuple(ports["outputs"]), generation=None)


def _release_memory() -> None:
    """glibc would keep what a model or a build has freed."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _peak_bytes() -> int | None:
    """Linux's ``ru_maxrss`` would hold that of the process that started this one."""
    found = re.search(r"VmHWM:\s*(\d+) kB", system_file("/proc/self/status"))
    return 1024 * int(found[1]) if found else None


def _loudest(calls: Sequence[str]) -> list[str]:
    """The first, and the few with the largest values, on which an overflow is the likeliest."""
    return [*calls[:1], *sorted(calls[1:], key=npz.largest_value, reverse=True)][:_PROFILED_CALLS]


def _is_usable(outputs: dict[str, np.ndarray], usual: dict[str, np.ndarray]) -> bool:
    """The original does not take a call on which it gives NaN, or infinity where it usually gives none."""
    floats = {name: values for name, values in outputs.items() if values.dtype.kind in "fc"}
    infinite = [name for name, values in floats.items() if np.isinf(values).any()]
    if any(np.isnan(values).any() for values in floats.values()):
        return False
    return all(name in usual and np.isinf(usual[name]).any() for name in infinite)


def _copied(outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A model may write its next outputs into the same memory."""
    return {name: values.copy() for name, values in outputs.items()}


def _is_same(true: np.ndarray, other: np.ndarray | None) -> bool:
    if other is None or other.shape != true.shape:
        return False
    return snr(true, other) >= TRACE_DB if true.dtype.kind == "f" else np.array_equal(true, other)


def _ignores_setting(sample: Sample, outputs: Mapping[str, np.ndarray]) -> bool:
    """They are the outputs of the typical call, though the original's have changed."""
    typical = npz.load(sample.expected_if_frozen)

    def are_typical(found: Mapping[str, np.ndarray]) -> bool:
        return all(_is_same(values, found.get(name)) for name, values in typical.items())

    return are_typical(outputs) and not are_typical(npz.load(sample.expected))


class _TrialRunner:
    """One runner's way through the samples. A sample that fails does not stop the others."""

    def __init__(self, request: TrialRequest) -> None:
        began = time.perf_counter()
        self._request, self._runner = request, _open(request.config)
        self._load_ms = 1000 * (time.perf_counter() - began)
        self._failures: list[tuple[Sample, str]] = []
        self._ran: list[Sample] = []
        #: Of the original, once it has run.
        self._growth: Growth | None = None
        self._nan_outputs: dict[str, None] = {}
        self._all_finite, self._noise_floor_db = True, PERFECT

    def _call(self, feeds: dict[str, Any]) -> dict[str, Any]:
        with stage("run"):
            return self._runner(feeds)

    def _outputs(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return npz.flat(self._call(dict(feeds)))

    def _copied_outputs(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return _copied(self._outputs(feeds))

    def _note_values(self, sample: Sample, outputs: dict[str, np.ndarray]) -> None:
        for name, values in outputs.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                self._all_finite = False
                if np.isnan(values).any() and not os.path.exists(sample.expected):
                    self._nan_outputs[name] = None

    def _record(self, sample: Sample, outputs: dict[str, np.ndarray]) -> None:
        """With its noise floor, where a made-up call may sit on a tie, or where an integer would show one."""
        typical, feeds = self._ran[0], npz.load(sample.inputs)
        if sample.stress and not (os.path.exists(typical.expected) and _is_usable(outputs, npz.load(typical.expected))):
            return
        if sample is typical:
            self._growth = Growth(self._outputs, feeds, size_of(outputs))
        elif sample.stress and not sample.resized and self._growth and self._growth.is_huge(size_of(outputs)):
            return
        may_show_a_tie = sample.stress or any(values.dtype.kind in "iub" for values in outputs.values())
        if may_show_a_tie or self._request.is_random:
            outputs = _copied(outputs)
        with tolerating_refusal():
            if self._request.is_random:
                draws = [self._copied_outputs(feeds) for _ in range(noise_floor.RUNS)]
                noise_floor.save(sample, outputs, draws)
                if sample is typical:
                    self._noise_floor_db = measure((feeds, outputs, draw) for draw in draws).snr_db
            elif may_show_a_tie:
                nudged = noise_floor.when_nudged(self._copied_outputs, feeds, npz.load(typical.inputs), outputs)
                if nudged is not None:
                    noise_floor.save(sample, outputs, [nudged])
        npz.save(sample.expected, outputs)  # last, so that no other path meets a call on which the original died

    def _comparisons(self, samples: Sequence[Sample], are_edge_cases: bool) -> Iterator[tuple[Sample, Comparison]]:
        for sample in samples:
            feeds = npz.load(sample.inputs)
            if sample.stress and self._growth and self._growth.rules_out(feeds):
                continue
            try:
                outputs = self._outputs(feeds)
            except BackendError as error:
                if error.spoils_process:
                    raise
                if not (sample.corner or sample.expected_if_frozen or (sample.optional and self._request.records)):
                    self._failures.append((sample, error.message))
                continue
            self._ran.append(sample)
            if not are_edge_cases:
                self._note_values(sample, outputs)
            if self._request.records:
                self._record(sample, outputs)
            elif sample.expected_if_frozen:
                if os.path.exists(sample.expected_if_frozen) and _ignores_setting(sample, outputs):
                    yield sample, Comparison(feeds, npz.load(sample.expected), outputs)
            elif os.path.exists(sample.expected):
                yield sample, noise_floor.against_original(sample, outputs)

    def _milliseconds(self, turns: int) -> float | None:
        if self._request.timed and not self._failures:
            run = partial(self._call, npz.load(self._request.timed.inputs))
            if not self._ran:
                timer.warm_up(run)
            return min(timer.turn(run) for _ in range(turns))
        return None

    def _serving(self) -> ServingStats | None:
        if self._request.served:
            with suppress(BackendError):  # the sample will fail again, and be named
                run = partial(self._call, npz.load(self._request.served.inputs))
                first_ms, times = 1000 * timer.seconds(run), timer.series(run)
                median, slow = np.percentile(times, (50, 95)).tolist()
                return ServingStats(self._load_ms + max(first_ms - median, 0), median, slow, _peak_bytes())
        return None

    def _placement(self) -> Placement | None:
        config, target, runner = self._request.config, self._request.target, self._runner
        calls: Sequence[str] = _loudest([sample.inputs for sample in self._ran if not sample.stress])
        if config.script:
            return None
        if isinstance(runner, Loop):
            runner, config, calls = runner.networks[DECODER], _of_decoder(config), self._request.decoder_calls
        return BACKENDS[config.runtime].library().placement(runner, config, target, calls)

    def run(self) -> Trial:
        serving = self._serving()
        request, samples, early = self._request, self._request.samples, None
        if math.isfinite(request.time_to_beat):
            with suppress(BackendError):  # the sample will fail again, and be named
                early = self._milliseconds(1)
        if early and early > request.time_to_beat:
            samples = samples[: max(int(_LOSERS_MILLISECONDS / early), 1)]
        meter, compared = Meter(request.logits, request.lengths_may_differ, request.has_softmax), []
        scorer = Scorer(request.scoring) if request.scoring else TokenScorer() if request.config.generation else None
        for sample, comparison in self._comparisons(samples, are_edge_cases=False):
            meter.add(comparison)
            compared.append(sample)
            if scorer:
                scorer.add(sample, comparison.true, comparison.other)
            if meter.is_hopeless(request.early_stop_db):
                break
        edge_cases = [(one, meter.apart(found)) for one, found in self._comparisons(request.edge_cases, True)]
        late = self._milliseconds(request.turns)
        with stage("run"):
            placement = self._placement()
        scores, why_unscored = scorer.result() if scorer else (None, "")
        return Trial(
            self._failures,
            meter.result() if compared else None,
            compared,
            edge_cases,
            list(self._nan_outputs),
            self._all_finite,
            placement or Placement(),
            min(filter(None, (early, late)), default=None),
            self._noise_floor_db,
            scores,
            why_unscored,
            serving,
        )


def run(request: TrialRequest) -> Trial:
    """Raises ``BackendError`` if the model does not load."""
    try:
        return _TrialRunner(request).run()
    finally:
        _release_memory()


def profile(config: RunnerConfig, sample: Sample) -> list[KernelTime]:
    with stage("run"):
        return BACKENDS[config.runtime].library().profile(config, sample.inputs)


def take_turn(config: RunnerConfig, sample: Sample, by_cpu_time: bool = False) -> float:
    """One timing, in milliseconds. The model stays open for its next turn."""
    key = repr(config)
    with stage("run"):
        if key not in _benchmarked:
            _benchmarked[key] = partial(_open(config), npz.load(sample.inputs))
            timer.warm_up(_benchmarked[key])
        milliseconds = (timer.turn_by_cpu_time if by_cpu_time else timer.turn)(_benchmarked[key])
    timer.wait_until_idle()
    return milliseconds


def end_turns(config: RunnerConfig) -> None:
    _benchmarked.pop(repr(config), None)
    _release_memory()
