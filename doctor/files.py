"""Read text however it was saved, and write files whole or not at all."""

from __future__ import annotations

import codecs
import os
from contextlib import suppress

from matrix.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:4]:
        encoding = "utf-16-le" if data.index(b"\0") % 2 else "utf-16-be"
    return encoding


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a mark; failing those, Windows' Western code page."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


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


def same_file(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _partial(path: str) -> str:
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, f".{name[:100]}.{os.getpid()}.partial")


def ensure_writable(path: str, inputs: tuple[str, ...] = ()) -> None:
    """Say now, and not after the work, that the result cannot be saved."""
    if clash := next((given for given in inputs if same_file(path, given)), None):
        raise UsageError(f"cannot write {path}: that would overwrite the input {clash}")
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not os.path.exists(os.path.dirname(path) or "."):
        raise UsageError(f"cannot write {path}: the folder {os.path.dirname(path)} does not exist")
    try:
        open(_partial(path), "wb").close()
        os.unlink(_partial(path))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_text(path: str, text: str) -> None:
    try:
        with open(_partial(path), "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
        os.replace(_partial(path), os.path.realpath(path))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(_partial(path))
