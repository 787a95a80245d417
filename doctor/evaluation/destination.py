"""The user's folder. A result is made beside it, and takes its place only when it is whole."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from doctor import files
from doctor.evaluation import manifest
from matrix.atomic import Draft
from matrix.errors import UsageError


class Destination:
    def __init__(self, output: str, inputs: Sequence[str]) -> None:
        self._output, self._place = output, os.path.realpath(os.path.expanduser(output))
        self._inputs = [path for path in inputs if os.path.exists(path)]

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"cannot write {self._output}: {why}.")

    def check(self) -> None:
        """Say now, and not after the work, that the result cannot go there."""
        if not self._output:
            raise UsageError("the folder for the result has no name.")
        if os.path.lexists(self._place) and not os.path.isdir(self._place):
            raise self._refusal("it is a file, and the result is a folder")
        if clash := next((path for path in self._inputs if Path(path).resolve().is_relative_to(self._place)), None):
            raise self._refusal(f"that would overwrite the input {clash}")
        names = sorted(os.listdir(self._place)) if os.path.isdir(self._place) else []
        if names and not manifest.is_result(self._place):
            raise self._refusal(f"it holds other files, such as {names[0]}. Name a new or an empty folder")
        if names and Path.cwd().is_relative_to(self._place):
            raise self._refusal("it is the working folder, which a new result would replace. Run this from outside it")
        if names:
            manifest.read(self._place)

    @contextmanager
    def drafting(self) -> Iterator[str]:
        """An empty folder for the result, which goes unless it is committed."""
        with files.writing(self._output), Draft(self._place) as self._draft:
            os.makedirs(made := os.path.join(self._draft.path, "outer", "result"))
            yield made

    def _carry_over(self, made: str) -> None:
        """What others have put beside an earlier result stays."""
        for name in sorted(set(manifest.contents(self._place)) - set(manifest.read(self._place).files)):
            old, new = os.path.join(self._place, name), os.path.join(made, name)
            if os.path.lexists(new):
                raise self._refusal(f"its file {name} is not from optdoctor, and would be overwritten")
            os.makedirs(os.path.dirname(new), exist_ok=True)
            shutil.copy2(old, new, follow_symlinks=False)
        for root, folders, names in os.walk(self._place):
            if not folders and not names:
                os.makedirs(os.path.join(made, os.path.relpath(root, self._place)), exist_ok=True)
        shutil.copymode(self._place, made)

    def commit(self, made: str) -> None:
        self.check()
        if os.path.isdir(self._place) and not os.listdir(self._place):  # it may be a mount, or a shell's working folder
            for name in sorted(os.listdir(made), key=lambda name: name == manifest.NAME):
                shutil.move(os.path.join(made, name), self._place)
            return
        if os.path.isdir(self._place):
            self._carry_over(made)
        self._draft.commit(made)
