"""A log of any size and encoding, as overlapping pieces of UTF-8."""

import json
import os
import sys
from codecs import getincrementaldecoder
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import BinaryIO, NamedTuple

from doctor import files
from matrix.errors import UsageError

LIMIT = 256 * 2**20
BLOCK = 2**18
#: A message that starts in a piece's own part has this much of its surroundings on each side.
MARGIN = 2**12
_PACKED = {b"\x1f\x8b\x08": "gzip", b"PK\x03\x04": "zip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class Piece(NamedTuple):
    before: bytes
    own: bytes
    after: bytes
    #: The number of the line on which ``before`` starts.
    line: int


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} is over the limit of {LIMIT >> 20} MB for a log. Give the part around the error.")


def _blocks(stream: BinaryIO, name: str) -> Iterator[bytes]:
    while block := stream.read(BLOCK):
        if packing := stream.tell() <= BLOCK and next(filter(block.startswith, _PACKED), None):
            raise UsageError(f"{name} is a {_PACKED[packing]} archive. Unpack it, and give the log itself.")
        yield block


def _measured(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """A pipe has no size, so it is copied aside first: one over the limit is refused before any work is done."""
    if stream.seekable() and (size := os.fstat(stream.fileno()).st_size):
        if size > LIMIT:
            raise _too_large(name)
        yield from _blocks(stream, name)
        return
    from tempfile import SpooledTemporaryFile

    with SpooledTemporaryFile(16 * BLOCK) as copy:
        while block := stream.read(BLOCK):
            if copy.tell() + len(block) > LIMIT:
                raise _too_large(name)
            copy.write(block)
        copy.seek(0)
        yield from _blocks(copy, name)  # type: ignore[arg-type]


def _stored(path: str) -> Iterator[bytes]:
    name = "standard input" if path == "-" else path
    if path == "-" and sys.stdin is None:
        raise UsageError("cannot read standard input: it is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            yield from _measured(stream, name)
    except OSError as error:
        raise files.unreadable(name, error) from None


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Bytes that are not UTF-8 stay until a line is quoted. Dropping zeros reads UTF-16 that was appended."""
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    decoder = (
        None if encoding.startswith("utf-8") or first[:2] == b"\0\0" else getincrementaldecoder(encoding)("replace")
    )
    for block in chain([first], blocks):
        yield (decoder.decode(block).encode(errors="replace") if decoder else block).replace(b"\0", b"")


def _cut(text: bytes) -> int:
    """Where a piece's own part ends: at the end of a line, if one is near."""
    most = len(text) - MARGIN
    return text.rfind(b"\n", most - MARGIN, most) + 1 or most


def pieces(path: str) -> Iterator[Piece]:
    before, waiting, line = b"", b"", 1
    for block in _as_utf8(_stored(path)):
        waiting += block
        if len(waiting) >= BLOCK:
            end = _cut(waiting)
            own, waiting = waiting[:end], waiting[end:]
            yield Piece(before, own, waiting, line)
            line += before.count(b"\n") + own.count(b"\n", 0, -MARGIN)
            before = own[-MARGIN:]
    yield Piece(before, waiting, b"", line)
