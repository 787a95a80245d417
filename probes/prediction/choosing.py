"""From logits to the next token, by the rules of the model's generation config."""

from __future__ import annotations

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
