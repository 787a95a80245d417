"""Run a folder that ``optimize`` wrote. Its own script is not used, since that could be any code."""

from __future__ import annotations

from collections.abc import Sequence

from probes.backends import BACKENDS
from probes.models import calls
from probes.models.folder import open_folder
from probes.stages import stage


def run(folder: str, runtime: str, inputs: Sequence[str], output: str) -> None:
    """Writes each call's outputs to ``<output>.<number>.npz``."""
    with stage("load"):
        model = open_folder(folder, BACKENDS[runtime].part("standalone").open_runner)
    for number, call in enumerate(inputs):
        feeds = calls.load(call)
        with stage("run"):
            results = model(**feeds)
        calls.save(f"{output}.{number}.npz", results)
