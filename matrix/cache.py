"""Remember results under a key made of all that can change them.

A file is replaced whole, so a reader never sees half of one. Two runs that
write at once can lose each other's additions, which costs only time. A file that fails its
checksum, or a folder that cannot be written, is as good as an empty cache.
"""

import json
import os
import time
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any

from matrix.machine import Machine
from matrix.stack import PROBES, Stack
from probes import plugins
from probes.backends import BACKENDS

_COMMON_VARIABLES = (
    "LD_",
    "DYLD_",
    "OMP_",
    "KMP_",
    "GOMP_",
    "OPENBLAS",
    "NPY_",
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONOPTIMIZE",
)
KEPT_SECONDS = 30 * 24 * 3600


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=12).hexdigest()


@cache
def code_key() -> str:
    """Stands for the probes' own code, and that of the backends which packages add."""
    digest, added = blake2b(digest_size=12), map(plugins.folder_of, plugins.backends().values())
    for folder, subfolders, files in (step for top in (PROBES, *added) for step in os.walk(top)):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def stack_key(stack: Stack, machine: Machine) -> str:
    prefixes = (*_COMMON_VARIABLES, *(prefix for backend in BACKENDS.values() for prefix in backend.variables))
    variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    return _digest(json.dumps([code_key(), stack, machine, variables]).encode())


def folder() -> str:
    if moved := os.environ.get("DOCTOR_CACHE_DIR"):
        return moved
    from platformdirs import user_cache_dir

    return user_cache_dir("optdoctor", appauthor=False)


class CacheFile:
    """A dictionary of JSON values that outlives the run. Without a name it lives in memory only."""

    def __init__(self, name: str | None) -> None:
        self._path = name and os.path.join(folder(), f"{name}.shelf")
        self.stored = self._read()
        self.added: dict[str, Any] = {}

    def _read(self) -> dict[str, Any]:
        if self._path:
            with suppress(OSError), open(self._path, "rb") as file:
                checksum, _, body = file.read().partition(b"\n")
                if checksum == _digest(body).encode():
                    return dict(json.loads(body))
        return {}

    def get(self, key: str) -> Any:
        return self.added.get(key) or self.stored.get(key)

    def save(self) -> None:
        if not self._path or not self.added:
            return
        from matrix import atomic

        body = json.dumps({**self._read(), **self.added}, separators=(",", ":")).encode()
        with suppress(OSError):
            os.makedirs(folder(), exist_ok=True)
            atomic.write_bytes(self._path, _digest(body).encode() + b"\n" + body)
            for entry in os.scandir(folder()):
                if entry.name.endswith(".shelf") and time.time() - entry.stat().st_mtime > KEPT_SECONDS:
                    os.unlink(entry.path)
