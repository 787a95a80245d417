"""A temporary folder that the next run clears if this one is killed."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import IO

_PREFIX = "optdoctor-run-"
_LOCK = "in-use"


def _hold(path: str) -> IO[bytes]:
    """Take the lock, which the system releases when the process ends. Raises if it is held."""
    file = open(path, "ab")  # noqa: SIM115
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


def _clear_abandoned(parent: str, prefix: str) -> None:
    with suppress(OSError):
        for entry in os.scandir(parent):
            lock = os.path.join(entry.path, _LOCK)
            with suppress(OSError):
                # The owner writes to the lock once it holds it, so an empty one is being set up.
                if entry.name.startswith(prefix) and not entry.is_symlink() and os.path.getsize(lock):
                    _hold(lock).close()
                    shutil.rmtree(entry.path, ignore_errors=True)


class TempDir:
    def __init__(self, parent: str | None = None, prefix: str = _PREFIX) -> None:
        # On Windows, a file that is moved out of mkdtemp's folder stays closed to other users.
        shared = parent and sys.platform == "win32"
        parent = parent or tempfile.gettempdir()
        _clear_abandoned(parent, prefix)
        self.path = os.path.join(parent, prefix + os.urandom(6).hex())
        os.mkdir(self.path, 0o777 if shared else 0o700)
        self._lock: IO[bytes] | None = None
        with suppress(OSError):  # on a file system without locks, it is only removed by its owner
            self._lock = _hold(os.path.join(self.path, _LOCK))
            self._lock.write(b"1")
            self._lock.flush()

    def close(self) -> None:
        if self._lock:
            with suppress(OSError):
                self._lock.close()
        shutil.rmtree(self.path, ignore_errors=True)
