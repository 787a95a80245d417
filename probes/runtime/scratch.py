"""A folder for files that live no longer than this process."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache


@lru_cache(maxsize=None)
def folder() -> str:
    """A worker's temporary folder lies inside its pool's, which removes it also after a kill."""
    path = tempfile.mkdtemp(prefix=f"optdoctor-{os.getpid()}-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


@contextmanager
def as_working_folder() -> Iterator[None]:
    """For a library that writes files wherever it is called."""
    before = os.getcwd()
    os.chdir(folder())
    try:
        yield
    finally:
        os.chdir(before)
