"""Texts and pairs of texts, through the model's own tokenizer."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from probes.prediction.encoder import Context, Encoder, UnreadableItem, needed
from probes.prediction.loop import positions_of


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
