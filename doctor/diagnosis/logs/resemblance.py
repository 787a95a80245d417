"""A line that is nearly a known message: retyped, cut short, or reworded by another release."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice

from doctor.diagnosis.logs.cleaning import words
from doctor.diagnosis.logs.kind import Depth, Kind

#: A shorter wording resembles too much.
_FEWEST_LETTERS = 30
_SHARE_OF_WORDS, _SHARE_OF_LETTERS = 0.65, 0.87
_LINE = re.compile(rb"[^\n\r]{25,500}")
_VALUE = re.compile(r"\{\w+\}")
#: There a few letters more or less make another name.
_ABOUT_A_NAME = re.compile("attribute|module named|import name|argument")
_MOST_COMPARISONS = 300


def _letters(text: bytes) -> bytes:
    return re.sub(rb"[^a-z0-9]", b"", text.lower())


def _share(wording: bytes, line: bytes) -> float:
    """Of the wording's letters, those that the line has in runs, in that order and close together."""
    runs = [run for run in SequenceMatcher(None, wording, line, autojunk=False).get_matching_blocks() if run.size > 2]
    spread = runs[-1].b + runs[-1].size - runs[0].b if runs else 0
    return sum(run.size for run in runs) / max(len(wording), spread - len(wording) // 4)


def _can_match_loosely(kind: Kind) -> bool:
    asks = kind.unless or any(kind.rules)
    return kind.depth < Depth.SYMPTOM and not asks and not _VALUE.search(" ".join(kind.texts.values()))


def _pairs(text: bytes, kinds: Sequence[Kind]) -> Iterator[tuple[Kind, bytes, re.Match[bytes]]]:
    vocabulary = words(text)
    lines = [(line, words(line[0])) for line in _LINE.finditer(text)]
    for kind in filter(_can_match_loosely, kinds):
        for template in (
            one for one, conditions in kind.wordings.items() if not (any(conditions) or _ABOUT_A_NAME.search(one))
        ):
            wording = _VALUE.sub(" ", template).encode()
            own, letters = words(wording), _letters(wording)
            needed = max(_SHARE_OF_WORDS * len(own), 4)
            if len(letters) >= _FEWEST_LETTERS and len(own & vocabulary) >= needed:
                yield from ((kind, letters, line) for line, its in lines if len(own & its) >= needed)


def closest(text: bytes, kinds: Sequence[Kind]) -> tuple[Kind, int, int] | None:
    """The kind, and the span of the line."""
    pairs = islice(_pairs(text, kinds), _MOST_COMPARISONS)
    scored = ((_share(wording, _letters(line[0])), kind, line) for kind, wording, line in pairs)
    best = max(scored, key=lambda entry: entry[0], default=None)
    return (best[1], *best[2].span()) if best and best[0] >= _SHARE_OF_LETTERS else None
