"""The settings with which a result reads prompts, and writes text."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from probes.api.errors import stage
from probes.api.models import HubModel, TensorSpec
from probes.api.tasks import TEXT, Processing
from probes.prediction.texts import TextEncoder
from probes.tasks import processors
from probes.tasks.heads import Source

_PROBE_CONVERSATION = [
    {"role": "user", "content": "A Café's  menu,\non 2 lines?"},
    {"role": "assistant", "content": "Tea."},
    {"role": "user", "content": "And 東京?"},
]
_PROBE_PROMPTS = (_PROBE_CONVERSATION[0]["content"], "one two , it is n't 2 . Is it ?")


def _chats_alike(tokenizer: Any, settings: dict[str, Any], folder: str) -> bool:
    own = tokenizer.apply_chat_template(_PROBE_CONVERSATION, add_generation_prompt=True, tokenize=False)
    with suppress(Exception):  # a template may use any extension of transformers'
        return TextEncoder(folder, settings, ()).rendered(_PROBE_CONVERSATION) == own
    return False


def _decodes_alike(tokenizer: Any, settings: dict[str, Any], folder: str) -> bool:
    """Some tokenizers tidy the spaces in a text."""
    tokens = tokenizer(_PROBE_PROMPTS[-1])["input_ids"]
    return TextEncoder(folder, settings, ()).text(tokens) == tokenizer.decode(tokens, skip_special_tokens=True)


def _prompt_settings(source: Source, settings: dict[str, Any], is_continued: bool) -> dict[str, Any]:
    """A prompt is never cut. One that is continued is padded on the left, so that all end together."""
    settings.update(most_tokens=None, is_prompt=True, padding_side="left" if is_continued else "right")
    if not source.file("tokenizer_config.json"):
        return settings
    tokenizer, controls = source.load("AutoTokenizer"), [_decodes_alike]
    if "processor" not in settings and not _decodes_alike(tokenizer, settings, source.folder):
        settings["tidies_spaces"] = True
    if is_continued and tokenizer.chat_template:
        special = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
        settings.update(chat_template=tokenizer.get_chat_template(), special_tokens=special)
        source.notes.append("Each prompt is a user's message in its chat template.")
        controls.append(_chats_alike)
    if "processor" not in settings and not all(control(tokenizer, settings, source.folder) for control in controls):
        settings.update(processors.fall_back_on("AutoTokenizer", source))
    return settings


def for_generation(model: HubModel, known: Processing) -> Processing:
    """``known`` is as for one forward pass."""
    source, settings = Source(model, known.reads, known.folder), dict(known.encoding)
    with stage("build"):
        if known.reads == TEXT:
            settings = _prompt_settings(source, settings, is_continued="decoder_start" not in settings)
        else:
            settings["transcript"] = processors.text_settings(source, TensorSpec("", "int64", None), known.task)
            if samples := getattr(source.load("AutoFeatureExtractor"), "n_samples", None):
                settings["most_samples"] = samples
    notes = [note.replace("`predict`", "`generate`") for note in dict.fromkeys([*known.notes, *source.notes])]
    return known._replace(encoding=settings, notes=notes, problem="it generates, so use `generate`")


def reads_alike(one: Processing, other: Processing) -> bool:
    """Whether the two make the same tokens of a prompt."""
    with stage("build"):
        first, second = (TextEncoder(own.folder, own.encoding, ()) for own in (one, other))
        return all(first.tokens(text)[0] == second.tokens(text)[0] for text in _PROBE_PROMPTS)


def texts_of(processing: Processing, rows: Sequence[Sequence[int]]) -> list[str]:
    with stage("build"):
        tokenizer = TextEncoder(processing.folder, processing.encoding.get("transcript", processing.encoding), ())
        return [tokenizer.text(list(row)) for row in rows]
