"""Python's tracebacks in a log, as Python, IPython, pytest and Rich print them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from doctor.diagnosis.logs.wordings import Text, flowing

#: In squeezed text, where a line break inside a frame does no harm. The groups are line numbers.
_FRAME = re.compile(
    rb"\.py(?:,line(\d{1,6})|:(\d{1,6})(?:,?in|:in|:(?![a-z]{0,30}warning|\d))|in(?=[<\w]{1,80}\())"
    rb"|cellin\[\d{1,6}\],line(\d{1,6})|<ipython-input-[\w-]{1,40}?(?:,line(\d{1,6})|in)"
)
_QUOTED_PATH = re.compile(r'File\s+"([^"]*)$')
#: Rich breaks a long path anywhere.
_BARE_PATH = re.compile(r"(?:(?<=\n) *\S*[/\\]\S* *\n *(?![/\\~]|\w:|File\b))?\S*$")
_FUNCTION = re.compile(r"[\s,:]*(?:in\s+)?(?:\w+\.)*([\w<>]+)")
_ARROW = re.compile(r"^-{1,6}> +(\d+)", re.MULTILINE)
_RAISED = re.compile(
    rb"(?:^|(?<=\r))[ \t]*((?:[a-z_]\w{0,60}\.){1,9}[A-Z]\w{1,60}(?=:)"
    rb"|(?:\w{1,60}\.){0,9}(?:[A-Z]\w{0,60}?)?(?:Error|Exception|Interrupt|Exit|Failure|Failed|Unsupported|Iteration)"
    rb"|Fail|NotImplemented|Invalid[A-Z]\w{3,20})(?::|[ \t]*$)",
    re.MULTILINE,
)
#: After a line that ends in a colon, an error is the one that the message wraps.
_ANOTHER_ERROR = re.compile(rb"[^:\s]\s*\n(?=[\w.]{0,80}Error: )")
_HEADER = re.compile(rb"Traceback\s+\(most\s+recent")
_INSTALLED = re.compile(r"(?:site|dist)-?packages/")
_NOT_THE_USERS = re.compile(r"(?i)-?packages/|/lib/python\d|/python\d*/lib/|/envs/[^/]+/lib/|^<|/torchinductor_")
_LONGEST_PATH = 400
#: A frame with its code, or the part of a message that belongs to its traceback, is no longer.
_REACH = 2500


class Frame(NamedTuple):
    #: With slashes.
    path: str
    #: 0 if the traceback does not give it.
    line: int
    function: str

    @property
    def name(self) -> str:
        """As the catalogue names it. An installed file is named from its package on, so no folder above can match."""
        return f"/{_INSTALLED.split(self.path)[-1].lstrip('/')}:{self.function}"


class Traceback(NamedTuple):
    #: The outermost first.
    frames: Sequence[Frame]
    #: The exception's class, or nothing if the paste ends before it.
    error: str
    #: Places in the text: the first frame, the exception, and the end of what may be its message.
    start: int
    raised: int
    end: int


def has_frame(frames: Iterable[Frame], parts: Sequence[str]) -> bool:
    return any(part in frame.name for frame in frames for part in parts)


def users_frames(frames: Sequence[Frame], libraries: Sequence[str]) -> list[Frame]:
    """The innermost first. ``libraries`` tells a library that runs from its checkout."""
    own = (frame for frame in reversed(frames) if frame.line and not _NOT_THE_USERS.search(frame.path))
    return list(dict.fromkeys(frame for frame in own if not has_frame([frame], libraries)))


def _path(before: bytes) -> str:
    text = flowing(before).replace("\r", "\n")
    path = (_QUOTED_PATH.findall(text) or _BARE_PATH.findall(text))[0]
    return re.sub(r"[\\/]+", "/", re.sub(r"\s*\n\s*", "", path)).strip(" '`\"")


def _frames(text: Text) -> Iterator[tuple[int, Frame]]:
    last = 0
    for found in _FRAME.finditer(text.tight):
        is_file = found[0].startswith(b".py")
        start = text.place(found.start())
        end = text.place(found.end(found.lastindex) - 1 if found.lastindex else found.end() - 1) + 1
        after = flowing(text.spaced[end : end + _REACH // 2])
        arrow, function = _ARROW.search(after), _FUNCTION.match(after)
        line = int(found[found.lastindex] if found.lastindex else arrow[1] if arrow else 0)
        path = f"{_path(text.spaced[max(start - _LONGEST_PATH, last) : start])}.py" if is_file else "notebook cell"
        yield start, Frame(path, line, function[1] if function else "")
        last = end


def find(text: Text) -> list[Traceback]:
    waiting = deque(_frames(text))
    found: list[Traceback] = []
    frames: list[Frame] = []
    while waiting:
        place, frame = waiting.popleft()
        if not frames:
            start = place
        frames.append(frame)
        following = waiting[0][0] if waiting else len(text.spaced) + _REACH
        header = _HEADER.search(text.spaced, place, min(following, place + _REACH))
        stop = header.start() if header else following
        raised = _RAISED.search(text.spaced, place, min(stop, place + _REACH))
        at, error = (raised.start(1), raised[1].decode()) if raised else (place, "")
        if error and waiting and waiting[0][1].function == error.rpartition(".")[2]:
            frames.append(waiting.popleft()[1]._replace(function=""))  # pytest gives the last frame after the message
        if raised or header or following - place > _REACH:
            # With no error after it, file.py:12 may be a logger's prefix.
            if raised or _HEADER.search(text.spaced, max(start - _LONGEST_PATH, 0), start):
                end = min(stop, at + _REACH)
                another = raised and _ANOTHER_ERROR.search(text.spaced, raised.end(), end)
                found.append(Traceback(frames, error, start, at, another.end() if another else end))
            frames = []
    return found
