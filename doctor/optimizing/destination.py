"""The user's folder. A result is made beside it, and takes its place only when it is whole."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from doctor.optimizing import manifest
from matrix.errors import UsageError
from matrix.tempdir import TempDir


def _within(path: str, folder: str) -> bool:
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(folder, ""))


class Destination:
    def __init__(self, output: str, inputs: Sequence[str]) -> None:
        self._output, self._place = output, os.path.realpath(os.path.expanduser(output))
        self._parent, name = os.path.split(self._place)
        self._previous = os.path.join(self._parent, f".{name[:100]}.optdoctor-previous")
        self._inputs = [path for path in inputs if os.path.exists(path)]
        self._temp: TempDir | None = None

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"cannot write {self._output}: {why}.")

    def check(self) -> None:
        """Say now, and not after the work, that the result cannot go there."""
        if not self._output:
            raise UsageError("the folder for the result has no name.")
        if os.path.lexists(self._place) and not os.path.isdir(self._place):
            raise self._refusal("it is a file, and the result is a folder")
        if clash := next((path for path in self._inputs if _within(path, self._place)), None):
            raise self._refusal(f"that would overwrite the input {clash}")
        names = sorted(os.listdir(self._place)) if os.path.isdir(self._place) else []
        if names and not manifest.is_result(self._place):
            raise self._refusal(f"it holds other files, such as {names[0]}. Name a new or an empty folder")
        if names and _within(".", self._place):
            raise self._refusal("it is the working folder, which a new result would replace. Run this from outside it")
        if names:
            manifest.read(self._place)

    def _recover(self) -> None:
        """From a kill between the two moves of a commit."""
        if os.path.isdir(self._previous) and not os.path.exists(self._place):
            os.rename(self._previous, self._place)
        shutil.rmtree(self._previous, ignore_errors=True)

    def __enter__(self) -> Destination:
        try:
            self._recover()
            self.check()
            beside = self._parent
            while not os.path.exists(beside):
                beside = os.path.dirname(beside)
            self._temp = TempDir(beside, ".optdoctor-draft-")
            self.draft = os.path.join(self._temp.path, "outer", "result")
            os.makedirs(self.draft)
        except OSError as error:
            self.__exit__(None, error, None)
        return self

    def _carry_over(self) -> None:
        """What others have put beside an earlier result stays."""
        for name in sorted(set(manifest.contents(self._place)) - set(manifest.read(self._place)["files"])):
            old, new = os.path.join(self._place, name), os.path.join(self.draft, name)
            if os.path.lexists(new):
                raise self._refusal(f"its file {name} is not from optdoctor, and would be overwritten")
            os.makedirs(os.path.dirname(new), exist_ok=True)
            shutil.copy2(old, new, follow_symlinks=False)
        for root, folders, names in os.walk(self._place):
            if not folders and not names:
                os.makedirs(os.path.join(self.draft, os.path.relpath(root, self._place)), exist_ok=True)
        shutil.copymode(self._place, self.draft)

    def commit(self) -> None:
        self.check()
        os.makedirs(self._parent, exist_ok=True)
        if not os.path.exists(self._place):
            os.rename(self.draft, self._place)
        elif not os.listdir(self._place):  # it may be a mount, or a shell's working folder
            for name in sorted(os.listdir(self.draft), key=lambda name: name == manifest.NAME):
                shutil.move(os.path.join(self.draft, name), self._place)
        else:
            self._carry_over()
            os.rename(self._place, self._previous)
            try:
                os.rename(self.draft, self._place)
            finally:
                with suppress(OSError):
                    self._recover()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self._temp:
            self._temp.close()
        if isinstance(error, OSError) and not isinstance(error, InterruptedError):
            raise self._refusal(str(error.strerror or error)) from None
