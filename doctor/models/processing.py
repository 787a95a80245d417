"""Which items a model reads, and whose preprocessing turns them into its inputs."""

import os
from typing import NamedTuple

from doctor.models.model import Model, reader
from doctor.models.plain_steps import plain_steps
from doctor.models.spec import place_of, resolve
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.models import HubModel, ModelFile, TensorSpec
from probes.api.tasks import PICTURE, RECORDING, TEXT, Processing
from probes.tasks import EMBEDDING, TASKS, processors, prompts

_INPUTS = {"pixel_values": PICTURE, "input_values": RECORDING, "input_features": RECORDING, "input_ids": TEXT}
_PROCESSOR_FILES = {
    TEXT: ("tokenizer_config.json", "tokenizer.json"),
    PICTURE: ("preprocessor_config.json",),
    RECORDING: ("preprocessor_config.json",),
}
_EMBEDDINGS = {"last_hidden_state", "token_embeddings", "sentence_embedding"}


class Reading(NamedTuple):
    """The kind of item that a model can be given, and the input that it becomes."""

    kind: str
    input: TensorSpec


def _is_picture(spec: TensorSpec) -> bool:
    dims = spec.dims or ()
    return len(dims) == 4 and any(dims[axis] in (1, 3) for axis in (1, 3))


def reading_of(model: Model) -> Reading | None:
    """By the usual names of inputs, or else by the shape of the only one."""
    needed = {spec.name: spec for spec in model.inputs if not spec.optional}
    if model.processing and model.processing.reads:
        return Reading(model.processing.reads, needed[model.processing.encoding["input"]])
    if name := next((name for name in _INPUTS if name in needed), None):
        return Reading(_INPUTS[name], needed[name])
    if len(needed) == 1:
        (only,) = needed.values()
        if _is_picture(only) and only.dtype.startswith(("float", "uint8")):
            return Reading(PICTURE, only)
        if len(only.dims or ()) == 2 and only.dtype.startswith("float"):
            return Reading(RECORDING, only)
    return None


def _own_files(model: Model, kind: str) -> HubModel | None:
    """For an exported file, the tokenizer or processor lies beside it or one folder up."""
    if isinstance(model.spec, HubModel):
        return model.spec
    if isinstance(model.spec, ModelFile):
        beside = os.path.dirname(os.path.abspath(place_of(model.spec)))
        for folder in (beside, os.path.dirname(beside)):
            if any(os.path.isfile(os.path.join(folder, name)) for name in _PROCESSOR_FILES.get(kind, ())):
                return HubModel(folder)
    return None


def processing_of(session: Session, model: Model, task: str, preprocess: str, has_items: bool) -> Processing:
    """``task`` and ``preprocess`` are what the user said. With no items to go by, no preprocessing is assumed."""
    if task and task not in TASKS:
        raise UsageError(f"unknown task '{task}'. Known: {', '.join(TASKS)}.")
    if model.processing and not (preprocess or task):
        return model.processing
    reading, is_stated = reading_of(model), "=" in preprocess
    own_files = _own_files(model, reading.kind if reading else "")
    if preprocess and not is_stated:
        if not isinstance(named := resolve(preprocess), HubModel):
            raise UsageError(f"--preprocess takes KEY=VALUE, or a Hugging Face id or folder, and got {preprocess}.")
        own_files = named
    gives_embeddings = _EMBEDDINGS & set(model.outputs) and "logits" not in model.outputs
    known = Processing(model.task or task or (EMBEDDING if gives_embeddings else ""), folder=session.workspace())
    if reading and own_files and not is_stated:
        known = known._replace(reads=reading.kind, encoding={"input": reading.input.name})
    elif reading and (has_items or is_stated):
        settings, note = plain_steps(model.name, *reading, preprocess)
        known = known._replace(reads=reading.kind, encoding={"input": reading.input.name, **settings}, notes=[note])
    if not own_files:
        return processors.describe(None, known, model.inputs)
    with reader(session, f"cannot preprocess for {model.name}") as executor:
        found = executor.run(processors.describe, own_files, known, model.inputs, bool(task))
        return executor.run(prompts.for_generation, own_files, found) if model.generation and found.reads else found
