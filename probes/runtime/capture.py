"""Catch what native libraries print."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress


@contextmanager
def printed() -> Iterator[io.StringIO]:
    """The buffer holds all that went to standard output and error, once the block has ended."""
    text = io.StringIO()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as file, ExitStack() as streams:
        if sys.platform == "win32":  # a console stream cannot write to a descriptor that has become a file
            streams.enter_context(redirect_stdout(text))
            streams.enter_context(redirect_stderr(text))
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        try:
            yield text
        finally:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)
            file.seek(0)
            text.write(file.read().decode(errors="replace"))
