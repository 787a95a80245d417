"""Take off what terminals, loggers, trackers and mail put on a message. The count of newlines never changes."""

import re
from html import unescape

#: Ends a line that a terminal broke at its edge, maybe inside a word.
GLUE = b"\x01"
#: What pasting adds, drops or changes. Wordings are compared without it.
NOISE = b" \t\n\r\f\v'\"`\\*>|" + GLUE
_LOWER = bytes(range(256)).lower()
_LETTERS = bytes(byte if bytes([byte]).isalpha() else 32 for byte in _LOWER)
#: 82 is 80 in a quoted reply.
_USUAL_WIDTHS = (80, 82, 100, 120)

_COLOUR = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_SPELLED_ESCAPES = (b"\\u001b[", b"\\u001B[", b"\\x1b[", b"\\033[", b"#033[", b"^[[", "␛[".encode(), "←[".encode())
_BARE_COLOUR = re.compile(rb"\[(?:\d\d?(?:;\d{1,3}){0,6})m")
_TYPOGRAPHY = re.compile(rb"\xe2(?:\x80[\x98\x99\x9c\x9d\x8b]|[\x94\x95].)|\xc2\xa0|\xef\xbb\xbf")
_PLAIN = {
    b"\x80\x98": b"'",
    b"\x80\x99": b"'",
    b"\x80\x9c": b'"',
    b"\x80\x9d": b'"',
    b"\x80\x8b": b"",
    b"\xbb\xbf": b"",
}
_HTML = re.compile(rb"&(?:quot|apos|lt|gt|amp|nbsp|#\d{2,3}|#x2[27]);|</?(?:br|pre|code|span|div|p)\b[^<>\n]{0,200}>")
_IS_ESCAPED = re.compile(rb'\\(?:n[ "\'A-Z\\]|"|u00[0-9a-f]{2})')
_DOCKER_RECORD = re.compile(rb'\{"log": ?"(.*)\\n", ?"stream"')
_ESCAPES = {
    b"\\\\": b"\0",
    b"\\r": b"",
    b"\\n": b"\r",
    b"\\t": b" ",
    b'\\"': b'"',
    b"\\'": b"'",
    b"\\/": b"/",
    **{b"\\u%04x" % byte: bytes([byte]) for byte in b"\"'<>&=+"},
    b"\0": b"\\",
}
#: In brackets, these are part of a message.
_LIBRARY_MARK = rb"\w{1,30}Error|[CGN]PU|TRT|TensorRT|vpux-compiler|CL ext| NETWORK_NOT_READ "
_PREFIXES = (
    rb"[>|]|#(?= )",  # quotes, comments, and the frames of exception groups
    rb"[^\t\n\r]{1,60}\t[^\t\n\r]{1,60}\t(?=\d{4}-)",  # the job and step of GitHub Actions
    rb"E(?=  )",  # pytest
    rb"\[?\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d[\d:.,]*(?:Z|[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP])?(?: -)?",
    rb"[A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d \S+ \S+:",  # syslog
    rb"(?:[EWI]\d{4} |\d\d-\d\d )?\d\d:\d\d:\d\d[\d.,]*(?: \d+)?(?: [\w/.]+:\d+\])?",
    rb"(?:##)?\[(?!(?:%b)\])[\w .:,/+=-]{1,48}\](?!:\()(?:<std\w+>)?:?" % _LIBRARY_MARK,  # ranks, levels and threads
    rb"\([\w .:-]{0,40}pid=\d+[^)\n]{0,40}\)",  # Ray and vLLM
    rb"[\w.-]{1,40} +\|(?= )",  # docker compose
    rb"#\d+ \d+\.\d+",  # docker build
    rb"\d{1,3}:(?= )|\d{1,7}\t",  # srun, and numbered lines
    rb"(?:[\w.]{1,60} - )?(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL)(?::[\w.]{1,60}:|(?: -(?: [\w.]{1,60} -)?)?(?= ))",
    rb"[\w.]{1,60}:[\w<>]{1,60}:\d+ -",  # loguru
)
_PREFIX = re.compile(rb"([\n\r])(?:[ \t]{0,40}(?!\s)(?:" + b"|".join(_PREFIXES) + rb")){1,12} ?")


def _unescaped(line: bytes) -> bytes:
    """A traceback inside a JSON string. Its line breaks become returns, which do not count as lines of the file."""
    if _IS_ESCAPED.search(line):
        line = record[1] if (record := _DOCKER_RECORD.match(line)) else line
        for spelled, meant in _ESCAPES.items():
            line = line.replace(spelled, meant)
    return line


def _without_html(found: re.Match[bytes]) -> bytes:
    if found[0].startswith(b"<"):
        return b"\r" if found[0].startswith(b"<br") else b""
    return unescape(found[0].decode()).replace("\n", "\r").replace("\xa0", " ").encode()


def plain(text: bytes) -> bytes:
    """Without colours, escapes, entities and typography."""
    if b"[" in text:
        for spelled in _SPELLED_ESCAPES:
            text = text.replace(spelled, b"\x1b[")
        text = _BARE_COLOUR.sub(b"", _COLOUR.sub(b"", text))
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r\n", b"\n")
    if b"\\" in text and _IS_ESCAPED.search(text):
        text = b"\n".join(map(_unescaped, text.split(b"\n")))
    if b"&" in text or b"<" in text:
        text = _HTML.sub(_without_html, text)
    return text if text.isascii() else _TYPOGRAPHY.sub(lambda found: _PLAIN.get(found[0][1:], b" "), text)


def _glued(text: bytes) -> bytes:
    """The longest lines were broken by a terminal if several differ in their words, or if the width is a usual one."""
    lines = text.split(b"\n")
    lengths = list(map(len, lines if text.isascii() else text.decode(errors="replace").split("\n")))
    width = max(lengths)
    full = {line.translate(_LETTERS) for line, length in zip(lines, lengths, strict=True) if length == width}
    if not 20 <= width <= 250 or (width not in _USUAL_WIDTHS and len(full) < 2):
        return text
    return b"\n".join([line + GLUE if length == width else line for line, length in zip(lines, lengths, strict=True)])


def bare(text: bytes) -> bytes:
    """Without what stands before each line's own text."""
    return _PREFIX.sub(rb"\1", b"\n" + _glued(text))[1:]


def squeezed(text: bytes) -> bytes:
    return text.translate(_LOWER, NOISE)


def words(text: bytes) -> set[bytes]:
    return set(text.translate(_LETTERS).split())
