"""Runs the model in this folder, with the settings in manifest.json that it was measured with.

    python run.py INPUTS.npz [OUTPUTS.npz]
    python run.py --predict ITEM ...        texts (a tab parts a pair), or files of pictures or sound
    python run.py --generate PROMPT ...     for a generative model: texts, or files of sound

In Python, ``load()`` gives a function from arrays by name to arrays by name, which also has ``predict``,
``generate`` and ``stream``.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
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
        path, settings = os.path.join(folder, manifest["model"]), settings_here(manifest["settings"])
        self.loop = (
            Loop.open(path, settings, manifest["generation"], runner_class) if "generation" in manifest else None
        )
        self._runner = self.loop or runner_class(path, settings, manifest["outputs"])
        self._generator: Generator | None = None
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

    def _opened_generator(self) -> Generator:
        if not (self.loop and "processing" in self._manifest):
            why = self._manifest["cannot_predict"] if self.loop else "it was not optimized as a generative model"
            raise ValueError(f"this result cannot generate: {why}. Call it with arrays by input name.")
        self._generator = self._generator or Generator(self._folder, self._manifest, self.loop)
        return self._generator

    def generate(
        self, prompts: Any, max_new_tokens: int | None = None, *, batch_size: int = 8, **sampling: Any
    ) -> list[str]:
        """The new text for each prompt, list of messages or recording.

        It is greedy, unless it is given ``do_sample``, ``temperature``, ``top_k`` or ``top_p``.
        A ``seed`` repeats a sample.
        """
        return self._opened_generator().texts(prompts, max_new_tokens, batch_size, sampling_of(**sampling))

    def stream(self, prompt: Any, max_new_tokens: int | None = None, **sampling: Any) -> Iterator[str]:
        """What ``generate`` gives for one prompt, piece by piece as it comes."""
        return self._opened_generator().pieces(prompt, max_new_tokens, sampling_of(**sampling))


def _print_texts(model: LoadedModel, prompts: list[str]) -> None:
    try:
        for prompt in prompts:
            for piece in model.stream(prompt):
                print(piece, end="", flush=True)
            print()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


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
    printers = {"--predict": _print_answers, "--generate": _print_texts}
    if sys.argv[2:] and sys.argv[1] in printers:
        printers[sys.argv[1]](model, sys.argv[2:])
        return
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        sys.exit(f"usage: python {sys.argv[0]} INPUTS.npz [OUTPUTS.npz], --predict ITEM ..., or --generate PROMPT ...")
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
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np



def is_conversation(item: Any) -> bool:
    """A list of messages, each with a role and a content."""
    is_list = isinstance(item, (list, tuple)) and bool(item)
    return is_list and all(isinstance(one, Mapping) and {"role", "content"} <= set(one) for one in item)


def _refuse_conversation(why: str) -> None:
    raise UnreadableItem(f"the chat template refuses this conversation: {why}")


class TextEncoder(Encoder):
    def __init__(self, folder: str, settings: Mapping[str, Any], inputs: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(folder, settings, inputs)
        if "processor" not in settings:
            tokenizer = needed("tokenizers", "tokenizers").Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
            tokenizer.no_truncation()
            if settings["most_tokens"]:
                tokenizer.enable_truncation(settings["most_tokens"], direction=settings["truncation_side"])
            tokenizer.no_padding()
            self._tokenizer = tokenizer

    def rendered(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """In the chat template, up to where the answer begins."""
        if "processor" in self.settings:
            return self.saved_processor().apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        sandbox = needed("jinja2.sandbox", "jinja2").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        functions = {"raise_exception": _refuse_conversation, "strftime_now": datetime.now().strftime}
        template = sandbox.from_string(self.settings["chat_template"], functions)
        return template.render(messages=messages, add_generation_prompt=True, **self.settings["special_tokens"])

    def _prompt(self, item: Any) -> str:
        messages = [{"role": "user", "content": item}] if isinstance(item, str) else item
        if "chat_template" in self.settings and is_conversation(messages):
            return self.rendered(messages)
        if not isinstance(item, str):
            takes = "texts or lists of messages" if "chat_template" in self.settings else "texts, with no chat template"
            raise UnreadableItem(f"the model takes {takes}, and got {item!r:.60}")
        return str(item)

    def text(self, tokens: Sequence[int]) -> str:
        tokenizer = self.saved_processor() if "processor" in self.settings else self._tokenizer
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        if not self.settings.get("tidies_spaces"):
            return text
        return re.sub(r" (?=n't|'m|'s|'ve|'re)", "", re.sub(r" (?=[.?!,])", "", text).replace(" ' ", "'"))

    def _prepared(self, item: Any) -> tuple[str, ...]:
        if self.settings.get("is_prompt"):
            return (self._prompt(item),)
        parts = (item,) if isinstance(item, str) else tuple(item) if isinstance(item, (tuple, list, np.ndarray)) else ()
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise UnreadableItem(f"the model takes texts or pairs of texts, and got {item!r:.60}")
        parts = (self.settings.get("prefix", "") + parts[0], *parts[1:])
        return tuple(part.lower() if self.settings.get("lower_case") else str(part) for part in parts)

    def tokens(self, item: Any) -> tuple[list[int], list[int], list[tuple[int, int]]]:
        """The ids, their segments, and where each lies in the text. A special token has no length."""
        most, options = self.settings["most_tokens"], {"add_special_tokens": "chat_template" not in self.settings}
        if "processor" not in self.settings:
            found = self._tokenizer.encode(*self._prepared(item), **options)
            return found.ids, found.type_ids, found.offsets
        found = self.saved_processor()(*self._prepared(item), truncation=bool(most), max_length=most, **options)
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
        positions = positions_of(mask)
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


def as_list(items: Iterable[Any], reads: str) -> Sequence[Any]:
    """A text or a path would otherwise be taken apart."""
    # The ranks of one item, which a stack of them does not have.
    ranks = {"picture": (2, 3), "recording": (1,)}.get(reads, ())
    is_one_array = isinstance(items, np.ndarray) and items.dtype.kind in "fiu" and items.ndim in ranks
    if isinstance(items, np.ndarray) and items.ndim == 3 and items.shape[-1] not in (1, 3, 4):
        is_one_array = False  # grey pictures
    if isinstance(items, (str, bytes, os.PathLike, Mapping)) or is_one_array or not isinstance(items, Iterable):
        return [items]
    return list(items)


class Predictor:
    def __init__(self, folder: str, manifest: Mapping[str, Any], model: Callable[..., dict[str, np.ndarray]]) -> None:
        self._folder, self._processing, self._model = folder, manifest["processing"], model
        self._encoder = ENCODERS[self._processing["reads"]](folder, self._processing["encoding"], manifest["inputs"])

    def __call__(self, items: Iterable[Any], batch_size: int | None, threshold: float | None) -> Any:
        settings = {**self._processing["decoding"], **({} if threshold is None else {"threshold": threshold})}
        decode = getattr(Decoder(self._folder, settings), self._processing["decoder"])
        listed, answers = as_list(items, self._processing["reads"]), []
        # Padding would change the answers for pictures and sound.
        asked = batch_size if self._processing["reads"] == "text" else None
        step = self._encoder.fixed_size(0) or max(asked or self._processing["batch"], 1)
        for start in range(0, len(listed), step):
            arrays, contexts = self._encoder(listed[start : start + step])
            answers += decode(self._model(**arrays), contexts)
        return gathered(answers)


"""From logits to the next token, by the rules of the model's generation config."""


from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Sampling(NamedTuple):
    """A temperature of zero takes the likeliest token. So does none, without ``top_k`` and ``top_p``."""

    temperature: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None


def _would_repeat(history: Sequence[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram that is there already."""
    begun = history[len(history) - size + 1 :]
    starts = range(len(history) - size + 1)
    return [history[start + size - 1] for start in starts if history[start : start + size - 1] == begun]


class TokenChooser:
    """For one batch. ``rules`` has transformers' names, and ``least`` and ``most`` count new tokens."""

    def __init__(self, rules: Mapping[str, Any], least: int, most: int, sampling: Sampling) -> None:
        self._rules, self._sampling = rules, sampling
        self._least, self._most = max(least, rules.get("min_new_tokens", 0)), most
        self._random = np.random.default_rng(sampling.seed)

    def _banned(self, history: Sequence[int], produced: int) -> list[int]:
        rules = self._rules
        banned = list(rules.get("suppress_tokens", ()))
        if not produced:
            banned += rules.get("begin_suppress_tokens", ())
        if produced < self._least or len(history) < rules.get("min_length", 0):
            banned += rules["eos_token_id"]
        if size := rules.get("no_repeat_ngram_size"):
            banned += _would_repeat(history, size)
        for *before, last in rules.get("bad_words_ids", ()):
            if history[len(history) - len(before) :] == before and (before or last not in rules["eos_token_id"]):
                banned.append(last)
        return banned

    def _sampled(self, scores: np.ndarray, temperature: float) -> int:
        _, top_k, top_p, _ = self._sampling
        likeliest = np.argsort(-scores)[: top_k or None]
        chances = np.exp((scores[likeliest] - scores.max()).astype(np.float64) / temperature)
        chances = chances[: np.searchsorted(chances.cumsum(), top_p * chances.sum()) + 1]
        return int(self._random.choice(likeliest[: len(chances)], p=chances / chances.sum()))

    def __call__(self, logits: np.ndarray, history: Sequence[int], produced: int) -> int:
        """``history`` is all that the decoder has read, of which it ``produced`` the last so many."""
        if len(history) == 1 and "forced_bos_token_id" in self._rules:
            return self._rules["forced_bos_token_id"]
        if produced == self._most - 1 and "forced_eos_token_id" in self._rules:
            return int(np.min(self._rules["forced_eos_token_id"]))
        if np.isnan(logits.max()):
            raise ValueError("the model gives NaN for this prompt")
        scores = logits.astype(np.float32)
        if penalty := self._rules.get("repetition_penalty"):
            seen = np.unique(history)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        scores[[token for token in self._banned(history, produced) if token < len(scores)]] = -np.inf
        temperature = self._sampling.temperature
        return self._sampled(scores, temperature) if temperature else int(scores.argmax())


"""Drives the networks of a generative model a token at a time, with a key-value cache."""


import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

import numpy as np


DECODER, ENCODER = "decoder", "encoder"
ENCODER_STATES = "encoder_last_hidden_state"
#: Stands in an array of tokens where a row has ended.
NO_TOKEN = -1
#: A prompt is read so many tokens at a time, since attention's memory grows with the square of that.
_PROMPT_CHUNK = 256


def past_name(name: str) -> str:
    return f"past_{name}"


def present_name(name: str) -> str:
    return f"present_{name}"


def cache_names(inputs: Iterable[str]) -> list[str]:
    """Of a decoder with these inputs."""
    return [name[len(past_name("")) :] for name in inputs if name.startswith(past_name(""))]


def positions_of(mask: np.ndarray) -> np.ndarray:
    return np.maximum(mask.cumsum(axis=1) - 1, 0)


class DecoderState:
    """One batch on its way. A decoder with no cache reads all its tokens again at each step."""

    def __init__(
        self, decoder: Callable[..., Any], cache: Mapping[str, Sequence[int]], rows: int, encoded: Mapping[str, Any]
    ) -> None:
        self._decoder, self.encoded = decoder, encoded
        self._cache = {name: np.zeros((rows, heads, 0, width), np.float32) for name, (heads, width) in cache.items()}
        self._tokens = self._mask = np.zeros((rows, 0), np.int64)

    def _row_by_row(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = [
            self._decoder({name: values if name == "wanted" else values[[row]] for name, values in feeds.items()})
            for row in range(len(feeds["tokens"]))
        ]
        return {name: np.concatenate([outputs[name] for outputs in rows]) for name in rows[0]}

    def _step(self, tokens: np.ndarray, mask: np.ndarray, wanted: int, skips_padding: bool) -> np.ndarray:
        # After a cache, ONNX Runtime's fused attention takes several tokens only for a single row.
        decode = self._row_by_row if self._cache and self._tokens.size and min(tokens.shape) > 1 else self._decoder
        self._tokens, self._mask = np.hstack([self._tokens, tokens]), np.hstack([self._mask, mask])
        fed = tokens if self._cache else self._tokens
        length, positions = fed.shape[1], positions_of(self._mask if skips_padding else np.ones_like(self._mask))
        outputs = decode(
            {
                "tokens": np.ascontiguousarray(fed, np.int64),
                "mask": self._mask,
                "positions": np.ascontiguousarray(positions[:, -length:]),
                "wanted": np.arange(length - wanted, length, dtype=np.int64),
                **{past_name(name): values for name, values in self._cache.items()},
                **self.encoded,
            }
        )
        self._cache = {name: outputs[present_name(name)] for name in self._cache}
        return outputs["logits"]

    def _chunks(self, tokens: np.ndarray, mask: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        mask = np.ones_like(tokens) if mask is None else mask
        size = _PROMPT_CHUNK if self._cache else tokens.shape[1]
        for first in range(0, tokens.shape[1], size):
            yield tokens[:, first : first + size], mask[:, first : first + size]

    def next_logits(self, tokens: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """For each row, of the token that follows these."""
        return [self._step(*chunk, 1, True) for chunk in self._chunks(tokens, mask)][-1][:, 0]

    def all_logits(self, tokens: np.ndarray, mask: np.ndarray | None = None, skips_padding: bool = True) -> np.ndarray:
        """In one forward pass, most models count the padding among the positions."""
        return np.hstack([self._step(*chunk, chunk[0].shape[1], skips_padding) for chunk in self._chunks(tokens, mask)])


class Loop:
    """A runner for the whole model. ``networks`` has a runner for each of its own.

    With the model's inputs it gives the outputs of one forward pass. With a ``continuation`` beside them, it gives the
    logits from which each of those tokens would be chosen. With ``max_new_tokens`` it chooses by itself.
    """

    def __init__(self, networks: Mapping[str, Callable[..., Any]], generation: Mapping[str, Any]) -> None:
        self.networks, self._generation = networks, generation

    @classmethod
    def open(
        cls, path: str, settings: Mapping[str, Any], generation: Mapping[str, Any], runner_class: Callable[..., Any]
    ) -> Loop:
        """``path`` is the decoder's file. The encoder's has the same name, in a folder beside it."""
        folder, file = os.path.split(path)
        paths = {DECODER: path, ENCODER: os.path.join(folder, ENCODER, file)}
        settings = {**settings, "shares_cores": len(generation["networks"]) > 1}
        networks = {
            name: runner_class(paths[name], {**settings, "inputs": ports["inputs"]}, ports["outputs"])
            for name, ports in generation["networks"].items()
        }
        return cls(networks, generation)

    def _run(self, name: str, feeds: Mapping[str, Any]) -> dict[str, Any]:
        taken = self._generation["networks"][name]["inputs"]
        return self.networks[name]({key: feeds[key] for key in taken})

    def _state(self, rows: int, encoded: Mapping[str, Any]) -> DecoderState:
        return DecoderState(lambda feeds: self._run(DECODER, feeds), self._generation["cache"], rows, encoded)

    def _encoded(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if ENCODER not in self.networks:
            return {}
        masks = {"encoder_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}
        return {**self._run(ENCODER, inputs), **masks}

    def _start(self, rows: int, encoded: Mapping[str, Any]) -> np.ndarray:
        """The tokens that the decoder begins with. ``NO_TOKEN`` among them is the language, which the model hears."""
        start = np.array([self._generation["start"]] * rows, np.int64)
        if languages := self._generation["languages"]:
            logits = self._state(rows, encoded).next_logits(start[:, :1])
            start[start == NO_TOKEN] = np.array(languages)[logits[:, languages].argmax(axis=1)]
        return start

    def begin(self, inputs: Mapping[str, Any]) -> tuple[DecoderState, np.ndarray, np.ndarray]:
        """With the decoder's first tokens and their mask."""
        rows, encoded = len(inputs[self._generation["input"]]), self._encoded(inputs)
        if not encoded:
            tokens = inputs["input_ids"]
            return self._state(rows, encoded), tokens, inputs.get("attention_mask", np.ones_like(tokens))
        tokens = inputs["decoder_input_ids"] if "decoder_input_ids" in inputs else self._start(rows, encoded)
        return self._state(rows, encoded), tokens, np.ones_like(tokens)

    def new_tokens(self, inputs: Mapping[str, Any], least: int, most: int, sampling: Sampling) -> Iterator[list[int]]:
        """At each step, one for each row. A row's stop token is its last."""
        rules = self._generation["rules"]
        choose, (state, tokens, mask) = TokenChooser(rules, least, most, sampling), self.begin(inputs)
        histories = [row[real == 1].tolist() for row, real in zip(tokens, mask)]
        active = list(range(len(tokens)))
        for produced in range(most):
            logits, chosen = state.next_logits(tokens, mask), [NO_TOKEN] * len(tokens)
            for row in active:
                chosen[row] = choose(logits[row], histories[row], produced)
                histories[row].append(chosen[row])
            yield chosen
            if not (active := [row for row in active if chosen[row] not in rules["eos_token_id"]]):
                return
            tokens = np.maximum(chosen, 0)[:, None]
            mask = np.ones_like(tokens)

    def _forced(self, inputs: Mapping[str, Any]) -> np.ndarray:
        continuation, (state, tokens, mask) = inputs["continuation"], self.begin(inputs)
        steps = [state.next_logits(tokens, mask)]
        steps += [state.next_logits(column[:, None]) for column in np.maximum(continuation, 0).T[:-1]]
        return np.stack(steps, axis=1)[continuation != NO_TOKEN]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if "continuation" in inputs:
            return {"logits": self._forced(inputs)}
        if "max_new_tokens" in inputs:
            least, most = int(inputs.get("min_new_tokens", 0)), int(inputs["max_new_tokens"])
            return {"tokens": np.array(list(self.new_tokens(inputs, least, most, Sampling())), np.int64).T}
        state, tokens, mask = self.begin(inputs)
        states = {ENCODER_STATES: state.encoded[ENCODER_STATES]} if state.encoded else {}
        return {"logits": state.all_logits(tokens, mask, self._generation["one_pass_skips_padding"]), **states}


"""Prompts or recordings in, new text out."""


import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any


#: Unless the caller says how many. A transcript may fill the context.
_USUAL_NEW_TOKENS = 256
#: The end of a text that the next token may change: the first bytes of a character, or a space that is tidied away.
_UNSETTLED = re.compile("(\ufffd+| (n'?|'[vr ]?)?)$")


def prompt_problem(generation: Mapping[str, Any], prompt_tokens: int, new_tokens: int) -> str:
    """Why a prompt cannot be continued by so many tokens, or nothing. A recording counts as one."""
    start, context = len(generation["start"]), generation["context"]
    if not prompt_tokens:
        return "a prompt has no tokens"
    if start and prompt_tokens > (generation["source_context"] or prompt_tokens):
        return f"a prompt has {prompt_tokens:,} tokens, and the model reads at most {generation['source_context']:,}"
    if context and not start and prompt_tokens >= context:
        return f"a prompt of {prompt_tokens:,} tokens leaves no room in the model's context of {context:,}"
    if context and (start or prompt_tokens) + new_tokens > context:
        before = f"{start} start tokens" if start else f"a prompt of {prompt_tokens:,} tokens"
        return f"{before} and {new_tokens:,} new ones do not fit the model's context of {context:,}"
    return ""


def room_after(generation: Mapping[str, Any], prompt_tokens: int) -> int | None:
    """How many new tokens fit the context, if the model has a limit."""
    return generation["context"] - (len(generation["start"]) or prompt_tokens) if generation["context"] else None


def sampling_of(do_sample: bool | None = None, **options: Any) -> Sampling:
    """From the keywords of ``generate``, which are named as in transformers."""
    if unknown := [name for name in options if name not in Sampling._fields]:
        raise TypeError(f"generate takes do_sample, {', '.join(Sampling._fields)}, and not {unknown[0]}")
    sampling = Sampling(**options)
    if not ((sampling.temperature or 0) >= 0 and sampling.top_k >= 0 and 0 < sampling.top_p <= 1):
        raise ValueError("temperature and top_k are 0 or more, and top_p is above 0 and up to 1")
    asks_to_sample = do_sample or sampling.top_k or sampling.top_p < 1
    if do_sample is False:
        return Sampling()
    return sampling._replace(temperature=1.0) if asks_to_sample and sampling.temperature is None else sampling


class Generator:
    def __init__(self, folder: str, manifest: Mapping[str, Any], loop: Loop) -> None:
        processing, self._generation, self._loop = manifest["processing"], manifest["generation"], loop
        self._reads, settings = processing["reads"], processing["encoding"]
        self._encoder = ENCODERS[self._reads](folder, settings, manifest["inputs"])
        self._tokenizer = TextEncoder(folder, settings["transcript"], ()) if "transcript" in settings else self._encoder

    def _most_tokens(self, prompt_tokens: int, asked: int | None) -> int:
        if not (asked is None or (isinstance(asked, numbers.Integral) and asked > 0)):
            raise ValueError(f"max_new_tokens is a whole number above zero, not {asked!r}")
        if problem := prompt_problem(self._generation, prompt_tokens, asked or 1):
            raise ValueError(problem)
        room = room_after(self._generation, prompt_tokens) or _USUAL_NEW_TOKENS
        return asked or (min(room, _USUAL_NEW_TOKENS) if self._reads == "text" else room)

    def _steps(self, items: Sequence[Any], max_new_tokens: int | None, sampling: Sampling) -> Iterator[list[int]]:
        arrays, contexts = self._encoder(items)
        if any(context.get("is_cut") for context in contexts):
            seconds = self._encoder.settings["most_samples"] / self._encoder.settings["rate"]
            raise ValueError(f"a recording is longer than the {seconds:g} s that the model hears at once")
        most = min(self._most_tokens(context.get("length", 1), max_new_tokens) for context in contexts)
        arrays.pop("decoder_input_ids", None)
        return self._loop.new_tokens(arrays, 0, most, sampling)

    def _text(self, tokens: Iterable[int]) -> str:
        assert isinstance(self._tokenizer, TextEncoder)
        return self._tokenizer.text([token for token in tokens if token != NO_TOKEN])

    def _batches(self, items: Sequence[Any], max_new_tokens: int | None, size: int) -> Iterator[Sequence[Any]]:
        """A prompt that leaves little room would cut the others in its batch short."""

        def room(item: Any) -> int:
            if not isinstance(self._encoder, TextEncoder):
                return 0
            return self._most_tokens(len(self._encoder.tokens(item)[0]), max_new_tokens)

        for alike in (list(run) for _, run in groupby(items, room)):
            yield from (alike[first : first + size] for first in range(0, len(alike), size))

    def texts(self, items: Any, max_new_tokens: int | None, batch_size: int, sampling: Sampling) -> list[str]:
        if batch_size < 1:
            raise ValueError(f"batch_size is a whole number above zero, not {batch_size!r}")
        listed = [items] if is_conversation(items) else as_list(items, self._reads)
        found: list[str] = []
        for batch in self._batches(listed, max_new_tokens, batch_size):
            own = sampling if sampling.seed is None else sampling._replace(seed=sampling.seed + len(found))
            found += [self._text(row) for row in zip(*self._steps(batch, max_new_tokens, own))]
        return found

    def pieces(self, item: Any, max_new_tokens: int | None, sampling: Sampling) -> Iterator[str]:
        """All the tokens are decoded each time, since a token's text depends on its neighbours."""
        if isinstance(item, list) and not is_conversation(item):
            raise ValueError("stream takes one prompt, and not a list of them")
        tokens, sent, text = [], 0, ""
        for (token,) in self._steps([item], max_new_tokens, sampling):
            tokens.append(token)
            text = self._text(tokens)
            if len(whole := _UNSETTLED.sub("", text)) > sent:
                yield whole[sent:]
                sent = len(whole)
        if text[sent:]:
            yield text[sent:]


"""Runs an ONNX model on ONNX Runtime."""


import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import onnxruntime


TENSORRT = "TensorrtExecutionProvider"
BFLOAT16, BFLOAT16_CODE = "tensor(bfloat16)", 16
#: Parts of the names of the element types that numpy lacks.
NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")
#: In a decoder's metadata: its attention can write each new key and value into the array that holds the old ones.
SHARES_CACHE = "optdoctor.shares_cache"
_SPARE_TOKENS = 128


def preload(providers: Sequence[str]) -> None:
    """The providers do not find the libraries that pip installs for them by themselves."""
    if TENSORRT in providers:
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


def _engine_cache(path: str, settings: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """TensorRT builds for minutes. It knows an engine by the graph's names and not by its weights."""
    if "engine_cache" not in settings or not os.access(os.path.dirname(path), os.W_OK):
        return {}
    name = "-".join(map(str, (onnxruntime.__version__, os.stat(path).st_mtime_ns, *sizes.values())))
    folder = os.path.join(os.path.dirname(path), settings["engine_cache"], name)
    os.makedirs(folder, exist_ok=True)
    return {"trt_engine_cache_enable": True, "trt_engine_cache_path": folder}


def _open(path: str, settings: Mapping[str, Any], sizes: Mapping[str, int], options: Any = None) -> Any:
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    if settings.get("shares_cores"):  # after a run its threads would spin on, and slow the next network
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if not settings.get("optimize_graph", True):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in settings.get("custom_ops", ()):
        options.register_custom_ops_library(os.path.join(os.path.dirname(path), library))
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    disabled = set(settings.get("disabled_optimizers", ()))
    providers = [
        (name, _engine_cache(path, settings, sizes) if name == TENSORRT else {}) for name in settings["providers"]
    ]
    session = onnxruntime.InferenceSession(path, options, providers, disabled_optimizers=disabled, enable_fallback=0)
    if settings["providers"][0] not in session.get_providers():
        raise RuntimeError(f"{settings['providers'][0]} does not load here")
    session.disable_fallback()
    return session


def _with_room(past: np.ndarray, total: int) -> np.ndarray:
    """An array that begins with these keys or values. The last step's is used again while it is long enough."""
    rows, heads, length, width = past.shape
    whole = past.base
    is_start = isinstance(whole, _CacheArray) and whole.strides == past.strides and len(whole) == rows
    if not (is_start and whole is not None and whole.shape[2] >= total):
        whole = _CacheArray((rows, heads, total + _SPARE_TOKENS, width), np.float32)
        whole[:, :, :length], whole[:, :, length:] = past, 0
    return whole


class _CacheArray(np.ndarray):
    """One that was made here, and so may be written to."""


def _run_with_cache_in_place(session: Any, inputs: dict[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
    """Otherwise each step would copy the whole cache. The outputs are the logits, and then the cache."""
    binding, total, presents = session.io_binding(), inputs["mask"].shape[1], {}
    binding.bind_output(outputs[0])
    cache = cache_names(inputs)
    for name in inputs.keys() - map(past_name, cache):
        binding.bind_cpu_input(name, inputs[name])
    for name in cache:
        whole = _with_room(inputs[past_name(name)], total)
        place = "cpu", 0, np.float32, whole.shape, whole.ctypes.data
        binding.bind_input(past_name(name), *place)
        binding.bind_output(present_name(name), *place)
        presents[present_name(name)] = whole[:, :, :total]
    session.run_with_iobinding(binding)
    return {outputs[0]: binding.get_outputs()[0].numpy(), **presents}


class Runner:
    """At its usual size, all that depends on sizes alone is computed once. Other sizes get a session when they come."""

    def __init__(self, path: str, settings: Mapping[str, Any], outputs: Sequence[str], options: Any = None) -> None:
        preload(settings["providers"])
        self._path, self._settings, self._outputs = os.path.abspath(path), settings, outputs
        self.session = session = _open(self._path, settings, settings.get("usual_sizes", {}), options)
        self._for_any_size = None if settings.get("usual_sizes") else session
        self._lock = threading.Lock()
        self._shapes = {one.name: one.shape for one in session.get_inputs()}
        self._types = {one.name: one.type for one in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._needs_values = any(_numpy_lacks(one.type) for one in (*session.get_inputs(), *session.get_outputs()))
        is_float32 = set(self._types.values()) == {"tensor(int64)", "tensor(float)"}
        self._shares_cache = is_float32 and SHARES_CACHE in session.get_modelmeta().custom_metadata_map

    def _session_for(self, inputs: dict[str, Any]) -> Any:
        sizes = (pair for name in inputs for pair in zip(self._shapes.get(name, ()), inputs[name].shape))
        if self._for_any_size is self.session or all(dim == size for dim, size in sizes if isinstance(dim, int)):
            return self.session
        with self._lock:
            self._for_any_size = self._for_any_size or _open(self._path, self._settings, {})
        return self._for_any_size

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # An export drops the inputs that the model does not use.
        used = {name: array for name, array in inputs.items() if name in self._types}
        session = self._session_for(used)
        if self._shares_cache:
            return _run_with_cache_in_place(session, used, self._outputs)
        if self._needs_values:
            values = {name: _to_value(array, self._types[name]) for name, array in used.items()}
            return dict(zip(self._outputs, map(_from_value, session.run_with_ort_values(None, values))))
        arrays = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in used.items()}
        return dict(zip(self._outputs, session.run(None, arrays)))


def load() -> LoadedModel:
    return LoadedModel(os.path.dirname(os.path.abspath(__file__)), Runner)


if __name__ == "__main__":
    main(load())
