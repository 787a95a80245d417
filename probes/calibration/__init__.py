"""A script's own calibration data, transform and model, examined in its own process."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

LABEL_NAMES = re.compile(r"label|target|class|^(y|gt)$", re.IGNORECASE)


class ItemFault(NamedTuple):
    """How an item does not suit the model. ``code`` mends it."""

    kind: str
    detail: str
    name: str = ""
    code: str = ""


class CheckedItem(NamedTuple):
    """An item's inputs as numpy arrays by name, and what is wrong with them."""

    arrays: dict[str, Any]
    item_faults: list[ItemFault]


class Comparison(NamedTuple):
    """NNCF's quantizers without a replaced ``forward``, and with it. ``error`` is what it raised."""

    control: int
    inserted: int
    error: str = ""
    same_ranges: bool = False

    @property
    def shows_harm(self) -> bool:
        return bool(self.error) or self.inserted != self.control or not self.same_ranges
