"""A temporary folder that the next run clears if this one is killed."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import TypeVar

from filelock import BaseFileLock, FileLock

_Self = TypeVar("_Self")
#: The owner makes this file once it holds the lock. A folder without it is still being set up.
_LOCKED = "locked"


def _lock_of(folder: str) -> BaseFileLock:
    """The system releases it when its process ends."""
    return FileLock(os.path.join(folder, "in-use"), timeout=0, thread_local=False)


def _clear_abandoned(parent: str, prefix: str) -> None:
    with suppress(OSError):
        for entry in os.scandir(parent):
            is_ours = entry.name.startswith(prefix) and not entry.is_symlink()
            if is_ours and os.path.exists(os.path.join(entry, _LOCKED)):
                with suppress(OSError, NotImplementedError):
                    # If its owner has just emptied it, taking the lock left a new file in it.
                    with _lock_of(entry.path), suppress(FileNotFoundError):
                        os.unlink(os.path.join(entry, _LOCKED))
                    shutil.rmtree(entry.path, ignore_errors=True)


class TempDir:
    def __init__(self, parent: str | None = None, prefix: str = "optdoctor-run-") -> None:
        # On Windows, a file that is moved out of a private folder stays closed to other users.
        mode = 0o777 if parent and sys.platform == "win32" else 0o700
        parent = parent or tempfile.gettempdir()
        _clear_abandoned(parent, prefix)
        self.path = os.path.join(parent, prefix + os.urandom(6).hex())
        os.mkdir(self.path, mode)
        self._lock = _lock_of(self.path)
        with suppress(OSError, NotImplementedError):  # on a file system without locks, only its owner removes it
            self._lock.acquire()
            open(os.path.join(self.path, _LOCKED), "wb").close()

    def subfolder(self) -> str:
        """A new, empty one."""
        path = os.path.join(self.path, os.urandom(6).hex())
        os.mkdir(path)
        return path

    def close(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
