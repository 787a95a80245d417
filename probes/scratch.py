"""A folder for files that live no longer than this process."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from functools import lru_cache


@lru_cache(maxsize=None)
def folder() -> str:
    """A worker's temporary folder lies inside its pool's, which removes it also after a kill."""
    path = tempfile.mkdtemp(prefix=f"optdoctor-{os.getpid()}-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
