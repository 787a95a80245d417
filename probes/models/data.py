"""Turn the user's texts, images or Python iterable into calls."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from probes.models import calls, user_code
from probes.outcome import UNSUPPORTED
from probes.stages import Stopped, message_of, stage

_MOST_TOKENS = 512


def _write(items: Iterable[Mapping[str, Any]], folder: str) -> list[str]:
    paths = []
    with stage("build"):
        for number, item in enumerate(items):
            paths.append(os.path.join(folder, f"item {number}.npz"))
            calls.save(paths[-1], item)
    return paths


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    return np.asarray(value)


def _named(items: Iterable[Any], names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    for item in items:
        if not isinstance(item, Mapping):
            values = item if isinstance(item, (tuple, list)) else [item]
            item = dict(zip([*names, *(f"value {position}" for position in range(len(names), len(values)))], values))
        yield {name: _array(value) for name, value in item.items() if value is not None}


def from_function(target: str, names: Sequence[str], folder: str, most: int) -> list[str]:
    """An item is a mapping by input name, a tuple in the inputs' order, or one tensor."""
    with stage("build"):
        items = itertools.islice(user_code.call(target), most)
    return _write(_named(items, names), folder)


def _preprocessor(kind: str, place: str, trust: bool, subfolder: str = "") -> Any:
    try:
        return getattr(import_module("transformers"), kind).from_pretrained(
            place, trust_remote_code=trust, subfolder=subfolder
        )
    except Exception as error:
        raise Stopped(UNSUPPORTED, "build", f"the model's {kind[4:]} does not load: {message_of(error)}") from error


def _positions(place: str, trust: bool) -> int:
    """Some tokenizers do not know their model's limit. RoBERTa keeps two positions for itself."""
    with suppress(Stopped, AttributeError, TypeError):
        return int(_preprocessor("AutoConfig", place, trust).max_position_embeddings) - 2
    return _MOST_TOKENS


def from_texts(
    texts: Sequence[str],
    place: str,
    subfolder: str,
    trust: bool,
    names: Sequence[str],
    length: int | None,
    batch: int,
    folder: str,
) -> list[str]:
    """``length`` is the number of tokens, if the model takes only one."""
    tokenizer = _preprocessor("AutoTokenizer", place, trust, subfolder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limit = length or min(tokenizer.model_max_length, _MOST_TOKENS, _positions(place, trust))

    def call(group: Sequence[str]) -> dict[str, np.ndarray]:
        encoded = dict(
            tokenizer(
                list(group),
                padding="max_length" if length else True,
                truncation=True,
                max_length=limit,
                return_tensors="np",
            )
        )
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
        return {name: values for name, values in {**others, **encoded}.items() if name in names}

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
            raise Stopped(UNSUPPORTED, "build", f"{os.path.basename(path)} is damaged: {error}") from error


def from_images(
    paths: Sequence[str], place: str, trust: bool, names: Sequence[str], most: int, folder: str
) -> list[str]:
    processor = _preprocessor("AutoImageProcessor", place, trust)
    step = max(len(paths) // most, 1)  # from all over the folder, which may be sorted by class
    pictures = _pictures([path for start in range(step) for path in paths[start::step]])
    encoded = (processor(images=picture, return_tensors="np") for picture in itertools.islice(pictures, most))
    return _write(
        ({name: _array(values) for name, values in item.items() if name in names} for item in encoded), folder
    )
