"""The jobs that try one model on its calls. Each runs once, however often it is asked for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from doctor.models.inputs import Calls
from doctor.models.opened import Opened, workspace
from doctor.wording import place
from matrix.jobs import Reply, Request
from matrix.lab import Lab
from probes.backends import BACKENDS
from probes.models import calls, fidelity
from probes.outcome import ERROR, UNSUPPORTED

#: Above this many bytes a model gets a process of its own, which gives all its memory back.
_LARGE = 256 << 20


class Target(NamedTuple):
    backend: str
    device: str
    dtype: str

    @property
    def title(self) -> str:
        return BACKENDS[self.backend].title + (
            "" if len(BACKENDS[self.backend].devices) == 1 else f" on {place(self.device)}"
        )


class Trial(NamedTuple):
    """``status`` is None if the model loaded and ran on every call."""

    status: str | None
    message: str
    loaded: bool
    #: The numbers of the calls that failed.
    failed: Sequence[int]
    #: Each call's outputs are in ``<outputs>.<number>.npz``.
    outputs: str
    runs_as: str | None = None
    on_cpu: Sequence[str] = ()
    milliseconds: float | None = None


class Bench:
    def __init__(self, lab: Lab, given: Calls, logits: Sequence[str] = (), timed: bool = False) -> None:
        self.lab = lab
        self.calls = given
        self._logits = logits
        self._timed = timed
        self._trials: dict[tuple[str, Target], Trial] = {}

    def new_prefix(self) -> str:
        return os.path.join(workspace(self.lab), "out")

    def job(self, backend: str, name: str, model: Opened, /, **arguments: Any) -> Reply:
        large = model.graph is not None and model.graph.size > _LARGE
        (reply,) = self.lab.submit([Request(backend, name, arguments, fresh=large)])
        if reply.status == ERROR:
            raise RuntimeError(reply.message)
        return reply

    def trial(self, model: Opened, target: Target) -> Trial:
        key = str(model.source), target
        if key not in self._trials:
            self._trials[key] = self._run(model, target)
        return self._trials[key]

    def _run(self, model: Opened, target: Target) -> Trial:
        inputs = self.calls.paths[:1] if model.source.get("static") else self.calls.paths
        if self.calls.resized and model.source["format"] == "torch" and target.dtype != "float32":
            inputs = inputs[: -self.calls.resized]  # eager torch takes the same sizes in every dtype
        outputs = self.new_prefix()
        arguments = {
            **target._asdict(),
            "source": model.source,
            "inputs": inputs,
            "output": outputs,
            "timed": self._timed,
        }
        reply = self.job(target.backend, "probes.models.trial:run", model, **arguments)
        if reply.status:
            return Trial(reply.status, reply.message, False, range(len(inputs)), outputs)
        failed = reply.value.pop("failed")
        return Trial(
            UNSUPPORTED if failed else None,
            next(iter(failed.values()), ""),
            True,
            list(map(int, failed)),
            outputs,
            **reply.value,
        )

    def compare(self, true: str, other: str) -> fidelity.Fidelity:
        """Of the calls that both have outputs for."""
        files = [
            (path, f"{true}.{number}.npz", f"{other}.{number}.npz") for number, path in enumerate(self.calls.paths)
        ]
        runs = (
            (calls.load(one), calls.load(two), calls.load(three))
            for one, two, three in files
            if os.path.exists(two) and os.path.exists(three)
        )
        return fidelity.measure(runs, self._logits)
