"""The calls of a pipeline's networks, recorded while it runs on the user's prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from doctor.models.dataset import Dataset, Origin
from doctor.models.inputs import Inputs
from doctor.models.model import Model, open_model, reader
from matrix.session import Session
from probes.api.models import HubModel
from probes.backends.torch import BACKEND as TORCH
from probes.runtime import npz

_MOST_PROMPTS = 32
_STAND_IN = "a photograph of a red house beside a lake"


def record(
    session: Session, name: str, pipeline: HubModel, parts: Sequence[str], prompts: Inputs, say: Callable[[str], None]
) -> dict[str, tuple[Model, Dataset]]:
    """By part, of those that the pipeline used. The calls of one prompt form a group."""
    texts, runs = prompts.prompts(prompts.most or _MOST_PROMPTS) if prompts.name else [_STAND_IN], []
    with reader(session, f"cannot run {name}", pipeline) as executor:
        for seed, text in enumerate(texts):
            say(f"running the pipeline on prompt {seed + 1} of {len(texts)}")
            runs.append(executor.run(TORCH.record, pipeline, parts, text, seed, session.workspace()))
        executor.run(TORCH.end_recording)
    origin = Origin.USER if prompts.name else Origin.SYNTHETIC
    found = {}
    for part in (part for part in parts if part in runs[0]):
        spec = replace(pipeline, component=part, recorded_arguments=runs[0][part].arguments)
        model = open_model(session, name, spec, every_axis=True)
        source = prompts.name or "a run of the pipeline on a made-up prompt"
        dataset = Dataset(session.workspace(), origin, source, "prompt")
        calls = [(text, call) for text, run in zip(texts, runs, strict=True) if part in run for call in run[part].calls]
        samples = [dataset.new_sample(npz.load(call))._replace(group=text) for text, call in calls]
        found[part] = model, replace(dataset, samples=samples).with_edge_cases(model)
    return found
