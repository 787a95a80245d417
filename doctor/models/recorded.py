"""The calls of a pipeline's networks, recorded while it runs on the user's prompts."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from doctor.models import given, inputs
from doctor.models.inputs import Calls
from doctor.models.opened import Opened, ask, open_model, workspace
from doctor.models.source import Source
from matrix.lab import Lab

_MOST_PROMPTS = 32
_STAND_IN = "a photograph of a red house beside a lake"


def record(
    lab: Lab, name: str, source: Source, parts: Sequence[str], prompts: str | None, say: Callable[[str], None]
) -> dict[str, tuple[Opened, Calls]]:
    """By part, of those that the pipeline used. The calls of one prompt stay together."""
    texts = given.spread(given.lines_of(os.path.expanduser(prompts)), _MOST_PROMPTS) if prompts else [_STAND_IN]
    runs = []
    for seed, text in enumerate(texts):
        say(f"running the pipeline on prompt {seed + 1} of {len(texts)}")
        arguments = {"source": source, "parts": parts, "prompt": text, "seed": seed, "folder": workspace(lab)}
        runs.append(ask(lab, "torch", "probes.backends.torch.pipelines:record", arguments, f"cannot run {name}"))
    ask(lab, "torch", "probes.backends.torch.pipelines:forget", {}, f"cannot run {name}")
    found = {}
    for part in (part for part in parts if part in runs[0]):
        own = {**source, "kind": "recorded", "component": part, "recorded": runs[0][part]["arguments"]}
        model = open_model(lab, name, {**own, "every_axis": True})
        groups = [run[part]["calls"] for run in runs if part in run]
        odd = inputs.gather(lab, model, None).paths[1:]
        paths = [*(path for group in groups for path in group), *odd]
        found[part] = (
            model,
            Calls(paths, not prompts, len(odd), "", "a run of the pipeline on a made-up prompt", groups),
        )
    return found
