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

from probes.prediction.generator import Generator, sampling_of
from probes.prediction.loop import Loop
from probes.prediction.predictor import Predictor
from probes.runtime.cores import threads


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
