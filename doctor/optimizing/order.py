"""All that the user said to ``optimize``, on the command line or in Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from doctor.models.source import Source
from doctor.optimizing.goal import Goal
from matrix.selection import Filters


class Order(NamedTuple):
    name: str
    source: Source
    output: str
    inputs: str | None
    goal: Goal
    filters: Filters
    shapes: Sequence[str] = ()
    logits: Sequence[str] = ()
    required: Sequence[str] = ()
    #: What to call the inputs, if not by their path.
    inputs_name: str = ""
