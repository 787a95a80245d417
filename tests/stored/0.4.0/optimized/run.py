"""Runs the model in this folder, with the settings in manifest.json that it was measured with.

    python run.py INPUTS.npz [OUTPUTS.npz]
    python run.py --predict ITEM ...        texts (a tab parts a pair), or files of pictures or sound

In Python, ``load()`` gives a function from arrays by name to arrays by name, and ``load().predict(items)`` answers.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from typing import Any, Callable

import numpy as np



def _as_taken(inputs: dict[str, Any], specs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Each in the model's dtype. One value, such as a timestep, serves a whole batch."""
    names = [spec["name"] for spec in specs]
    if set(inputs) - set(names) or any(spec["name"] not in inputs and not spec["optional"] for spec in specs):
        raise TypeError(f"the model takes {', '.join(names)}, and got {', '.join(inputs) or 'nothing'}")
    given = {spec["name"]: spec for spec in specs if spec["name"] in inputs}
    arrays = {name: np.asarray(inputs[name], spec["dtype"]) for name, spec in given.items()}
    for name, spec in given.items():
        if arrays[name].dtype.kind in "iub" and not np.array_equal(arrays[name], inputs[name]):
            raise TypeError(f"the model takes {name} as {spec['dtype']}, which does not hold these values")
        if spec["dims"] == ["batch"] and arrays[name].size == 1:
            rows = [len(arrays[key]) for key in given if arrays[key].ndim > 1 and "batch" in (given[key]["dims"] or ())]
            arrays[name] = np.full(max(rows, default=1), arrays[name].item(), spec["dtype"])
    return arrays


def _within_sizes(arrays: dict[str, np.ndarray], manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    """At a size that it was not made for, a model may answer wrongly and raise nothing."""
    for spec in manifest["inputs"] if "limits" in manifest else ():
        if spec["name"] not in arrays or spec["dims"] is None:
            continue
        name, dims, shape = spec["name"], spec["dims"], arrays[spec["name"]].shape
        if len(shape) != len(dims) or any(isinstance(dim, int) and dim != size for dim, size in zip(dims, shape)):
            raise ValueError(f"the model takes {name} with the shape {dims}, and got {list(shape)}")
        for dim, size in zip(dims, shape):
            if size > manifest["limits"].get(dim, size):
                raise ValueError(
                    f"the model was verified up to {dim} = {manifest['limits'][dim]}, and {name} has {size}"
                )
    return arrays


CORNERS = {"empty": "no values", "negative": "a negative value", "all-padding": "a row that is all padding"}


def is_corner(values: np.ndarray, kind: str, real: float) -> bool:
    if kind == "all-padding":
        return not (values == real).any(-1).all()
    return bool((values < 0).any()) if kind == "negative" else not values.size


def _without_corners(arrays: dict[str, np.ndarray], manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    for corner in manifest.get("refuses", ()):
        if corner["input"] in arrays and is_corner(arrays[corner["input"]], corner["kind"], corner["real"]):
            raise ValueError(f"{corner['input']} has {CORNERS[corner['kind']]}, for which this result is wrong")
    return arrays


def settings_here(settings: dict[str, Any]) -> dict[str, Any]:
    """A result that names no number of threads takes the cores of the machine that loads it."""
    return {**settings, "threads": threads()} if settings.get("threads", 1) is None else settings


class LoadedModel:
    """A result folder, ready to run. ``labels`` names the columns of a classifier's scores."""

    def __init__(self, folder: str, runner_class: Callable[..., Any]) -> None:
        with open(os.path.join(folder, "manifest.json"), "rb") as file:
            self._manifest = manifest = json.load(file)
        self._folder = os.path.abspath(folder)
        self._runner = runner_class(
            os.path.join(folder, manifest["model"]), settings_here(manifest["settings"]), manifest["outputs"]
        )
        self._predictor: Predictor | None = None
        self.labels: list[str] = manifest.get("processing", {}).get("decoding", {}).get("labels", [])

    def __call__(self, /, **inputs: Any) -> dict[str, np.ndarray]:
        arrays = _within_sizes(_as_taken(inputs, self._manifest["inputs"]), self._manifest)
        return self._runner(_without_corners(arrays, self._manifest))

    def predict(self, items: Iterable[Any], batch_size: int | None = None, threshold: float | None = None) -> Any:
        """An answer for each text, pair, picture or recording. Embeddings and scores come as an array.

        ``batch_size`` is the number of texts in a call, and ``threshold`` the least score of a box.
        """
        if not self._manifest.get("processing", {}).get("decoder"):
            why = self._manifest.get("cannot_predict", "it was written without its preprocessing")
            raise ValueError(f"this result cannot predict: {why}. Call it with arrays by input name.")
        self._predictor = self._predictor or Predictor(self._folder, self._manifest, self)
        return self._predictor(items, batch_size, threshold)


def _print_answers(model: LoadedModel, words: list[str]) -> None:
    try:
        answers = model.predict([word.split("\t", 1) if "\t" in word else word for word in words])
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    for answer in answers:
        is_named = isinstance(answer, np.ndarray) and answer.shape == (len(model.labels),)
        best = {"label": model.labels[answer.argmax()], "score": answer.max()} if is_named else answer
        print(json.dumps(best, default=lambda values: values.tolist()))


def main(model: LoadedModel) -> None:
    if sys.argv[1:2] == ["--predict"] and sys.argv[2:]:
        _print_answers(model, sys.argv[2:])
        return
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        sys.exit(f"usage: python {sys.argv[0]} INPUTS.npz [OUTPUTS.npz], or --predict ITEM ...")
    with np.load(sys.argv[1]) as inputs:
        outputs: dict[str, Any] = model(**inputs)
    for name, values in outputs.items():
        print(name, np.asarray(values).dtype, np.shape(values))
    if sys.argv[2:]:
        np.savez(sys.argv[2], **outputs)


"""How many threads a model gets on this machine. It is copied into every ``run.py``."""


import os
import subprocess
import sys
from contextlib import suppress


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def system_file(path: str) -> str:
    """Empty where the system has none."""
    with suppress(OSError), open(path, encoding="ascii") as file:
        return file.read()
    return ""


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=15, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def threads() -> int:
    """For one model: OMP_NUM_THREADS, or else one for each physical core, within a container's share."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    if not hasattr(os, "sched_getaffinity"):
        known = output_of("sysctl", "-n", "hw.perflevel0.physicalcpu") if sys.platform == "darwin" else ""
        return int(known) if known.isdecimal() else max(cores() // 2, 1)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = len({system_file(topology.format(number)) or number for number in os.sched_getaffinity(0)})
    quota, _, period = system_file("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(physical, max(int(quota) // int(period), 1)) if quota.isdecimal() else physical


"""What the encoders of texts, pictures and sound have in common."""


from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Dict

import numpy as np

#: What a decoder must know of an item beside the model's outputs, such as a picture's size.
Context = Dict[str, Any]
_DECODER_STEPS = 4


class UnreadableItem(ValueError):
    """It is not of the kind that the model takes."""


def needed(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Add it with: pip install {package}", name=error.name) from None


class Encoder:
    """``folder`` has the processor's files. ``settings`` and ``inputs`` are as a manifest stores them."""

    def __init__(self, folder: str, settings: Mapping[str, Any], inputs: Sequence[Mapping[str, Any]]) -> None:
        self.folder, self.settings, self._inputs = folder, settings, {spec["name"]: spec for spec in inputs}
        self._processor: Any = None

    def fixed_size(self, axis: int) -> int | None:
        """Of an axis of the input that the items become."""
        dims = self._inputs[self.settings["input"]]["dims"] or ()
        return dims[axis] if axis < len(dims) and isinstance(dims[axis], int) else None

    def saved_processor(self) -> Any:
        """transformers' own, for the models whose processing has steps that the encoders here lack."""
        if self._processor is None:
            kind = getattr(needed("transformers", "transformers"), self.settings["processor"])
            self._processor = kind.from_pretrained(self.folder, trust_remote_code=self.settings.get("trust", False))
        return self._processor

    def encode(self, items: Sequence[Any]) -> tuple[dict[str, Any], list[Context]]:
        raise NotImplementedError

    def _decoder_inputs(self, arrays: Mapping[str, Any], rows: int) -> dict[str, np.ndarray]:
        """A decoder is fed the same text one step behind, or else only its start."""
        if "decoder_start" not in self.settings:
            return {}
        start = np.full((rows, 1), self.settings["decoder_start"])
        behind = arrays["input_ids"][:, :-1] if "input_ids" in arrays else start.repeat(_DECODER_STEPS - 1, axis=1)
        ids = np.concatenate([start, behind], axis=1)
        return {"decoder_input_ids": ids, "decoder_attention_mask": np.ones_like(ids)}

    def __call__(self, items: Sequence[Any]) -> tuple[dict[str, np.ndarray], list[Context]]:
        """One call of the model. If it takes a fixed number of rows, the last item fills them up."""
        filled = [*items, *[items[-1]] * ((self.fixed_size(0) or 0) - len(items))]
        arrays, contexts = self.encode(filled)
        arrays.update(self._decoder_inputs(arrays, len(filled)))
        taken = {name: np.asarray(arrays[name], spec["dtype"]) for name, spec in self._inputs.items() if name in arrays}
        return taken, contexts[: len(items)]


"""Texts and pairs of texts, through the model's own tokenizer."""


import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np



class TextEncoder(Encoder):
    def __init__(self, folder: str, settings: Mapping[str, Any], inputs: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(folder, settings, inputs)
        if "processor" not in settings:
            tokenizer = needed("tokenizers", "tokenizers").Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
            tokenizer.enable_truncation(settings["most_tokens"], direction=settings["truncation_side"])
            tokenizer.no_padding()
            self._tokenizer = tokenizer

    def _prepared(self, item: Any) -> tuple[str, ...]:
        parts = (item,) if isinstance(item, str) else tuple(item) if isinstance(item, (tuple, list, np.ndarray)) else ()
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise UnreadableItem(f"the model takes texts or pairs of texts, and got {item!r:.60}")
        parts = (self.settings.get("prefix", "") + parts[0], *parts[1:])
        return tuple(part.lower() if self.settings.get("lower_case") else str(part) for part in parts)

    def tokens(self, item: Any) -> tuple[list[int], list[int], list[tuple[int, int]]]:
        """The ids, their segments, and where each lies in the text. A special token has no length."""
        if "processor" not in self.settings:
            found = self._tokenizer.encode(*self._prepared(item))
            return found.ids, found.type_ids, found.offsets
        found = self.saved_processor()(*self._prepared(item), truncation=True, max_length=self.settings["most_tokens"])
        return found["input_ids"], found.get("token_type_ids", [0] * len(found["input_ids"])), []

    def encode(self, items: Sequence[Any]) -> tuple[dict[str, Any], list[Context]]:
        rows, contexts = [self.tokens(item) for item in items], []
        length = max(self.fixed_size(1) or 1, *(len(ids) for ids, _, _ in rows))
        input_ids = np.full((len(rows), length), self.settings["pad_id"])
        segments, mask = np.zeros_like(input_ids), np.zeros_like(input_ids)
        for row, (ids, type_ids, offsets) in enumerate(rows):
            first = length - len(ids) if self.settings["padding_side"] == "left" else 0
            real = slice(first, first + len(ids))
            input_ids[row, real], mask[row, real] = ids, 1
            segments[row, real] = type_ids if self.settings["has_segments"] else 0
            contexts.append({"text": items[row], "first": first, "length": len(ids), "offsets": offsets})
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        arrays = {"input_ids": input_ids, "attention_mask": mask, "token_type_ids": segments, "position_ids": positions}
        return arrays, contexts


"""Pictures, resized, cropped and normalized as the model's own processor does it."""


import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np



def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """Floats run from 0 to 1, or to 255 if they go higher. Pillow would cut 16-bit values off at 255."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "iu":
        top = 65535 if values.dtype.itemsize == 2 or values.max() > 255 else 255
    else:  # a filter may overshoot a little
        top = next((top for top in (1, 255) if values.max() <= 2 * top), 65535)
    return np.clip(np.rint(values * (255 / top)), 0, 255).astype(np.uint8)


def open_picture(item: Any) -> Any:
    """A file, its bytes, a Pillow image, or an array of height by width, with or without channels after them."""
    pillow = needed("PIL.Image", "pillow")
    if isinstance(item, (str, os.PathLike, bytes)):
        name = "the picture" if isinstance(item, bytes) else os.fspath(item)
        with io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb") as file:
            try:
                item = pillow.open(file)
                item.load()
            except pillow.UnidentifiedImageError:
                raise UnreadableItem(f"{name} is not a picture") from None
            except OSError as error:
                raise UnreadableItem(f"{name} is damaged: {error}") from None
    if isinstance(item, np.ndarray) and (item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (1, 3, 4))):
        return pillow.fromarray(_in_8_bits(item[..., 0] if item.shape[2:] == (1,) else item))
    if not isinstance(item, pillow.Image):
        got = f"an array of {list(item.shape)}" if isinstance(item, np.ndarray) else f"a {type(item).__name__}"
        raise UnreadableItem(f"the model takes pictures (files, Pillow images or height x width x 3), and got {got}")
    upright = needed("PIL.ImageOps", "pillow").exif_transpose(item)
    return pillow.fromarray(_in_8_bits(np.asarray(upright))) if upright.mode[0] in "IF" else upright


def _resized_to(width: int, height: int, steps: Mapping[str, Any]) -> tuple[int, int]:
    if "size" in steps:
        return steps["size"][1], steps["size"][0]
    short, long = sorted((width, height))
    wanted = min(steps.get("shortest", short), steps.get("longest", np.inf) * short / long)
    if round(wanted) == short:
        return width, height
    sides = max(round(wanted), 1), int(wanted * long / short)
    return sides if width < height else sides[::-1]


def processed(picture: Any, steps: Mapping[str, Any]) -> tuple[np.ndarray, Context]:
    """Its values, channels first, and the part of the picture that they show: left, top, width and height."""
    width, height = _resized_to(picture.width, picture.height, steps)
    crop_height, crop_width = steps.get("crop", (height, width))
    halve = round if steps.get("rounds_crop") else np.floor
    left, top = int(halve((width - crop_width) / 2)), int(halve((height - crop_height) / 2))
    resized = picture.convert("L" if steps["channels"] == "grey" else "RGB").resize((width, height), steps["resample"])
    values: np.ndarray = np.atleast_3d(
        np.asarray(resized.crop((left, top, left + crop_width, top + crop_height)), np.float32)
    )
    values = values[..., ::-1] if steps["channels"] == "bgr" else values
    values = (values * np.float32(steps["scale"]) - np.float32(steps["mean"])) / np.float32(steps["std"])
    across, down = picture.width / width, picture.height / height
    shown = [left * across, top * down, crop_width * across, crop_height * down]
    return values.transpose(2, 0, 1), {"shown": shown, "input_size": [crop_width, crop_height]}


class PictureEncoder(Encoder):
    def _one(self, picture: Any) -> tuple[np.ndarray, Context]:
        if "processor" not in self.settings:
            return processed(picture, self.settings)
        values = np.asarray(self.saved_processor()(images=picture.convert("RGB"))["pixel_values"][0])
        return values, {"shown": [0, 0, *picture.size], "input_size": list(values.shape[:-3:-1])}

    def encode(self, items: Sequence[Any]) -> tuple[dict[str, Any], list[Context]]:
        pictures, contexts = zip(*(self._one(open_picture(item)) for item in items))
        values = np.stack(pictures)
        mask = np.ones((len(values), *values.shape[-2:]), np.int64)
        values = np.moveaxis(values, 1, -1) if self.settings.get("channels_last") else values
        return {"pixel_mask": mask, self.settings["input"]: values}, list(contexts)


"""Recordings, in one channel and at the model's own rate."""


import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


_MOST_CHANNELS = 8


def _samples_and_rate(item: Any, rate: int) -> tuple[Any, int]:
    if isinstance(item, Mapping) and "sampling_rate" in item:
        return item.get("array", item.get("raw")), item["sampling_rate"]
    if isinstance(item, tuple) and len(item) == 2 and np.ndim(item[1]) == 0:
        return item[0], item[1]
    if not isinstance(item, (str, os.PathLike, bytes)):
        return item, rate
    soundfile = needed("soundfile", "soundfile")
    with io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb") as file:
        try:
            return soundfile.read(file, dtype="float32")
        except soundfile.SoundFileError:
            name = "the recording" if isinstance(item, bytes) else os.fspath(item)
            raise UnreadableItem(f"{name} is not a WAV, FLAC, MP3 or Ogg recording") from None


def open_recording(item: Any, rate: int) -> np.ndarray:
    """A file, its bytes, ``(samples, rate)``, ``{"array", "sampling_rate"}``, or samples that have that rate."""
    given, own_rate = _samples_and_rate(item, rate)
    samples = np.asarray(given)
    has_channels = samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS
    if samples.dtype.kind not in "fi" or not samples.size or not (samples.ndim == 1 or has_channels):
        raise UnreadableItem(f"{item} holds no sound" if isinstance(item, str) else "the model takes recordings")
    if samples.dtype == np.int64:
        raise UnreadableItem("a recording's samples are floats, or integers of 16 or 32 bits, which say what is loud")
    samples = samples.astype(np.float32) / (np.iinfo(samples.dtype).max + 1 if samples.dtype.kind == "i" else 1)
    samples = samples.mean(axis=int(np.argmin(samples.shape))) if has_channels else samples
    return samples if own_rate == rate else needed("soxr", "soxr").resample(samples, own_rate, rate)


def standardized(samples: np.ndarray) -> np.ndarray:
    return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)


class SoundEncoder(Encoder):
    def _one(self, samples: np.ndarray) -> dict[str, Any]:
        if "processor" in self.settings:
            found = self.saved_processor()(samples, sampling_rate=self.settings["rate"], return_attention_mask=True)
            return {name: np.asarray(values[0]) for name, values in found.items()}
        values = standardized(samples) if self.settings["standardize"] else samples
        room = (0, max((self.fixed_size(1) or 0) - len(values), 0))
        return {"attention_mask": np.pad(np.ones(len(values)), room), self.settings["input"]: np.pad(values, room)}

    def encode(self, items: Sequence[Any]) -> tuple[dict[str, Any], list[Context]]:
        recordings = [open_recording(item, self.settings["rate"]) for item in items]
        most = self.settings.get("most_samples")
        rows = [self._one(samples[:most]) for samples in recordings]
        contexts = [{"is_cut": len(samples[:most]) < len(samples)} for samples in recordings]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}, contexts


"""From one call's outputs to an answer for each of its items."""


import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Dict

import numpy as np


Outputs = Dict[str, np.ndarray]
_MOST_BOXES = 100


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


ACTIVATIONS: dict[str, Any] = {"identity": np.asarray, "softmax": softmax, "sigmoid": sigmoid, "tanh": np.tanh}
#: Each gets the vectors of one item's real tokens.
POOLINGS: dict[str, Any] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


def main_output(outputs: Mapping[str, np.ndarray], *usual_names: str) -> np.ndarray:
    """The first of these that the model has, or else its first output of floats."""
    floats = [name for name, values in outputs.items() if np.asarray(values).dtype.kind == "f"]
    name = next(name for name in (*usual_names, *floats, *outputs) if name in outputs)
    return np.asarray(outputs[name], np.float32)


def _real(tokens: np.ndarray, context: Context) -> np.ndarray:
    return tokens[context["first"] :][: context["length"]] if "length" in context else tokens


def finished_boxes(outputs: Mapping[str, np.ndarray]) -> Iterator[tuple[Any, Any, Any]]:
    """For each picture the corners, scores and classes, of a model that picks its boxes itself."""

    def named(*words: str) -> list[np.ndarray]:
        return [values for name, values in outputs.items() if any(word in name.lower() for word in words)]

    corners = [values for values in named("box") if np.shape(values)[-1:] == (4,)]
    scores = [values for values in named("score", "conf") if any(values.shape == one.shape[:-1] for one in corners)]
    classes = named("label", "class") or [np.zeros(values.shape) for values in scores]
    for parts in zip(corners, scores, classes):
        yield from zip(*parts) if parts[0].ndim == 3 else [parts]


class Decoder:
    """Each public method is one way to decode. ``settings`` are as a manifest stores them."""

    def __init__(self, folder: str, settings: Mapping[str, Any]) -> None:
        self._settings, self._labels = settings, settings.get("labels", ())
        self._weights: dict[str, np.ndarray] = {}
        if "weights" in settings:
            with np.load(os.path.join(folder, os.path.basename(settings["weights"]))) as file:
                self._weights = dict(file)

    def _label(self, index: Any) -> Any:
        return self._labels[int(index)] if 0 <= index < len(self._labels) else int(index)

    def rows(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        """For a model whose task is not known: each item's part of the outputs."""
        is_split = all(np.ndim(values) and len(values) >= len(contexts) for values in outputs.values())
        is_split = is_split and not contexts[0].get("is_whole_call")
        parts = [
            {name: values[row] if is_split else values for name, values in outputs.items()}
            for row in range(len(contexts))
        ]
        return [part if len(part) > 1 else next(iter(part.values())) for part in parts]

    def _after_pooling(self, vector: np.ndarray) -> np.ndarray:
        for number, step in enumerate(self._settings.get("steps", ())):
            if step == "normalize":
                vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
            else:
                vector = self._weights[f"{number}.weight"] @ vector + self._weights.get(f"{number}.bias", 0)
                vector = ACTIVATIONS[step](vector)
        return vector.astype(np.float32)

    def embeddings(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        if "sentence_embedding" in outputs:  # the export has its pooling in it
            return list(main_output(outputs, "sentence_embedding")[: len(contexts)])
        vectors = []
        for values, context in zip(main_output(outputs, *self._settings["outputs"]), contexts):
            if values.ndim == 2:
                values = np.concatenate([POOLINGS[name](_real(values, context)) for name in self._settings["pooling"]])
            vectors.append(self._after_pooling(values.reshape(len(values), -1).mean(axis=1)))
        return vectors

    def class_scores(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        logits = main_output(outputs, "logits")
        return list(ACTIVATIONS[self._settings["activation"]](logits.reshape(len(logits), -1))[: len(contexts)])

    def relevance(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        return [scores[-1] for scores in self.class_scores(outputs, contexts)]

    def _entities_in(self, scores: np.ndarray, context: Context) -> list[dict[str, Any]]:
        """Neighbouring tokens of one kind are one entity, until a tag says that another begins."""
        runs: list[tuple[str, list[Any]]] = []
        for row, (start, end) in zip(scores, context["offsets"]):
            tag = str(self._label(row.argmax()))
            kind = tag[2:] if tag[:2] in ("B-", "I-") else tag
            if start < end:
                if not runs or runs[-1][0] != kind or tag.startswith("B-"):
                    runs.append((kind, []))
                runs[-1][1].append((start, end, row.max()))
        found = []
        for kind, tokens in (run for run in runs if run[0] != "O"):
            start, end, score = tokens[0][0], tokens[-1][1], float(np.mean([token[2] for token in tokens]))
            word = context["text"][start:end]
            found.append({"entity_group": kind, "score": score, "word": word, "start": start, "end": end})
        return found

    def entities(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        scores = softmax(main_output(outputs, "logits"))
        return [self._entities_in(_real(rows, context), context) for rows, context in zip(scores, contexts)]

    def _queried_boxes(self, logits: np.ndarray, centred: np.ndarray, size: Sequence[int]) -> tuple[Any, Any, Any]:
        """A head has either one more class, which stands for no object, or a chance for each class by itself."""
        corners = np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2]) * np.tile(
            size, 2
        )
        if logits.shape[-1] != len(self._labels):
            chances = softmax(logits)[:, :-1]
            return corners, chances.max(axis=1), chances.argmax(axis=1)
        best = np.argsort(-logits, axis=None, kind="stable")[: max(len(logits), _MOST_BOXES)]
        queries, classes = np.unravel_index(best, logits.shape)
        return corners[queries], sigmoid(logits[queries, classes]), classes

    def _in_picture(self, found: tuple[Any, Any, Any], context: Context) -> list[dict[str, Any]]:
        size = context.get("input_size", (1, 1))
        left, top, width, height = context.get("shown", (0, 0, 1, 1))
        boxes = []
        for corners, score, index in zip(*found):
            if score > self._settings["threshold"]:
                placed = corners * np.tile([width / size[0], height / size[1]], 2) + [left, top] * 2
                box = dict(zip(("xmin", "ymin", "xmax", "ymax"), map(float, placed)))
                boxes.append({"score": float(score), "label": self._label(index), "box": box})
        return boxes

    def boxes(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        if "pred_boxes" in outputs and "logits" in outputs:
            heads = zip(main_output(outputs, "logits"), main_output(outputs, "pred_boxes"), contexts)
            found = [self._queried_boxes(one, centred, at.get("input_size", (1, 1))) for one, centred, at in heads]
        elif not (found := list(finished_boxes(outputs))):
            table = main_output(outputs)
            if table.ndim not in (2, 3) or table.shape[-1] != 6:
                raise ValueError("it gives neither boxes and scores, nor rows of four corners, a score and a class")
            found = [(rows[:, :4], rows[:, 4], rows[:, 5]) for rows in (table if table.ndim == 3 else [table])]
        return [self._in_picture(one, context) for one, context in zip(found, contexts)]

    def transcripts(self, outputs: Outputs, contexts: Sequence[Context]) -> list[Any]:
        """Greedy CTC: repeats are merged, and the blank, whose piece is empty, falls away."""
        pieces, best = self._settings["pieces"], main_output(outputs, "logits").argmax(axis=-1)[: len(contexts)]
        return ["".join(pieces[index] for index, _ in groupby(row) if index < len(pieces)).strip() for row in best]


"""Items in, answers out."""


import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable

import numpy as np


ENCODERS: dict[str, type[Encoder]] = {"text": TextEncoder, "picture": PictureEncoder, "recording": SoundEncoder}


def gathered(answers: list[Any]) -> Any:
    """Numbers of one shape become an array with a row an item."""
    are_numbers = all(isinstance(answer, (np.ndarray, np.generic)) for answer in answers)
    return np.stack(answers) if are_numbers and len({answer.shape for answer in answers}) == 1 else answers


class Predictor:
    def __init__(self, folder: str, manifest: Mapping[str, Any], model: Callable[..., dict[str, np.ndarray]]) -> None:
        self._folder, self._processing, self._model = folder, manifest["processing"], model
        self._encoder = ENCODERS[self._processing["reads"]](folder, self._processing["encoding"], manifest["inputs"])

    def _listed(self, items: Iterable[Any]) -> Sequence[Any]:
        """A text or a path would otherwise be taken apart."""
        # The ranks of one item, which a stack of them does not have.
        ranks = {"picture": (2, 3), "recording": (1,)}.get(self._processing["reads"], ())
        is_one_array = isinstance(items, np.ndarray) and items.dtype.kind in "fiu" and items.ndim in ranks
        if isinstance(items, np.ndarray) and items.ndim == 3 and items.shape[-1] not in (1, 3, 4):
            is_one_array = False  # grey pictures
        if isinstance(items, (str, bytes, os.PathLike, Mapping)) or is_one_array or not isinstance(items, Iterable):
            return [items]
        return list(items)

    def __call__(self, items: Iterable[Any], batch_size: int | None, threshold: float | None) -> Any:
        settings = {**self._processing["decoding"], **({} if threshold is None else {"threshold": threshold})}
        decode = getattr(Decoder(self._folder, settings), self._processing["decoder"])
        listed, answers = self._listed(items), []
        # Padding would change the answers for pictures and sound.
        asked = batch_size if self._processing["reads"] == "text" else None
        step = self._encoder.fixed_size(0) or max(asked or self._processing["batch"], 1)
        for start in range(0, len(listed), step):
            arrays, contexts = self._encoder(listed[start : start + step])
            answers += decode(self._model(**arrays), contexts)
        return gathered(answers)


"""Runs an ONNX model on ONNX Runtime."""


import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import onnxruntime

BFLOAT16, BFLOAT16_CODE = "tensor(bfloat16)", 16
#: Parts of the names of the element types that numpy lacks.
NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")


def preload(providers: Sequence[str]) -> None:
    """The providers do not find the libraries that pip installs for them by themselves."""
    if "TensorrtExecutionProvider" in providers:
        with suppress(Exception):
            import_module("tensorrt_libs")
    if "CUDAExecutionProvider" in providers and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


def _numpy_lacks(declared: str) -> bool:
    return declared.startswith("tensor(") and any(part in declared for part in NOT_IN_NUMPY)


def _to_value(array: np.ndarray, declared: str) -> Any:
    if declared != BFLOAT16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = np.array(array.astype(np.float32).view(np.uint32) >> 16, np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, BFLOAT16_CODE)


def _from_value(value: Any) -> Any:
    """bfloat16 comes as float32. Other types that numpy lacks were computed, and cannot be read."""
    if value.data_type() != BFLOAT16:
        return None if _numpy_lacks(value.data_type()) else value.numpy()
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape()))), np.uint16)
    return (bits.astype(np.uint32) << 16).view(np.float32).reshape(value.shape())


class Runner:
    def __init__(self, path: str, settings: Mapping[str, Any], outputs: Sequence[str], options: Any = None) -> None:
        preload(settings["providers"])
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings["threads"]
        if not settings.get("optimize_graph", True):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in settings.get("custom_ops", ()):
            options.register_custom_ops_library(os.path.join(os.path.dirname(os.path.abspath(path)), library))
        disabled = settings.get("disabled_optimizers", ())
        session = onnxruntime.InferenceSession(path, options, settings["providers"], disabled_optimizers=set(disabled))
        self.session = session
        if settings["providers"][0] not in session.get_providers():
            raise RuntimeError(f"{settings['providers'][0]} does not load here")
        session.disable_fallback()
        self._outputs = outputs
        self._types = {one.name: one.type for one in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._needs_values = any(_numpy_lacks(one.type) for one in (*session.get_inputs(), *session.get_outputs()))

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # An export drops the inputs that the model does not use.
        used = {name: array for name, array in inputs.items() if name in self._types}
        if self._needs_values:
            values = {name: _to_value(array, self._types[name]) for name, array in used.items()}
            return dict(zip(self._outputs, map(_from_value, self.session.run_with_ort_values(None, values))))
        arrays = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in used.items()}
        return dict(zip(self._outputs, self.session.run(None, arrays)))


def load() -> LoadedModel:
    return LoadedModel(os.path.dirname(os.path.abspath(__file__)), Runner)


if __name__ == "__main__":
    main(load())
