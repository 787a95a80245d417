"""Where the outcomes of cells come from: a session that runs them, or a machine that is not here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from matrix.catalog import Catalog
from matrix.environment import BackendInfo, Environment
from matrix.selection import Selection
from probes.api.outcome import Cell, Outcome


class CellSource(ABC):
    #: For a sentence such as "it is not available here".
    where = "here"

    @property
    @abstractmethod
    def catalog(self) -> Catalog: ...

    @property
    @abstractmethod
    def environment(self) -> Environment: ...

    @abstractmethod
    def backend(self, name: str) -> BackendInfo: ...

    @abstractmethod
    def outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        """Those that fail come with their fallbacks."""

    def cells_of(self, selection: Selection, backend: str) -> list[Cell]:
        listed = [device.name for device in self.backend(backend).devices]
        return selection.cells(backend, listed or ["cpu"])
