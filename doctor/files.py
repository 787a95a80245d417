"""Read text however it was saved, and write files whole or not at all."""

import codecs
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from matrix.errors import UsageError

_START_BYTES = 4 << 20


def _encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a mark, or else Windows' Western code page."""
    from bs4.dammit import UnicodeDammit

    if not data.strip(codecs.BOM_UTF8 + codecs.BOM_UTF16):  # for empty text, it would log that decoding failed
        return json.detect_encoding(data)
    return UnicodeDammit(data, [json.detect_encoding(data), "cp1252", "latin-1"]).original_encoding or "utf-8"


def decode(data: bytes) -> str:
    return data.decode(_encoding_of(data), "replace")


def unreadable(path: str, error: OSError) -> UsageError:
    return UsageError(f"cannot read {path}: {'it is a folder' if os.path.isdir(path) else error.strerror}")


def read_bytes(path: str, limit: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(limit)
    except OSError as error:
        raise unreadable(path, error) from None


def read_text(path: str) -> str:
    return decode(read_bytes(path))


def encoding_of_file(path: str) -> str:
    """Its start decides."""
    start = read_bytes(path, _START_BYTES)
    is_whole = len(start) < _START_BYTES or b"\0" in start
    return _encoding_of(start if is_whole else start.rstrip(bytes(range(128, 256))))  # not inside a character


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """For a file that may not fit into memory."""
    encoding = encoding_of_file(path)
    try:
        with open(path, encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise UsageError(
            f"cannot read {path}: it begins in {encoding}, and goes on otherwise. Save it as UTF-8."
        ) from None


def whole_paths(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Of files that must be there."""
    found = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    for path in found:
        read_bytes(path, 1)
    return found


def same_file(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


@contextmanager
def writing(path: str) -> Iterator[None]:
    """A full disk, or a place that may not be written, is for the user to put right."""
    try:
        yield
    except InterruptedError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}.") from None


def ensure_writable(path: str, inputs: tuple[str, ...] = ()) -> None:
    """Say now, and not after the work, that the result cannot be saved."""
    if clash := next((given for given in inputs if same_file(path, given)), None):
        raise UsageError(f"cannot write {path}: that would overwrite the input {clash}")
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not os.path.exists(os.path.dirname(path) or "."):
        raise UsageError(f"cannot write {path}: the folder {os.path.dirname(path)} does not exist")
    from matrix.atomic import Draft

    with writing(path):
        Draft(os.path.realpath(path)).close()


def write_text(path: str, text: str) -> None:
    from matrix import atomic

    with writing(path):
        atomic.write_bytes(path, text.encode(errors="backslashreplace"))


def parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)
