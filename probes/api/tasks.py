"""What a model's task is, how its items are processed, and how its answers score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

#: The kinds of item that a model may read.
TEXT, PICTURE, RECORDING = "text", "picture", "recording"


class Processing(NamedTuple):
    """From items to a model's inputs, and from its outputs to answers, as settings for ``probes.prediction``."""

    #: Its name in ``TASKS``, which is empty if nothing says what the outputs mean.
    task: str = ""
    #: The kind of item. Empty for a model that is fed arrays.
    reads: str = ""
    encoding: Mapping[str, Any] = {}
    decoding: Mapping[str, Any] = {}
    #: It has the tokenizer's or the processor's files, and nothing else.
    folder: str = ""
    #: What was assumed, for the report.
    notes: Sequence[str] = ()
    #: Why its outputs cannot be turned into answers, if they cannot.
    problem: str = ""


class Annotation(NamedTuple):
    """What is known of one row of a call."""

    #: A text, a pair of texts or a file.
    item: Any = None
    #: As the user gave it, and as the task compares it with an answer.
    label: Any = None
    target: Any = None
    #: The passages of one query share it, and so do the two texts of a pair that is embedded.
    group: str = ""
    context: Mapping[str, Any] = {}


class Scoring(NamedTuple):
    processing: Processing
    #: The user's own metric: a file or module, and a function in it.
    metric: tuple[str, str] | None = None
    #: False if the labels turned out not to fit the model's outputs.
    uses_targets: bool = True


class Score(NamedTuple):
    """One metric. The errors are standard errors."""

    name: str
    result: float
    error: float
    #: None for a metric that only compares the result with the original.
    original: float | None
    #: How much worse than the original the result is.
    drop: float
    drop_error: float
    items: int
    lower_is_better: bool = False
    #: Too few items have labels, or the original does no better on them than on shuffled ones. They show no drop.
    cannot_gate: bool = False
