"""A pipeline's finished pictures, with optimized networks in it, against the original's from the same noise."""

import os
from collections.abc import Sequence
from importlib.resources import files as resources
from typing import Any

import numpy as np

from doctor import files
from doctor.evaluation.benchmark import BenchmarkError, Timing, benchmark
from doctor.evaluation.evaluation import size_of
from doctor.evaluation.load import LoadMeter
from doctor.evaluation.output import SCRIPT
from doctor.evaluation.trials import Trials, compare
from doctor.models.dataset import Dataset, Origin
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.models import HubModel, RunnerConfig, Target
from probes.api.trials import Fidelity, Sample, TrialRequest
from probes.backends.torch import BACKEND as TORCH

_ROUNDS = 3
_TARGET = Target(TORCH.name, "cpu", "float32")


class Pictures:
    """``folder`` has a result for each network. The methods raise ``BackendError`` if the pipeline fails."""

    def __init__(self, session: Session, pipeline: HubModel, prompts: Sequence[str], folder: str) -> None:
        self._session, self._pipeline, self._folder = session, pipeline, folder
        self._dataset = dataset = Dataset(session.workspace(), Origin.USER, "prompts")
        calls = ({"prompt": np.array(text), "seed": np.array(seed)} for seed, text in enumerate(prompts))
        self._originals, self._trials = list(map(dataset.new_sample, calls)), Trials(session, dataset, 0)
        self._from_folder: list[Sample] = []

    def _config(self, networks: Sequence[str] = (), script: str = "") -> RunnerConfig:
        results = {name: os.path.join(self._folder, name) for name in networks}
        return RunnerConfig(
            TORCH.name, self._pipeline, {"threads": self._trials.threads, "results": results}, (), script
        )

    def _draw(self, config: RunnerConfig, samples: Sequence[Sample]) -> None:
        isolation = Isolation.FRESH_WORKER if config.script else Isolation.SHARED_WORKER
        for sample in samples:  # each may take most of a job's time
            if error := self._trials.submit(TrialRequest(config, _TARGET, [sample], records=True), isolation).error:
                raise error
            isolation = Isolation.SHARED_WORKER

    def _fidelity(self, config: RunnerConfig, samples: Sequence[Sample]) -> Fidelity:
        if not os.path.exists(self._originals[-1].expected):
            self._draw(self._config(), self._originals)
        self._draw(config, samples)
        fidelity = compare(self._originals, samples, ())
        assert fidelity
        return fidelity

    def with_only(self, network: str) -> Fidelity:
        return self._fidelity(self._config([network]), self._dataset.redirected(self._originals))

    def write(self, networks: Sequence[str]) -> None:
        """All that the pipeline needs beside the networks' results and the manifest."""
        self._session.executor(TORCH.name, "Building").run(TORCH.save_pipeline, self._pipeline, networks, self._folder)
        source = resources("probes.runtime").joinpath("standalone_pipeline.py").read_text("utf-8")
        files.write_text(os.path.join(self._folder, SCRIPT), source)

    def from_folder(self) -> Fidelity:
        """The first picture is made in a fresh process."""
        self._from_folder = self._dataset.redirected(self._originals)
        return self._fidelity(self._config(script=os.path.join(self._folder, SCRIPT)), self._from_folder)

    def _timing(self) -> Timing | None:
        configs, meter = [self._config(), self._config(script=os.path.join(self._folder, SCRIPT))], LoadMeter()
        try:
            _, timing = benchmark(self._session, configs, self._originals[0], _ROUNDS)
        except BenchmarkError:
            return None
        return None if meter.is_machine_busy(self._trials.threads) else timing

    def figures(self, is_timed: bool) -> dict[str, Any]:
        """Of the folder as it was last run, for the JSON report. On a busy machine it has no speed."""
        timing = self._timing() if is_timed else None
        originals, results = (
            self._session.executor(TORCH.name).run(TORCH.thumbnails, [sample.expected for sample in samples])
            for samples in (self._originals, self._from_folder)
        )
        return {
            "speedup": timing and round(timing.speedup, 3),
            "milliseconds": timing and round(timing.milliseconds, 1),
            "size_bytes": size_of(self._folder),
            "pictures": [{"original": one, "result": other} for one, other in zip(originals, results, strict=True)],
        }
