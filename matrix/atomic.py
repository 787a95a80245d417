"""Write a file or a folder beside its place, and move it in when it is whole."""

import os
import shutil
from contextlib import suppress

from matrix.tempdir import TempDir


class Draft(TempDir):
    """A folder on the same file system as ``place``, so that what is made in it can be moved there in one step."""

    def __init__(self, place: str) -> None:
        self.place = place
        beside, name = os.path.split(os.path.abspath(place))
        self._previous = os.path.join(beside, f".{name[:100]}.optdoctor-previous")
        self._recover()
        while not os.path.exists(beside):
            beside = os.path.dirname(beside)
        super().__init__(beside, ".optdoctor-draft-")

    def _recover(self) -> None:
        """From a kill between the two moves that replace a folder."""
        if os.path.isdir(self._previous) and not os.path.exists(self.place):
            os.rename(self._previous, self.place)
        shutil.rmtree(self._previous, ignore_errors=True)

    def commit(self, made: str) -> None:
        os.makedirs(os.path.dirname(os.path.abspath(self.place)), exist_ok=True)
        try:
            if os.path.isdir(self.place) and os.path.isdir(made):
                os.rename(self.place, self._previous)
            os.replace(made, self.place)
        finally:
            with suppress(OSError):
                self._recover()


def write_bytes(path: str, data: bytes) -> None:
    """A link stays, and what it leads to is replaced."""
    with Draft(os.path.realpath(path)) as draft:
        with open(made := os.path.join(draft.path, "file"), "wb") as file:
            file.write(data)
        draft.commit(made)
