"""What the encoders of texts, pictures and sound have in common."""

from __future__ import annotations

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
