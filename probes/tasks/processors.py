"""Ask a model's own tokenizer or processor what it does, so that a result can do the same without torch."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from probes.api.errors import BackendError, refusal, stage
from probes.api.models import HubModel, TensorSpec
from probes.api.tasks import PICTURE, RECORDING, TEXT, Processing
from probes.prediction import pictures, sound
from probes.prediction.texts import TextEncoder
from probes.runtime import hub_files
from probes.tasks import EMBEDDING, heads, narrowed, task_named, task_of_files
from probes.tasks.heads import Source

#: For a model that states no limit, or whose outputs are too large to keep for longer texts.
_USUAL_TOKENS = 512
_NO_LIMIT = 1_000_000
_PROBE_TEXTS = ("A Café's  menu, on 2 lines:\nnaïve 東京!", ("Is it short?", "It is not. " * 400))
_PROBE_SIZES = ((331, 250), (97, 403), (640, 203))
#: Pillow and torchvision round differently as they resize, by up to a level or two of the 255.
_LEVELS_APART = 0.5


def _save(processor: Any, source: Source) -> None:
    processor.save_pretrained(source.folder)
    hub_files.forget_places(os.path.join(source.folder, "tokenizer_config.json"))


def fall_back_on(kind: str, source: Source) -> dict[str, Any]:
    """The settings with which an encoder calls the saved processor itself. The report is to say so."""
    source.notes.append("Its processor has steps of its own, so `predict` needs transformers.")
    return {"processor": kind, **({"trust": True} if source.model and source.model.trust else {})}


def _reserved_positions(config: Any) -> int:
    """Some models count positions from their padding token's id. Without torch, that is taken to be so."""
    try:
        with import_module("torch").device("meta"):
            model = import_module("transformers").AutoModel.from_config(config)
    except Exception:  # each model class has kinds of its own
        return 2
    tables = [part for name, part in model.named_modules() if name.endswith("position_embeddings")]
    return max((part.padding_idx + 1 for part in tables if getattr(part, "padding_idx", None) is not None), default=0)


def _most_tokens(source: Source, stated: int) -> int:
    config = source.full_config
    positions = getattr(getattr(config, "text_config", None) or config, "max_position_embeddings", None) or 0
    if stated <= positions or positions <= 0:
        return stated if stated < _NO_LIMIT else _USUAL_TOKENS
    return positions - _reserved_positions(config)


def _bare_tokenizer(source: Source, file: str) -> dict[str, Any]:
    """A tokenizer.json alone."""
    shutil.copyfile(file, os.path.join(source.folder, "tokenizer.json"))
    tokenizer = import_module("tokenizers").Tokenizer.from_file(file)
    padding, stated = tokenizer.padding or {}, (tokenizer.truncation or {}).get("max_length", _NO_LIMIT)
    return {
        "most_tokens": _most_tokens(source, stated),
        "truncation_side": "right",
        "padding_side": padding.get("direction", "right"),
        "pad_id": padding.get("pad_id", source.config.get("pad_token_id") or 0),
        "has_segments": True,
    }


def _tokenizes_alike(tokenizer: Any, settings: Mapping[str, Any], folder: str) -> bool:
    encoder = TextEncoder(folder, settings, ())
    for item in (*_PROBE_TEXTS, " a ".join(tokenizer.all_special_tokens[:8]) + " b"):
        own = tokenizer(
            *([item] if isinstance(item, str) else item), truncation=True, max_length=settings["most_tokens"]
        )
        ids, segments, _ = encoder.tokens(item)
        if (ids, segments) != (own["input_ids"], own.get("token_type_ids", segments)):
            return False
    return True


def text_settings(source: Source, spec: TensorSpec, task: str) -> dict[str, Any]:
    assert source.model
    component = source.model.component
    subfolder = component.replace("text_encoder", "tokenizer") if component.startswith("text_encoder") else ""
    is_bare = os.path.isdir(source.model.name) and not (subfolder or source.file("tokenizer_config.json"))
    if is_bare and (file := hub_files.fetch(source.model, "tokenizer.json")):
        settings = _bare_tokenizer(source, file)
    else:
        tokenizer = source.load("AutoTokenizer", subfolder=subfolder)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes one up where the files are missing
            raise refusal("it has no tokenizer")
        _save(tokenizer, source)
        settings = {
            "most_tokens": _most_tokens(source, int(min(tokenizer.model_max_length, _NO_LIMIT))),
            "truncation_side": tokenizer.truncation_side,
            "padding_side": tokenizer.padding_side,
            "pad_id": next(one for one in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if one is not None),
            "has_segments": "token_type_ids" in tokenizer("a", "b"),
        }
        is_saved = os.path.isfile(os.path.join(source.folder, "tokenizer.json"))
        if not (is_saved and _tokenizes_alike(tokenizer, settings, source.folder)):
            settings.update(fall_back_on("AutoTokenizer", source))
    if task == EMBEDDING and source.file("modules.json"):
        own = source.file("sentence_bert_config.json") or {}
        settings["most_tokens"] = _most_tokens(source, own.get("max_seq_length") or settings["most_tokens"])
        settings.update(lower_case=bool(own.get("do_lower_case")), prefix=heads.default_prompt(source))
    fixed = [dim for dim in (spec.dims or ())[1:2] if isinstance(dim, int)]
    return {
        **settings,
        "most_tokens": min([settings["most_tokens"], *fixed, _NO_LIMIT if task_named(task).decoder else _USUAL_TOKENS]),
    }


def _timm_steps(config: Mapping[str, Any]) -> dict[str, Any]:
    crop, share = list(config["input_size"][1:]), config["crop_pct"]
    larger = [int(side / share) for side in crop]
    resize = {"size": larger} if config.get("crop_mode") == "squash" else {"shortest": min(larger)}
    resample = getattr(import_module("PIL.Image"), config["interpolation"].upper())
    normalization = {"scale": 1 / 255, "mean": list(config["mean"]), "std": list(config["std"])}
    return {**resize, "crop": crop, "rounds_crop": True, "resample": int(resample), **normalization}


def _transformers_steps(config: Mapping[str, Any]) -> dict[str, Any]:
    size = (
        {name: side for name, side in dict(config.get("size") or {}).items() if side} if config.get("do_resize") else {}
    )
    steps: dict[str, Any] = {name[: -len("_edge")]: side for name, side in size.items() if name.endswith("_edge")}
    if "height" in size:
        steps["size"] = [size["height"], size["width"]]
    if config.get("crop_pct") and (side := steps.get("shortest")):  # from this size up it is squashed, not cropped
        steps = (
            {"shortest": int(side / config["crop_pct"]), "crop": [side, side]} if side < 384 else {"size": [side, side]}
        )
    if config.get("do_center_crop"):
        steps["crop"] = [config["crop_size"]["height"], config["crop_size"]["width"]]
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    scale = config["rescale_factor"] if config.get("do_rescale") else 1
    normalization = {"scale": scale, "mean": np.ravel(mean).tolist(), "std": np.ravel(std).tolist()}
    return {**steps, "resample": int(config.get("resample", 2)), **normalization}


def _probe_pictures() -> list[Any]:
    """Rough enough that another filter, or a crop that is one pixel off, shows."""
    generator, pillow = np.random.default_rng(0), import_module("PIL.Image")
    coarse = (generator.integers(0, 256, (height // 3, width // 3, 3), np.uint8) for width, height in _PROBE_SIZES)
    return [pillow.fromarray(values).resize(size, pillow.NEAREST) for values, size in zip(coarse, _PROBE_SIZES)]


def _processes_alike(processor: Any, steps: Mapping[str, Any]) -> bool:
    level = steps["scale"] / min(steps["std"])
    for picture in _probe_pictures():
        own, found = np.asarray(processor(images=picture)["pixel_values"][0]), pictures.processed(picture, steps)[0]
        if own.shape != found.shape or np.abs(own - found).mean() > _LEVELS_APART * level:
            return False
    return True


def processed_size(model: HubModel) -> tuple[int, ...] | None:
    """The height and width that the model's processor gives every picture, if it has one that does."""
    with suppress(BackendError, ImportError):
        processor = Source(model, PICTURE, "").load("AutoImageProcessor")
        sizes = {np.shape(processor(images=picture)["pixel_values"][0])[-2:] for picture in _probe_pictures()}
        return tuple(sizes.pop()) if len(sizes) == 1 else None
    return None


def _picture_settings(source: Source, spec: TensorSpec, task: str) -> dict[str, Any]:
    processor = source.load("AutoImageProcessor")
    is_timm = hasattr(processor, "data_config")
    if not is_timm:  # its settings are in the model's config
        _save(processor, source)
    with suppress(KeyError, TypeError, AttributeError, ValueError):
        own = _timm_steps(processor.data_config) if is_timm else _transformers_steps(processor.to_dict())
        for channels in ("rgb", "bgr"):
            if _processes_alike(processor, steps := {**own, "channels": channels}):
                return steps
    if is_timm and source.model:
        shutil.copyfile(str(hub_files.fetch(source.model, "config.json")), os.path.join(source.folder, "config.json"))
    return fall_back_on("AutoImageProcessor", source)


def _sound_settings(source: Source, spec: TensorSpec, task: str) -> dict[str, Any]:
    extractor = source.load("AutoFeatureExtractor")
    _save(extractor, source)
    settings = {"rate": extractor.sampling_rate, "standardize": bool(getattr(extractor, "do_normalize", False))}
    probe = np.random.default_rng(0).normal(0.1, 0.2, settings["rate"]).astype(np.float32)
    own = np.asarray(extractor(probe, sampling_rate=settings["rate"])[spec.name][0])
    found = sound.standardized(probe) if settings["standardize"] else probe
    is_alike = own.shape == found.shape and np.allclose(own, found, atol=1e-4)
    return settings if is_alike else {**settings, **fall_back_on("AutoFeatureExtractor", source)}


_SETTINGS = {TEXT: text_settings, PICTURE: _picture_settings, RECORDING: _sound_settings}


def _decoder_start(source: Source) -> int:
    configs = [source.full_config, getattr(source.full_config, "decoder", None)]
    names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    found = (getattr(config, name, None) for name in names for config in configs)
    return next((token for token in found if isinstance(token, int)), 0)


def describe(
    model: HubModel | None, known: Processing, inputs: Sequence[TensorSpec], is_task_named: bool = False
) -> Processing:
    """Fill in what the model's files say. ``known.encoding`` names the input that items become, or is whole already."""
    source, encoding = Source(model, known.reads, known.folder), dict(known.encoding)
    with stage("build"):
        task = known.task or (task_of_files(source) if model and not model.component else "")
        task = task if is_task_named else narrowed(task, source)
        if list(encoding) == ["input"]:
            spec = next(spec for spec in inputs if spec.name == encoding["input"])
            encoding.update(_SETTINGS[known.reads](source, spec, task))
        if known.reads and any(spec.name == "decoder_input_ids" for spec in inputs):
            encoding["decoder_start"] = _decoder_start(source)
        try:
            decoding = task_named(task).head(source)
            problem = "" if task_named(task).decoder else f"its task is {task}"
        except heads.NoAnswers as error:
            decoding, problem = {}, str(error)
    return Processing(task, known.reads, encoding, decoding, known.folder, [*known.notes, *source.notes], problem)
