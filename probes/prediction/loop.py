"""Drives the networks of a generative model a token at a time, with a key-value cache."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

import numpy as np

from probes.prediction.choosing import Sampling, TokenChooser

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
