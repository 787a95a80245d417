"""A library's message as a template, and the search for it.

``{name}`` takes a value from the message, and `` ... `` skips some text. Case, spaces and quotes are
ignored, so a message is found wherever its lines were broken.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from doctor import files
from doctor.diagnosis.logs.cleaning import GLUE, NOISE, squeezed, words

_NAME = r"[\w:.+-]{0,99}\w"
_NUMBER = r"\d{1,9}(?:\.\d{1,9}){0,2}"
_SCALAR = (
    r"Half|BFloat16|torch\.(?:cuda\.)?[A-Z]\w{2,8}Tensor|torch\.b?float16|Float|"
    r"Double|Long|Int|Short|Char|Byte|Bool|Complex[A-Z]\w{3,5}|UInt\d\d?|Float[48]_\w{4,12}"
)
#: What a value looks like, by its name. Any other is a name.
_SHAPES = {
    "scalar": _SCALAR,
    "ops": rf"{_NAME}(?:,\s{{0,9}}{_NAME}){{0,30}}",
    **dict.fromkeys(("node", "file", "detail"), r"[^\n]{0,200}"),
    **dict.fromkeys(("number", "limit", "opset", "ir", "version", "capability", "rank"), _NUMBER),
}
_HOLE = re.compile(r"(\{\w+\}| \.\.\. )")
_GAP = rb".{0,300}?"
_REACH = 400
_KEPT = re.compile(b"[^" + re.escape(NOISE) + b"]")
_NEW_SENTENCE = re.compile(rb"(?<=[a-z0-9])%b(?=\n[A-Z][a-z]{2,12}[ :])" % GLUE)


def _shape(name: str) -> str:
    return _SHAPES.get(name, _NAME)


class Text:
    """A piece of a log, its squeezed form, and the way back from the one to the other."""

    def __init__(self, spaced: bytes) -> None:
        self.spaced = spaced
        self.tight = squeezed(spaced)
        self._known = (0, 0)

    def place(self, offset: int) -> int:
        """Where the squeezed text's byte at this offset came from."""
        done, place = self._known if self._known[0] <= offset else (0, 0)
        while kept := _KEPT.search(self.spaced, place):
            place = kept.start()
            if done == offset:
                self._known = (done, place)
                return place
            step = self.spaced[place : place + offset - done]
            done, place = done + len(step.translate(None, NOISE)), place + len(step)
        return len(self.spaced)

    def span(self, start: int, end: int) -> tuple[int, int]:
        first = self.place(start)
        return first, self.place(end - 1) + 1 if end > start else first


def flowing(text: bytes) -> str:
    """With the lines that a terminal broke joined again."""
    return files.decode(b" " + text.replace(GLUE + b"\n", b"").replace(GLUE, b""))[1:]


def _joined(text: str) -> str:
    return re.sub(r"\s*[\n\r]\s*|[\\`*]", "", text).strip("'\" ")


def _value_after(name: str, text: bytes) -> str | None:
    """In quotes it may lie across any line break, and otherwise only across a terminal's."""
    quoted = re.match(r"""\s*['"`]([^'"`]{1,200})['"`]""", flowing(text))
    if quoted and re.fullmatch(_shape(name), _joined(quoted[1])):
        return _joined(quoted[1])
    readings = (flowing(_NEW_SENTENCE.sub(b"", text)), flowing(text.replace(GLUE, b"")))
    found = (re.match(rf"""[\s'"`*>|]*({_shape(name)})(?!\w)""", text.replace("\\", "")) for text in readings)
    return next((value[1] for value in found if value), None)


def _value_before(text: bytes, quoted: bool) -> str | None:
    """It is read backwards, which takes one attempt and not one for each place where it might start."""
    backwards = flowing(text).replace("\\", "")[::-1]
    found = re.match(r"""\s*['"`]+((?:[\w:.()<>-]|\s*\n\s*){1,100})['"`]|[\s'"`*]*([\w.]{1,100})""", backwards)
    value = _joined((found[1] or found[2])[::-1]) if found else ""
    # Where the library puts quotes and there are none, only an identifier will do, and no word of a sentence.
    return value if found and (found[1] or not quoted or re.search(r"\w_|[a-z][A-Z]", value)) else None


class Wording:
    def __init__(self, template: str) -> None:
        parts = [part for part in _HOLE.split(template) if squeezed(part.encode())]
        #: A value at either end has no literal to bound it, so it is read from the text with its spaces.
        self._first = parts.pop(0)[1:-1] if _HOLE.fullmatch(parts[0]) else ""
        self._last = parts.pop()[1:-1] if _HOLE.fullmatch(parts[-1]) else ""
        self._parts, self._quoted = parts, template.startswith('"')
        self.template = template
        #: What may not follow it. A closing quote ends a name, and a plain word may go on with an underscore.
        self._going_on = rb"\w" if re.search(r"\w['`\"]$", template) else rb"[a-z]" if template[-1].isalpha() else b""
        literals = [part.encode() for part in parts if not _HOLE.fullmatch(part)]
        self._literals = sorted(map(squeezed, literals), key=len, reverse=True)
        self._words = words(b" ".join(literals))

    def may_be_in(self, vocabulary: set[bytes], listing: bytes) -> bool:
        """A quick test on a text's words, and on those joined. Half of a word that a line break cut is still there."""
        missing = self._words - vocabulary
        return len(missing) <= 1 + len(self._words) // 4 and all(
            word[: len(word) // 2] in listing or word[len(word) // 2 :] in listing for word in missing
        )

    @cached_property
    def _pattern(self) -> re.Pattern[bytes]:
        def piece(part: str) -> bytes:
            if not _HOLE.fullmatch(part):
                return re.escape(squeezed(part.encode()))
            return _GAP if part == " ... " else f"(?P<{part[1:-1]}>(?i:{_shape(part[1:-1])})".encode() + b")"

        # Without spaces a name runs on into the next word, so it must take as little as it can.
        return re.compile(re.sub(rb"\{0,(99|200)\}", rb"\g<0>?", b"".join(map(piece, self._parts))))

    def matches(self, text: Text, start: int) -> Iterator[re.Match[bytes]]:
        if all(literal in text.tight for literal in self._literals):
            yield from self._pattern.finditer(text.tight, start)

    def key(self, text: Text, found: re.Match[bytes]) -> bytes:
        """Equal for two matches that have the same values, or nearly."""
        return text.tight[max(found.start() - (40 if self._first else 6), 0) : found.end() + (40 if self._last else 1)]

    def values(self, text: Text, found: re.Match[bytes]) -> dict[str, str] | None:
        """None if the message only looks like this one."""
        start = text.place(found.start())
        spans = {name: text.span(*found.span(name)) for name in found.groupdict()}
        values: dict[str, str | None] = {name: _joined(flowing(text.spaced[a:b])) for name, (a, b) in spans.items()}
        end = text.place(found.end() - 1) + 1
        if self._going_on and re.match(self._going_on, text.spaced[end : end + 1]):
            return None
        if self._first:
            values[self._first] = _value_before(text.spaced[max(start - _REACH, 0) : start], self._quoted)
        if self._last:
            values[self._last] = _value_after(self._last, text.spaced[end : end + _REACH])
        fit = all(value is not None and (name in _SHAPES or " " not in value) for name, value in values.items())
        return {name: value for name, value in values.items() if value} if fit else None
