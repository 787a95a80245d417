"""From one call's outputs to an answer for each of its items."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Dict

import numpy as np

from probes.prediction.encoder import Context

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
