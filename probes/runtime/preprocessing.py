"""Turn the user's texts, images or Python iterable into calls."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from probes.api.errors import BackendError, message_of, stage
from probes.api.models import HubModel
from probes.api.outcome import Status
from probes.calibration.reading import is_tensor, to_array
from probes.runtime import npz, user_code

_MOST_TOKENS = 512


def _write(items: Iterable[Mapping[str, Any]], folder: str) -> list[str]:
    paths = []
    with stage("build"):
        for number, item in enumerate(items):
            paths.append(os.path.join(folder, f"item {number}.npz"))
            npz.save(paths[-1], item)
    return paths


def _array(value: Any) -> np.ndarray:
    return np.asarray(to_array(value) if is_tensor(value) else value)


def _named(items: Iterable[Any], names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    for item in items:
        if not isinstance(item, Mapping):
            values = item if isinstance(item, (tuple, list)) else [item]
            item = dict(zip([*names, *(f"value {position}" for position in range(len(names), len(values)))], values))
        yield {name: _array(value) for name, value in item.items() if value is not None}


def from_items(items: Iterable[Any], names: Sequence[str], folder: str) -> list[str]:
    """An item is a mapping by input name, a tuple in the inputs' order, or one tensor."""
    return _write(_named(items, names), folder)


def from_function(place: str, function: str, names: Sequence[str], most: int, folder: str) -> list[str]:
    with stage("build"):
        return from_items(itertools.islice(user_code.call(place, function)[0], most), names, folder)


def _preprocessor(kind: str, model: HubModel, subfolder: str = "") -> Any:
    try:
        return getattr(import_module("transformers"), kind).from_pretrained(
            model.name, trust_remote_code=model.trust, subfolder=subfolder
        )
    except Exception as error:
        raise BackendError(
            Status.UNSUPPORTED, "build", f"the model's {kind[4:]} does not load: {message_of(error)}"
        ) from error


def _positions(model: HubModel) -> int:
    """Some tokenizers do not know their model's limit. RoBERTa keeps two positions for itself."""
    with suppress(BackendError, AttributeError, TypeError):
        return int(_preprocessor("AutoConfig", model).max_position_embeddings) - 2
    return _MOST_TOKENS


def from_texts(
    texts: Sequence[str], model: HubModel, names: Sequence[str], length: int | None, batch: int, folder: str
) -> list[str]:
    """``length`` is the number of tokens, if the model takes only one."""
    is_text_encoder = model.component.startswith("text_encoder")
    subfolder = model.component.replace("text_encoder", "tokenizer") if is_text_encoder else ""
    tokenizer = _preprocessor("AutoTokenizer", model, subfolder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limit = length or min(tokenizer.model_max_length, _MOST_TOKENS, _positions(model))

    def call(group: Sequence[str]) -> dict[str, np.ndarray]:
        padding = "max_length" if length else True
        encoded = tokenizer(list(group), padding=padding, truncation=True, max_length=limit, return_tensors="np")
        ids = encoded["input_ids"]
        others = {
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.indices(ids.shape)[1],
            "attention_mask": np.ones_like(ids),
        }
        # A decoder is fed the same text, one step behind.
        others["decoder_input_ids"] = np.concatenate(
            [np.full_like(ids[:, :1], tokenizer.pad_token_id), ids[:, :-1]], axis=1
        )
        return {name: values for name, values in {**others, **dict(encoded)}.items() if name in names}

    return _write((call(texts[start : start + batch]) for start in range(0, len(texts), batch)), folder)


def _pictures(paths: Sequence[str]) -> Iterator[Any]:
    """Files that are no images are passed over."""
    image, operations = import_module("PIL.Image"), import_module("PIL.ImageOps")
    for path in paths:
        try:
            with image.open(path) as picture:
                yield operations.exif_transpose(picture).convert("RGB")
        except image.UnidentifiedImageError:
            continue
        except OSError as error:
            raise BackendError(Status.UNSUPPORTED, "build", f"{os.path.basename(path)} is damaged: {error}") from error


def from_images(paths: Sequence[str], model: HubModel, names: Sequence[str], most: int, folder: str) -> list[str]:
    processor = _preprocessor("AutoImageProcessor", model)
    step = max(len(paths) // most, 1)  # from all over the folder, which may be sorted by class
    pictures = _pictures([path for start in range(step) for path in paths[start::step]])
    encoded = (processor(images=picture, return_tensors="np") for picture in itertools.islice(pictures, most))
    return _write(
        ({name: _array(values) for name, values in item.items() if name in names} for item in encoded), folder
    )
