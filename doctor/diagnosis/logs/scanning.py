"""One pass over a log, which keeps the first line that shows each distinct thing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache

from doctor.diagnosis.logs import cleaning, clues
from doctor.diagnosis.logs.kind import Kind, Sighting
from doctor.diagnosis.logs.reading import Piece
from doctor.diagnosis.logs.wordings import Text, Wording, flowing
from doctor.privacy import scrubber

#: Bounds on the work and the memory for a log that is nothing but errors.
_MOST_SIGHTINGS = 200
_MOST_TRIES = 400
_AROUND = 2000
_LEAD, _TAIL = 160, 200
_BREAK = re.compile(rb"(?<!%b)[\n\r]" % cleaning.GLUE)
_HOME = re.compile(r"(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s\"']+(?=[\\/])")
_wording = cache(Wording)


def _quote(text: bytes, start: int, end: int) -> str:
    """The message's line. It is cut only between words, or half of a token would pass the scrubber."""
    *earlier, lead = _BREAK.split(text[max(start - _LEAD, 0) : start])
    tail, *later = _BREAK.split(text[end : end + _TAIL])
    lead = lead if earlier or start <= _LEAD else b"..." + lead[len(lead.partition(b" ")[0]) :]
    tail = tail if later or end + _TAIL >= len(text) else tail.rpartition(b" ")[0] + b" ..."
    return _HOME.sub("~", scrubber()(" ".join(flowing(lead + text[start:end] + tail).split())))


def _model(before: bytes) -> str:
    """ONNX Runtime names the file earlier in the same message."""
    message = flowing(before).rpartition("[ONNXRuntimeError]")[2]
    found = re.search(r"Load\s+model\s+from\s(?:.*?[/\\])?\s*(\w[\w.-]*\.onnx)\s+failed", message)
    return found[1] if found else ""


class Scan:
    def __init__(self, kinds: Sequence[Kind]) -> None:
        self._wordings = [(kind, _wording(template)) for kind in kinds for template in kind.wordings]
        #: By kind, and then by values.
        self.sightings: dict[str, dict[tuple[str, ...], Sighting]] = {kind.id: {} for kind in kinds}
        self.clues: dict[str, clues.Clue] = {}
        self.is_blank = True

    def read(self, pieces: Iterable[Piece]) -> Scan:
        for piece in pieces:
            self._read(piece)
        return self

    def _read(self, piece: Piece) -> None:
        plain = cleaning.plain(b"".join(piece[:3]))
        vocabulary = cleaning.words(plain)
        self.is_blank = self.is_blank and not plain.strip()
        clues.gather(self.clues, plain, vocabulary, piece.line)
        likely = self._likely(vocabulary) if piece.before or piece.after else self._wordings
        if not likely:
            return
        text = Text(cleaning.bare(plain))
        before, after = (len(Text(cleaning.bare(cleaning.plain(part))).tight) for part in (piece.before, piece.after))
        # The own parts overlap a little, since a cut prefix or colour code changes the margins' lengths.
        start, end = before * 3 // 4, len(text.tight) - after * 3 // 4
        taken: dict[int, str] = {}
        for kind, wording in likely:
            if len(self.sightings[kind.id]) < _MOST_SIGHTINGS:
                self._search(kind, wording, text, range(start, end), piece.line, taken)

    def _likely(self, vocabulary: set[bytes]) -> list[tuple[Kind, Wording]]:
        """Most pieces of a long log lack the words of every message, and need no closer look."""
        listing = b" ".join(vocabulary)
        has = cache(lambda choices: any(word in listing for word in choices.encode().split(b"|")))
        return [
            (kind, wording)
            for kind, wording in self._wordings
            if (self.sightings[kind.id] or all(map(has, kind.near[:1]))) and wording.may_be_in(vocabulary, listing)
        ]

    def _search(self, kind: Kind, wording: Wording, text: Text, own: range, line: int, taken: dict[int, str]) -> None:
        """``taken`` has the kind that took the message which starts at each place."""
        verdicts: dict[tuple[bytes, int], bool] = {}
        for found in wording.matches(text, own.start):
            if found.start() >= own.stop or len(verdicts) >= _MOST_TRIES:
                return
            if taken.get(found.start(), kind.id) == kind.id:
                key = wording.key(text, found), found.start() // _AROUND if kind.near else 0
                if key not in verdicts:
                    verdicts[key] = self._take(kind, wording, text, found, line)
                if verdicts[key]:
                    taken[found.start()] = kind.id

    def _take(self, kind: Kind, wording: Wording, text: Text, found: re.Match[bytes], line: int) -> bool:
        values = wording.values(text, found)
        if values is None or (kind.when and not kind.when(values)):
            return False
        if kind.unless and re.search(kind.unless.encode(), text.tight[max(found.start() - _LEAD, 0) : found.start()]):
            return False
        around = text.tight[max(found.start() - _AROUND, 0) : found.end() + _AROUND].decode("latin-1")
        known, key = self.sightings[kind.id], tuple(sorted(values.values()))
        # A thread gives the traceback once, and then only the last line of the next error about the same thing.
        familiar = any(values.items() & other.values.items() for other in known.values())
        if not familiar and not all(re.search(pattern, around) for pattern in kind.near):
            return False
        if key not in known or known[key].is_source:
            start, end = text.span(*found.span())
            line += text.spaced.count(b"\n", 0, start)
            model = _model(text.spaced[max(start - _AROUND // 2, 0) : start])
            known[key] = Sighting(values, line, _quote(text.spaced, start, end), around, model)
        return True
