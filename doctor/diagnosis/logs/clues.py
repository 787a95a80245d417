"""What a log says beside its errors: versions, the GPU, and the launcher."""

import re
from itertools import islice
from typing import NamedTuple

from doctor import files


class Clue(NamedTuple):
    value: str
    line: int
    text: str
    #: It is a row of a package list, and no part of a sentence.
    is_row: bool


class _Pattern(NamedTuple):
    #: It is tried only on text that has one of these words.
    words: str
    #: For lower case text. The first group is the value.
    regex: str


def _package(name: str, prefix: str = "") -> _Pattern:
    """As pip, conda, uv, ``collect_env`` and people write it. A requirement such as ``>=2.0`` is no version."""
    spelled = name.replace("-", "[-_]")
    alone = rf"(?:(?<![\w.-]{spelled})|(?<=(?<![\w-]){prefix}{spelled}))" if prefix else rf"(?<![\w.-]{spelled})"
    label = r"(?:\.__version__| version(?: \(gpu\?\))?| \(cpu\))?[\"'`*]{0,2}"
    between = r"(?:\nversion: |[ \t\n|:*]{1,60}|-| ?==? ?| in [^\n]{1,200} (?=\(\d))[\"'`(v]?"
    version = r"(\d{1,4}\.\d{1,3}(?:\.\d{1,3})?)(?![\d%])(?:\.dev\d{1,8}|a0)?(?:\+[a-z]{1,4}[\d.]{0,5})?"
    word = name.partition("-")[0]
    return _Pattern(f"{word} {prefix}{word}", f"{spelled}{alone}{label}{between}{version}")


_TORCH = _package("torch", "py")
WHEELS = tuple(f"onnxruntime{build}" for build in ("", "-gpu", "-directml", "-openvino", "-rocm", "-silicon"))
_PATTERNS = {
    "torch": _TORCH,
    **{name: _package(name) for name in ("torchvision", "numpy", "onnx", "openvino", "nncf", "coremltools", *WHEELS)},
    "cpu-build": _TORCH._replace(regex=rf"{_TORCH.regex}(?:(?<=\+cpu)| {{1,40}}(?:py[\d.]{{3,5}}_)?cpu_\w{{1,30}})"),
    "gpu": _Pattern(
        "rtx gtx tesla quadro nvidia",
        r"\b((?:rtx|gtx|tesla|quadro|nvidia) ?(?:rtx )?[a-z]{0,2}\d{1,4}[a-z]?(?: ti| super)?)(?!\w|\.\d)",
    ),
    "mac": _Pattern(
        "macos macbook darwin osx apple mps",
        r"((?<!supported on )macos|macbook|darwin|osx-(?:arm)?64|apple silicon|device_type 'mps')",
    ),
    "torch-cuda": _Pattern(
        "torch pytorch", r"(?:torch(?<!for torch)\W[^\n+]{0,40}\+cu|cuda used to build pytorch: )(1[0-3])\.?\d\b"
    ),
    "driver": _Pattern("driver", r"driver version: {0,3}(\d{3})\.\d"),
    "python": _Pattern("python", r"python ?(3\.\d\d?)\b"),
    "accelerate": _Pattern("accelerate mixed", r"(accelerate\b|mixed.precision)"),
}
#: Lines that name a release which is not, or no longer, installed.
_NOT_INSTALLED = re.compile(rb"uninstall|found existing|requires|has requirement")
_ONLY_ASKED_FOR = re.compile(rb"install |collecting|downloading|using cached")
_ROW_END = re.compile(rb"[ \t|`]{0,80}(?:[\n\r\"]|$|pypi_|py3)")
_MOST_TRIES = 20


def _clue(name: str, text: bytes, lowered: bytes, line: int) -> Clue | None:
    for found in islice(re.finditer(_PATTERNS[name].regex.encode(), lowered), _MOST_TRIES):
        start = max(text.rfind(b"\n", 0, found.start()) + 1, found.start() - 80)
        lead = lowered[start : found.start()]
        if not _NOT_INSTALLED.search(lead) and not (name in WHEELS and _ONLY_ASKED_FOR.search(lead)):
            value = files.decode(text[slice(*found.span(1))])
            shown = files.decode(text[found.start() - 2 * lowered.endswith(b"py", 0, found.start()) : found.end()])
            is_row = bool(_ROW_END.match(lowered, found.end()))
            return Clue(value, line + text.count(b"\n", 0, found.start()), " ".join(shown.split()), is_row)
    return None


def gather(found: dict[str, Clue], text: bytes, vocabulary: set[bytes], line: int) -> None:
    """Add to ``found`` the first mention of each thing that it lacks."""
    lowered = text.lower()
    for name, (words, _) in _PATTERNS.items():
        wanted = name not in found and not vocabulary.isdisjoint(words.encode().split())
        if wanted and (clue := _clue(name, text, lowered, line)):
            found[name] = clue
