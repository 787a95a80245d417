"""Prompts or recordings in, new text out."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from probes.prediction.choosing import Sampling
from probes.prediction.loop import NO_TOKEN, Loop
from probes.prediction.predictor import ENCODERS, as_list
from probes.prediction.texts import TextEncoder, is_conversation

#: Unless the caller says how many. A transcript may fill the context.
_USUAL_NEW_TOKENS = 256
#: The end of a text that the next token may change: the first bytes of a character, or a space that is tidied away.
_UNSETTLED = re.compile("(\ufffd+| (n'?|'[vr ]?)?)$")


def prompt_problem(generation: Mapping[str, Any], prompt_tokens: int, new_tokens: int) -> str:
    """Why a prompt cannot be continued by so many tokens, or nothing. A recording counts as one."""
    start, context = len(generation["start"]), generation["context"]
    if not prompt_tokens:
        return "a prompt has no tokens"
    if start and prompt_tokens > (generation["source_context"] or prompt_tokens):
        return f"a prompt has {prompt_tokens:,} tokens, and the model reads at most {generation['source_context']:,}"
    if context and not start and prompt_tokens >= context:
        return f"a prompt of {prompt_tokens:,} tokens leaves no room in the model's context of {context:,}"
    if context and (start or prompt_tokens) + new_tokens > context:
        before = f"{start} start tokens" if start else f"a prompt of {prompt_tokens:,} tokens"
        return f"{before} and {new_tokens:,} new ones do not fit the model's context of {context:,}"
    return ""


def room_after(generation: Mapping[str, Any], prompt_tokens: int) -> int | None:
    """How many new tokens fit the context, if the model has a limit."""
    return generation["context"] - (len(generation["start"]) or prompt_tokens) if generation["context"] else None


def sampling_of(do_sample: bool | None = None, **options: Any) -> Sampling:
    """From the keywords of ``generate``, which are named as in transformers."""
    if unknown := [name for name in options if name not in Sampling._fields]:
        raise TypeError(f"generate takes do_sample, {', '.join(Sampling._fields)}, and not {unknown[0]}")
    sampling = Sampling(**options)
    if not ((sampling.temperature or 0) >= 0 and sampling.top_k >= 0 and 0 < sampling.top_p <= 1):
        raise ValueError("temperature and top_k are 0 or more, and top_p is above 0 and up to 1")
    asks_to_sample = do_sample or sampling.top_k or sampling.top_p < 1
    if do_sample is False:
        return Sampling()
    return sampling._replace(temperature=1.0) if asks_to_sample and sampling.temperature is None else sampling


class Generator:
    def __init__(self, folder: str, manifest: Mapping[str, Any], loop: Loop) -> None:
        processing, self._generation, self._loop = manifest["processing"], manifest["generation"], loop
        self._reads, settings = processing["reads"], processing["encoding"]
        self._encoder = ENCODERS[self._reads](folder, settings, manifest["inputs"])
        self._tokenizer = TextEncoder(folder, settings["transcript"], ()) if "transcript" in settings else self._encoder

    def _most_tokens(self, prompt_tokens: int, asked: int | None) -> int:
        if not (asked is None or (isinstance(asked, numbers.Integral) and asked > 0)):
            raise ValueError(f"max_new_tokens is a whole number above zero, not {asked!r}")
        if problem := prompt_problem(self._generation, prompt_tokens, asked or 1):
            raise ValueError(problem)
        room = room_after(self._generation, prompt_tokens) or _USUAL_NEW_TOKENS
        return asked or (min(room, _USUAL_NEW_TOKENS) if self._reads == "text" else room)

    def _steps(self, items: Sequence[Any], max_new_tokens: int | None, sampling: Sampling) -> Iterator[list[int]]:
        arrays, contexts = self._encoder(items)
        if any(context.get("is_cut") for context in contexts):
            seconds = self._encoder.settings["most_samples"] / self._encoder.settings["rate"]
            raise ValueError(f"a recording is longer than the {seconds:g} s that the model hears at once")
        most = min(self._most_tokens(context.get("length", 1), max_new_tokens) for context in contexts)
        arrays.pop("decoder_input_ids", None)
        return self._loop.new_tokens(arrays, 0, most, sampling)

    def _text(self, tokens: Iterable[int]) -> str:
        assert isinstance(self._tokenizer, TextEncoder)
        return self._tokenizer.text([token for token in tokens if token != NO_TOKEN])

    def _batches(self, items: Sequence[Any], max_new_tokens: int | None, size: int) -> Iterator[Sequence[Any]]:
        """A prompt that leaves little room would cut the others in its batch short."""

        def room(item: Any) -> int:
            if not isinstance(self._encoder, TextEncoder):
                return 0
            return self._most_tokens(len(self._encoder.tokens(item)[0]), max_new_tokens)

        for alike in (list(run) for _, run in groupby(items, room)):
            yield from (alike[first : first + size] for first in range(0, len(alike), size))

    def texts(self, items: Any, max_new_tokens: int | None, batch_size: int, sampling: Sampling) -> list[str]:
        if batch_size < 1:
            raise ValueError(f"batch_size is a whole number above zero, not {batch_size!r}")
        listed = [items] if is_conversation(items) else as_list(items, self._reads)
        found: list[str] = []
        for batch in self._batches(listed, max_new_tokens, batch_size):
            own = sampling if sampling.seed is None else sampling._replace(seed=sampling.seed + len(found))
            found += [self._text(row) for row in zip(*self._steps(batch, max_new_tokens, own))]
        return found

    def pieces(self, item: Any, max_new_tokens: int | None, sampling: Sampling) -> Iterator[str]:
        """All the tokens are decoded each time, since a token's text depends on its neighbours."""
        if isinstance(item, list) and not is_conversation(item):
            raise ValueError("stream takes one prompt, and not a list of them")
        tokens, sent, text = [], 0, ""
        for (token,) in self._steps([item], max_new_tokens, sampling):
            tokens.append(token)
            text = self._text(tokens)
            if len(whole := _UNSETTLED.sub("", text)) > sent:
                yield whole[sent:]
                sent = len(whole)
        if text[sent:]:
            yield text[sent:]
