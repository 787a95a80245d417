"""Keep what took long to build, for the next run. No verdict is kept: whatever comes from here is verified again."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from doctor.evaluation.evaluation import size_of
from doctor.models.dataset import digest_of_call
from doctor.models.model import Model
from matrix import cache
from matrix.session import Session
from matrix.tempdir import TempDir
from probes.api import wire
from probes.api.errors import BackendError
from probes.api.models import HubModel
from probes.api.outcome import Status
from probes.api.recipes import Artifact, BuildRequest

_T = TypeVar("_T")
MOST_BYTES = 4_000_000_000
#: What is built in less time than this is not worth the room.
LEAST_SECONDS = 1.0
_RECORD, _FILES = "record.json", "files"


def _files(folder: str | Path) -> list[Path]:
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def _digest(paths: Iterable[Path], text: str = "") -> str:
    """Of these files' names and contents, and of that text."""
    digest = sha256(text.encode())
    for path in paths:
        digest.update(os.fsencode(path.name))
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _make_room(folder: Path) -> None:
    """Those that were used last stay."""
    total = 0
    entries = [entry for entry in folder.iterdir() if (entry / _RECORD).exists()]
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True):
        total += size_of(str(entry))
        if total > MOST_BYTES or time.time() - entry.stat().st_mtime > cache.KEPT_SECONDS:
            shutil.rmtree(entry, ignore_errors=True)


class BuildCache:
    """An entry that is damaged, or a folder that cannot be written, is as good as an empty cache."""

    def __init__(self, session: Session) -> None:
        self._session, self._folder = session, Path(cache.folder(), "builds")
        self._digests: dict[Model, str] = {}

    def _identity(self, model: Model) -> str:
        """Empty for a model that is code, since nothing says all that it reads."""
        if model.parent:
            if model not in self._digests:
                self._digests[model] = _digest(_files(model.folder))
            return self._digests[model]
        spec = model.spec
        is_pinned = isinstance(spec, HubModel) and model.commit and not (spec.trust or spec.recorded_arguments)
        return f"{spec!r} {model.commit}" if is_pinned else ""

    def _entry(self, model: Model, step: str, request: BuildRequest) -> Path | None:
        if not (self._session.cache_key and (identity := self._identity(model))):
            return None
        calls = [list(map(digest_of_call, group)) for group in (request.examples, request.calibration)]
        custom_ops = _digest(map(Path, self._session.settings.custom_ops))
        parts = self._session.cache_key, custom_ops, identity, step, request.inputs, calls
        return self._folder / sha256(repr(parts).encode()).hexdigest()[:32]

    def _restore(self, entry: Path, folder: str) -> Any:
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads((entry / _RECORD).read_bytes())
            shutil.copytree(entry / _FILES, folder, dirs_exist_ok=True)
            if _digest(_files(folder), json.dumps(record["result"])) == record["digest"]:
                os.utime(entry)
                result = wire.decode(record["result"])
                return (
                    result._replace(path=os.path.join(folder, result.path)) if isinstance(result, Artifact) else result
                )
        shutil.rmtree(entry, ignore_errors=True)
        shutil.rmtree(folder)
        os.mkdir(folder)
        return None

    def _store(self, entry: Path, result: object, folder: str) -> None:
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with TempDir(str(self._folder), "draft-") as temporary:
                files = Path(draft := temporary.subfolder(), _FILES)
                files.mkdir()
                if isinstance(result, Artifact):
                    if 4 * size_of(folder) > MOST_BYTES:
                        return
                    shutil.copytree(folder, files, dirs_exist_ok=True)
                    result = result._replace(path=os.path.relpath(result.path, folder))
                encoded = wire.encode(result)
                record = {"digest": _digest(_files(files), json.dumps(encoded)), "result": encoded}
                Path(draft, _RECORD).write_text(json.dumps(record))
                os.rename(draft, entry)
            _make_room(self._folder)

    def through(self, model: Model, step: str, request: BuildRequest, build: Callable[[], _T]) -> _T:
        """``step`` says all that ``build`` does to the model. That a step does not apply to it is remembered too."""
        if not (entry := self._entry(model, step, request)):
            return build()
        if (result := self._restore(entry, request.folder)) is None:
            began = time.monotonic()
            try:
                result = build()
            except BackendError as error:
                if error.status is not Status.SKIPPED:
                    raise
                result = error
            if time.monotonic() - began > LEAST_SECONDS:
                self._store(entry, result, request.folder)
        if isinstance(result, BackendError):
            raise result
        return result
