"""Python's tracebacks in a log, as Python, IPython, pytest and Rich print them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from doctor.diagnosis.logs.cleaning import GLUE
from doctor.diagnosis.logs.wordings import Text, flowing

#: In squeezed text, where a line break inside a frame does no harm. The groups are line numbers.
_FRAME = re.compile(
    rb"\.py(?:,line(\d{1,6})|:(\d{1,6})(?:,?in|:in|:(?![a-z]{0,30}warning|\d))|in(?=[<\w]{1,80}\())"
    rb"|cellin\[\d{1,6}\],line(\d{1,6})|<ipython-input-[\w-]{1,40}?(?:,line(\d{1,6})|in)"
)
_QUOTED_PATH = re.compile(r'File\s+"([^"]*)$')
#: Rich breaks a long path anywhere.
_BARE_PATH = re.compile(r"(?:(?<=\n) *(?!\S*:\d)\S*[/\\]\S* *\n){0,4} *\S*$")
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
_CHAINED = re.compile(rb"was the direct cause|During handling")
_HEADER = re.compile(rb"Traceback\s+\(most\s+recent")
_INSTALLED = re.compile(r"(?:site|dist)-?packages/")
_NOT_THE_USERS = re.compile(r"(?i)-?packages/|/lib/python\d|/python\d*/lib/|/envs/[^/]+/lib/|^<|/torchinductor_")
_LONGEST_PATH = 400
#: A frame with its code, or the part of a message that belongs to its traceback, is no longer.
_REACH = 2500
_LONGEST_FUNCTION = 30000


class Frame(NamedTuple):
    #: With slashes.
    path: str
    #: 0 if the traceback does not give it.
    line: int
    function: str
    #: The folder of the user's script.
    project: str = ""

    @property
    def is_users(self) -> bool:
        return bool(self.line) and not _NOT_THE_USERS.search(self.path)

    @property
    def name(self) -> str:
        """As the catalogue names it. It starts at the package or the project, so no folder above can match."""
        return f"/{_INSTALLED.split(self.path)[-1].removeprefix(self.project).lstrip('/')}:{self.function}"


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
    own = (frame for frame in reversed(frames) if frame.is_users)
    return list({(one.path, one.line): one for one in own if not has_frame([one], libraries)}.values())


def _path(before: bytes) -> str:
    text = flowing(before.replace(GLUE, b"")).replace("\r", "\n")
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


def _in_project(frames: Sequence[Frame]) -> list[Frame]:
    is_shortened = frames[0].path.startswith(("...", "…"))  # by hand, and most often at site-packages
    project = frames[0].path.rpartition("/")[0] if frames[0].is_users and not is_shortened else ""
    return [frame._replace(project=project) for frame in frames]


def _runs(text: Text) -> Iterator[Traceback]:
    """Each run of frames, up to an error or a new traceback."""
    waiting = deque(_frames(text))
    frames: list[Frame] = []
    while waiting:
        place, frame = waiting.popleft()
        if not frames:
            start = place
        frames.append(frame)
        is_pytests = text.spaced.find(b"_ _ _ _", place, place + _REACH) >= 0  # it prints whole functions
        limit = place + (_LONGEST_FUNCTION if is_pytests else _REACH)
        following = waiting[0][0] if waiting else limit + 1
        header = _HEADER.search(text.spaced, place, min(following, limit))
        stop = header.start() if header else following
        raised = _RAISED.search(text.spaced, place, min(stop, limit))
        at, error = (raised.start(1), raised[1].decode()) if raised else (place, "")
        if error and waiting and waiting[0][1].function == error.rpartition(".")[2]:
            frames.append(waiting.popleft()[1]._replace(function=""))  # pytest gives the last frame after the message
        if raised or header or following > limit:
            end = min(stop, at + _REACH)
            another = raised and _ANOTHER_ERROR.search(text.spaced, raised.end(), end)
            yield Traceback(frames, error, start, at, another.end() if another else end)
            frames = []


def find(text: Text) -> list[Traceback]:
    found: list[Traceback] = []
    for run in _runs(text):
        lead = text.spaced[max(run.start - _LONGEST_PATH, 0) : run.start]
        since = text.spaced[max(found[-1].raised, run.start - _REACH) : run.raised] if found else b""
        if b"from user code" in since and not _HEADER.search(since):  # the lines that Dynamo was tracing
            found[-1] = found[-1]._replace(frames=[*found[-1].frames, *run.frames])
        elif run.error or _HEADER.search(lead):  # with neither, file.py:12 is a logger's prefix
            if found and _CHAINED.search(lead):  # the first of a chain starts only where it was caught
                found[-1] = found[-1]._replace(frames=[*run.frames, *found[-1].frames])
            found.append(run)
    return [one._replace(frames=_in_project(one.frames)) for one in found]
