"""Texts and pairs of texts, through the model's own tokenizer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probes.prediction.encoder import Context, Encoder, UnreadableItem, needed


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
