"""What a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Port(NamedTuple):
    """An input. A dynamic axis is a text: its name, or empty. ``dims`` is None if even the rank is open."""

    name: str
    dtype: str
    dims: Sequence[int | str] | None
    #: The model has a default for it.
    optional: bool = False
    #: For an index: the size of the table that it reads.
    below: int | None = None

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {axis: dim for axis, dim in enumerate(self.dims or ()) if isinstance(dim, str)}

    @property
    def is_dynamic(self) -> bool:
        return bool(self.dynamic_axes)

    def describe(self) -> str:
        shape = (
            "any shape"
            if self.dims is None
            else f"[{', '.join(str(dim or '?') if dim != 0 else '0' for dim in self.dims)}]"
        )
        return f"{self.dtype} {shape}"
