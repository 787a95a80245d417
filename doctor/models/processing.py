"""Which items a model reads, and whose preprocessing turns them into its inputs."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from doctor.models.model import Model, reader
from doctor.models.spec import place_of, resolve
from doctor.wording import listed
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.models import HubModel, ModelFile, TensorSpec
from probes.api.tasks import PICTURE, RECORDING, TEXT, Processing
from probes.tasks import EMBEDDING, TASKS, processors

_INPUTS = {"pixel_values": PICTURE, "input_values": RECORDING, "input_features": RECORDING, "input_ids": TEXT}
_PROCESSOR_FILES = {
    TEXT: ("tokenizer_config.json", "tokenizer.json"),
    PICTURE: ("preprocessor_config.json",),
    RECORDING: ("preprocessor_config.json",),
}
_EMBEDDINGS = {"last_hidden_state", "token_embeddings", "sentence_embedding"}
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_USUAL_SIDE, _CROPPED_SHARE, _BILINEAR, _USUAL_RATE = 224, 0.875, 2, 16_000
_KEYS = {PICTURE: ("size", "resize", "scale", "mean", "std", "channels"), RECORDING: ("rate",)}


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


def _stated(text: str, kind: str) -> dict[str, str]:
    """``--preprocess "size=224 mean=0.5,0.5,0.5"``."""
    stated = dict(part.partition("=")[::2] for part in text.replace(";", " ").split())
    if unknown := [key for key in stated if key not in _KEYS.get(kind, ())]:
        takes = listed(_KEYS[kind]) if kind in _KEYS else "only the id or folder of a model with its tokenizer"
        raise UsageError(f"--preprocess has '{unknown[0]}'. For a {kind} it takes {takes}.")
    return stated


def _numbers(stated: Mapping[str, str], key: str, usual: list[float], lengths: tuple[int, ...] = (1,)) -> list[float]:
    try:
        parts = (
            [part.partition("/") for part in stated[key].lower().replace("x", ",").split(",")] if key in stated else []
        )
        numbers = [float(top) / float(bottom or 1) for top, _, bottom in parts] or usual
        if len(numbers) in lengths and all(abs(number) < 1e6 and (number > 0 or key == "mean") for number in numbers):
            return numbers
    except (ValueError, ZeroDivisionError):
        pass
    raise UsageError(
        f"--preprocess: {key} takes {listed(map(str, lengths), 'or')} numbers above 0, not '{stated[key]}'."
    )


def _one_of(stated: Mapping[str, str], key: str, *choices: str) -> str:
    if (value := stated.get(key, choices[0]).lower()) not in choices:
        raise UsageError(f"--preprocess: {key} is {listed(choices, 'or')}, not '{value}'.")
    return value


def _plain_picture(spec: TensorSpec, stated: Mapping[str, str]) -> tuple[dict[str, Any], str]:
    """ImageNet's steps, but for what the input's shape and the user say. With them in words."""
    dims = spec.dims or ("", 3, "", "")
    channels_last = dims[1] not in (1, 3) and dims[3] in (1, 3)
    depth, sides = (dims[3], dims[1:3]) if channels_last else (dims[1], dims[2:])
    usual_size: list[float] = [side if isinstance(side, int) else _USUAL_SIDE for side in sides]
    size = [int(side) for side in (_numbers(stated, "size", usual_size, (1, 2)) * 2)[:2]]
    is_raw, is_grey = spec.dtype == "uint8", depth == 1
    # Whoever states a scale or a mean does not want the rest of ImageNet's normalization beside it.
    is_plain = is_raw or is_grey or bool({"scale", "mean", "std"} & set(stated))
    usual = {"mean": [0.0], "std": [1.0]} if is_plain else _IMAGENET
    mean, std = (_numbers(stated, key, usual[key], (1,) if is_grey else (1, 3)) for key in ("mean", "std"))
    (scale,) = _numbers(stated, "scale", [1.0 if is_raw else 1 / 255])
    ways = ("crop", "stretch") if size[0] == size[1] and not is_grey else ("stretch", "crop")
    crops, shortest = _one_of(stated, "resize", *ways) == "crop", int(max(size) / _CROPPED_SHARE)
    channels = "grey" if is_grey else _one_of(stated, "channels", "rgb", "bgr")
    resize = {"shortest": shortest, "crop": size, "rounds_crop": True} if crops else {"size": size}
    steps = {**resize, "resample": _BILINEAR, "scale": scale, "mean": mean, "std": std, "channels": channels}
    words = {
        "size": "x".join(map(str, size)),
        "resize": "crop" if crops else "stretch",
        "scale": "1/255" if scale == 1 / 255 else f"{scale:g}",
        **{key: ",".join(f"{number:g}" for number in numbers) for key, numbers in (("mean", mean), ("std", std))},
        **({} if is_grey else {"channels": channels}),
    }
    return {**steps, "channels_last": channels_last}, " ".join(f"{key}={value}" for key, value in words.items())


def _plain(model: Model, reading: Reading, preprocess: str) -> tuple[dict[str, Any], str]:
    """For a model with no processor of its own: the settings, and a note that states them."""
    stated = _stated(preprocess, reading.kind)
    if reading.kind == TEXT:
        raise UsageError(
            f"texts need the model's own tokenizer, and {model.name} has no tokenizer_config.json or tokenizer.json "
            "beside it. Name its folder or hub id with --preprocess, or give the inputs as .npz files."
        )
    if reading.kind == PICTURE:
        settings, words = _plain_picture(reading.input, stated)
    else:
        rate = int(_numbers(stated, "rate", [_USUAL_RATE])[0])
        settings, words = {"rate": rate, "standardize": False}, f"rate={rate}"
    why = "Preprocessed with" if stated else f"It has no processor, so its {reading.kind}s were preprocessed with"
    return settings, f'{why} --preprocess "{words}".'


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
        settings, note = _plain(model, reading, preprocess)
        known = known._replace(reads=reading.kind, encoding={"input": reading.input.name, **settings}, notes=[note])
    if not own_files:
        return processors.describe(None, known, model.inputs)
    with reader(session, f"cannot preprocess for {model.name}") as executor:
        return executor.run(processors.describe, own_files, known, model.inputs)
