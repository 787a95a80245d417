"""One pass over a log, which keeps the first line that shows each distinct thing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

from doctor.diagnosis.logs import cleaning, clues, resemblance, tracebacks
from doctor.diagnosis.logs.kind import Depth, Kind, step_of
from doctor.diagnosis.logs.reading import Piece
from doctor.diagnosis.logs.sightings import Sighting, Values
from doctor.diagnosis.logs.tracebacks import Traceback
from doctor.diagnosis.logs.wordings import Text, Wording, flowing
from doctor.privacy import scrubber, without_any_home

#: Bounds on the work and the memory for a log that is nothing but errors.
_MOST_SIGHTINGS = 200
_MOST_TRIES = 400
_AROUND = 2000
_LEAD, _TAIL = 160, 200
_BREAK = re.compile(rb"(?<!%b)[\n\r]" % cleaning.GLUE)
#: Whatever step they end, they say their own cause.
_UNRELATED = re.compile(
    r"Interrupt|Exit$|OutOfMemory|MemoryError|FileNotFound|FileExists|Permission|Directory|NoSuchFile|Connection|HTTP|"
    r"Timeout|Repo\w*Error|^(Name|Syntax|Indentation|OS|ModuleNotFound)Error|BdbQuit"
)
_NO_FILE = re.compile(r"No such file|(file|path).*does not exist")
_wording = cache(Wording)


def _quote(text: bytes, start: int, end: int) -> str:
    """The message's line. It is cut only between words, or half of a token would pass the scrubber."""
    *earlier, lead = _BREAK.split(text[max(start - _LEAD, 0) : start])
    tail, *later = _BREAK.split(text[end : end + _TAIL])
    lead = lead if earlier or start <= _LEAD else b"..." + lead[len(lead.partition(b" ")[0]) :]
    tail = tail if later or end + _TAIL >= len(text) else tail.rpartition(b" ")[0] + b" ..."
    return without_any_home(scrubber()(" ".join(flowing(lead + text[start:end] + tail).split())))


def _model(before: bytes) -> str:
    """ONNX Runtime names the file earlier in the same message."""
    message = flowing(before).rpartition("[ONNXRuntimeError]")[2]
    found = re.search(r"Load\s+model\s+from\s(?:.*?[/\\])?\s*(\w[\w.-]*\.onnx)\s+failed", message)
    return found[1] if found else ""


class _SearchedPiece:
    """The piece that is being searched."""

    def __init__(self, text: Text, own: range, line: int) -> None:
        self.text, self.own, self._line = text, own, line
        #: The kind that took the message which starts at each place.
        self.taken: dict[int, str] = {}

    @cached_property
    def tracebacks(self) -> list[Traceback]:
        return tracebacks.find(self.text)

    def may_show(self, steps: Iterable[Kind]) -> bool:
        """A quick test, since reading every frame of a long log is slow."""
        folded = self.text.tight.replace(b"/", b"")
        paths = (part.partition(":")[0] for step in steps for part in step.step_frames)
        return any(path.replace("/", "").encode() in folded for path in paths)

    def traceback_at(self, place: int) -> Traceback | None:
        return next((one for one in self.tracebacks if one.start <= place < one.end), None)

    def is_shown_code(self, traceback: Traceback, start: int, end: int) -> bool:
        """A frame's source names errors that were never raised."""
        line_start = self.text.spaced.rfind(b"\n", 0, start) + 1
        return bool(traceback.error) and end < traceback.raised and self.text.spaced.startswith(b"   ", line_start)

    def around(self, start: int, end: int) -> str:
        return cleaning.squeezed(self.text.spaced[max(start - _AROUND, 0) : end + _AROUND]).decode("latin-1")

    def sighting(self, values: Values, start: int, end: int, around: str, traceback: Traceback | None) -> Sighting:
        spaced = self.text.spaced
        model = _model(spaced[max(start - _AROUND // 2, 0) : start])
        line = self._line + spaced.count(b"\n", 0, start)
        return Sighting(values, line, _quote(spaced, start, end), around, model, traceback.frames if traceback else ())


class Scan:
    def __init__(self, kinds: Sequence[Kind]) -> None:
        self._kinds = kinds
        self._steps = [kind for kind in kinds if kind.step_frames]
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
        is_whole_log = not (piece.before or piece.after)
        likely = self._wordings if is_whole_log else self._likely(vocabulary)
        if not likely and b"py" not in vocabulary:
            return
        text = Text(cleaning.bare(plain))
        before, after = (len(Text(cleaning.bare(cleaning.plain(part))).tight) for part in (piece.before, piece.after))
        # The own parts overlap a little, since a cut prefix or colour code changes the margins' lengths.
        start, end = before * 3 // 4, len(text.tight) - after * 3 // 4
        searched = _SearchedPiece(text, range(start, end), piece.line)
        for kind, wording in likely:
            if len(self.sightings[kind.id]) < _MOST_SIGHTINGS:
                self._search(kind, wording, searched)
        unseen = (step for step in self._steps if not self.sightings[step.id])
        for traceback in searched.tracebacks if searched.may_show(unseen) else ():
            if traceback.error or not piece.after:  # else its end is in the next piece
                self._note_step(traceback, searched)
        if is_whole_log and not any(self.sightings[kind.id] for kind in self._kinds if kind.depth < Depth.STEP):
            self._take_closest(searched)

    def _take_closest(self, searched: _SearchedPiece) -> None:
        if closest := resemblance.closest(searched.text.spaced, self._kinds):
            kind, start, end = closest
            sighting = searched.sighting({}, start, end, searched.around(start, end), searched.traceback_at(start))
            self.sightings[kind.id][()] = sighting._replace(is_exact=False)

    def _note_step(self, traceback: Traceback, searched: _SearchedPiece) -> None:
        """Note the step in which an error was raised, for the case that no wording matches."""
        step = step_of(traceback.frames, self._steps)
        if step and not self.sightings[step.id] and not _UNRELATED.search(traceback.error):
            start, end = traceback.raised, traceback.raised + len(traceback.error)
            sighting = searched.sighting({}, start, end, searched.around(start, end), traceback)
            if not _NO_FILE.search(sighting.text):
                self.sightings[step.id][()] = sighting

    def _likely(self, vocabulary: set[bytes]) -> list[tuple[Kind, Wording]]:
        """Most pieces of a long log lack the words of every message, and need no closer look."""
        listing = b" ".join(vocabulary)
        has = cache(lambda choices: any(word in listing for word in choices.encode().split(b"|")))
        return [
            (kind, wording)
            for kind, wording in self._wordings
            if (self.sightings[kind.id] or all(map(has, kind.wordings[wording.template].near[:1])))
            and wording.may_be_in(vocabulary, listing)
        ]

    def _search(self, kind: Kind, wording: Wording, searched: _SearchedPiece) -> None:
        verdicts: dict[tuple[bytes, int], bool] = {}
        conditions = kind.wordings[wording.template]
        depends_on_place = conditions.near or conditions.frames
        for found in wording.matches(searched.text, searched.own.start):
            if found.start() >= searched.own.stop or len(verdicts) >= _MOST_TRIES:
                return
            if searched.taken.get(found.start(), kind.id) == kind.id:
                key = wording.key(searched.text, found), found.start() // _AROUND if depends_on_place else 0
                if key not in verdicts:
                    verdicts[key] = self._take(kind, wording, found, searched)
                if verdicts[key]:
                    searched.taken[found.start()] = kind.id

    def _take(self, kind: Kind, wording: Wording, found: re.Match[bytes], searched: _SearchedPiece) -> bool:
        text, conditions = searched.text, kind.wordings[wording.template]
        values = wording.values(text, found)
        if values is None or not conditions.match_values(values) or (kind.rules.when and not kind.rules.when(values)):
            return False
        if kind.unless and re.search(kind.unless.encode(), text.tight[max(found.start() - _LEAD, 0) : found.start()]):
            return False
        around = text.tight[max(found.start() - _AROUND, 0) : found.end() + _AROUND].decode("latin-1")
        known, key = self.sightings[kind.id], tuple(sorted(values.values()))
        if key in known and known[key].frames and not known[key].is_source:
            return True
        start, end = text.span(*found.span())
        traceback = searched.traceback_at(start)
        if traceback and searched.is_shown_code(traceback, start, end) and not wording.template.startswith("assert"):
            return False
        # A thread gives the traceback once, and then only the last line of the next error about the same thing.
        familiar = any(values.items() & other.values.items() for other in known.values())
        if not (
            familiar
            or (conditions.match_near(around) and conditions.match_frames(traceback.frames if traceback else ()))
        ):
            return False
        if kind.depth == Depth.STEP and traceback and step_of(traceback.frames, self._steps):
            return False
        if key not in known or known[key].is_source or (traceback and not known[key].frames):
            known[key] = searched.sighting(values, start, end, around, traceback)
        return True
