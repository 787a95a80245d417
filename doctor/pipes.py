"""Go on when the reader of a pipe has seen enough, as ``head`` does."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def unread(stream: TextIO) -> Iterator[None]:
    """Later writes go nowhere, or Python would complain when it flushes on its way out."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is how Windows says it
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
