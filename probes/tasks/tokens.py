"""How a generative model's next tokens compare with the original's, when it is fed the original's own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probes.api.tasks import Score
from probes.api.trials import Sample
from probes.prediction.loop import NO_TOKEN
from probes.runtime import npz

#: A token that one model rules out counts as this unlikely, or the divergence would be infinite.
_LEAST_LOG_CHANCE = -100.0


class _Prompt(NamedTuple):
    tokens: int
    #: Summed over its tokens, in nats.
    kl_divergence: float
    agreeing: int


def _log_chances(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.maximum(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)), _LEAST_LOG_CHANCE)


def ratio_with_error(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """The tokens of one prompt are not independent, so the standard error is over the prompts."""
    ratio, prompts = sum(sums) / sum(counts), len(counts)
    squares = sum((one - ratio * count) ** 2 for one, count in zip(sums, counts))
    return ratio, math.sqrt(squares * prompts / max(prompts - 1, 1)) / sum(counts)


class TokenScorer:
    """A ``Scorer`` for the calls that have a continuation."""

    def __init__(self) -> None:
        self._prompts: list[_Prompt] = []

    def add(self, sample: Sample, true: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> None:
        continuation = npz.load(sample.inputs).get("continuation")
        if continuation is None or other["logits"].shape != true["logits"].shape:
            return
        ends = (continuation != NO_TOKEN).sum(axis=1).cumsum()[:-1]
        for own, others in zip(np.split(true["logits"], ends), np.split(other["logits"], ends)):
            with np.errstate(all="ignore"):
                own_logs = _log_chances(own)
                divergence = float((np.exp(own_logs) * (own_logs - _log_chances(others))).sum())
            agreeing = int((own.argmax(-1) == others.argmax(-1)).sum())
            self._prompts.append(_Prompt(len(own), max(divergence, 0.0), agreeing))

    def result(self) -> tuple[list[Score] | None, str]:
        if not self._prompts or not all(math.isfinite(prompt.kl_divergence) for prompt in self._prompts):
            return None, ""
        tokens, divergences, agreeing = zip(*self._prompts)
        divergence, divergence_error = ratio_with_error(divergences, tokens)
        agreement, agreement_error = ratio_with_error(agreeing, tokens)
        return [
            Score("kl_divergence", divergence, divergence_error, None, divergence, divergence_error, len(tokens), True),
            Score("top1_agreement", agreement, agreement_error, None, 1 - agreement, agreement_error, len(tokens)),
        ], ""
