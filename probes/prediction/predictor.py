"""Items in, answers out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable

import numpy as np

from probes.prediction.decoding import Decoder
from probes.prediction.encoder import Encoder
from probes.prediction.pictures import PictureEncoder
from probes.prediction.sound import SoundEncoder
from probes.prediction.texts import TextEncoder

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
