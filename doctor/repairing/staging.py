"""Drafts are written beside the output, and the last is moved in when it is whole and verified."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress

from doctor import files
from matrix.errors import UsageError
from matrix.tempdir import TempDir


class Staging:
    """``inputs`` are the files of the original, which are never touched."""

    def __init__(self, output: str, inputs: Sequence[str]) -> None:
        files.ensure_writable(output, tuple(inputs))
        self._output = output
        self._folder, self._name = os.path.split(os.path.abspath(output))
        self._inputs = inputs
        self._temp = TempDir(self._folder, ".optdoctor-draft-")
        self._drafts = 0
        # An earlier output still needs its weights until the new model has taken its place.
        taken = os.path.lexists(f"{output}.data")
        self.data_name = f"{self._name}.{os.urandom(4).hex()}.data" if taken else f"{self._name}.data"

    def draft(self) -> str:
        self._drafts += 1
        folder = os.path.join(self._temp.path, str(self._drafts))
        os.mkdir(folder)
        return os.path.join(folder, "model.onnx")

    def discard(self, draft: str) -> None:
        if draft.startswith(self._temp.path):
            shutil.rmtree(os.path.dirname(draft), ignore_errors=True)

    def _earlier_weights(self) -> list[str]:
        """The files of weights that an earlier repair wrote for this output, and that it still names."""
        ours = re.compile(rf"{re.escape(self._name)}(\.[0-9a-f]{{8}})?\.data")
        names = [name for name in os.listdir(self._folder) if ours.fullmatch(name)]
        earlier = files.read_bytes(self._output) if names and os.path.isfile(self._output) else b""
        paths = [os.path.join(self._folder, name) for name in names if os.fsencode(name) in earlier]
        return [path for path in paths if not any(files.same_file(path, given) for given in self._inputs)]

    def commit(self, draft: str) -> list[str]:
        """Gives the files that were written."""
        stale, data = self._earlier_weights(), os.path.join(os.path.dirname(draft), self.data_name)
        moves = [(data, os.path.join(os.path.dirname(self._output), self.data_name))] * os.path.exists(data) + [
            (draft, self._output)
        ]
        for source, destination in moves:
            os.replace(source, destination)
        for path in stale:
            with suppress(OSError):
                os.unlink(path)
        return [destination for _, destination in reversed(moves)]

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._temp.close()
        if isinstance(error, OSError) and not isinstance(error, InterruptedError):
            raise UsageError(f"cannot write {self._output}: {error.strerror or error}") from None
