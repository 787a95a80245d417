"""The user's own score, from ``--metric``."""

from __future__ import annotations

import inspect
import math
from typing import Any

import numpy as np

from probes.api.errors import message_of
from probes.prediction.predictor import gathered
from probes.runtime import user_code
from probes.tasks.metrics import Metric, Rows

_OTHER_NAMES = {
    **dict.fromkeys(("preds", "pred", "y_pred", "y_score", "outputs", "result", "results"), "predictions"),
    **dict.fromkeys(("label", "y_true", "targets"), "labels"),
    **dict.fromkeys(("original", "expected"), "originals"),
}
_LOSSES = {"error", "errors", "loss", "wer", "cer", "mae", "mse", "rmse", "distance", "perplexity"}
_ROLES = ("predictions", "labels", "originals", "items")


class MetricError(Exception):
    """The user's function gave no score."""


def _arguments(rows: Rows, are_read: bool) -> dict[str, Any]:
    """Labels are what the task made of them, such as a class's number, if it could read them."""
    labels = [row.target if are_read else row.label for row in rows]
    are_numbers = all(isinstance(label, (int, float)) for label in labels)
    return {
        "predictions": gathered([row.answer for row in rows]),
        "labels": np.array(labels) if are_numbers else labels,
        "originals": gathered([row.original for row in rows]),
        "items": [row.item for row in rows],
    }


def _roles(function: Any, has_labels: bool) -> dict[str, str]:
    """What each parameter gets: by its name, or else the predictions first and then what to hold them against."""
    parameters = [
        one
        for one in inspect.signature(function).parameters.values()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    named = {one.name: _OTHER_NAMES.get(one.name, one.name) for one in parameters}
    spare = [role for role in ("predictions", "labels" if has_labels else "originals") if role not in named.values()]
    roles = {}
    for parameter in parameters:
        role, is_optional = named[parameter.name], parameter.default is not parameter.empty
        if role == "labels" and not has_labels:
            if not is_optional:
                raise MetricError(f"it takes '{parameter.name}', and the inputs have no labels")
        elif role in _ROLES:
            roles[parameter.name] = role
        elif not is_optional:
            if not spare:
                raise MetricError(f"its parameter '{parameter.name}' is none of {', '.join(_ROLES)}")
            roles[parameter.name] = spare.pop(0)
    if "predictions" not in roles.values():
        raise MetricError("it takes no predictions")
    return roles


def user_metric(place: str, name: str, every_row: Rows) -> Metric:
    """Higher is better, unless it is named as a loss, or the function's ``greater_is_better`` says otherwise."""
    function = user_code.function_in(place, name)
    roles = _roles(function, any(row.label is not None for row in every_row))
    are_read = any(row.target is not None for row in every_row)

    def measure(rows: Rows) -> float | None:
        used = [
            row for row in rows if (row.target if are_read else row.label) is not None or "labels" not in roles.values()
        ]
        if not used:
            return None
        arguments = _arguments(used, are_read)
        try:
            score = function(**{parameter: arguments[role] for parameter, role in roles.items()})
        except (Exception, SystemExit) as error:
            raise MetricError(f"{message_of(error)}. Its predictions are as `predict` gives them") from error
        try:
            number = float(score)
        except (TypeError, ValueError):
            raise MetricError(f"it must return a number, and returned a {type(score).__name__}") from None
        return number if math.isfinite(number) else None

    is_loss = not _LOSSES.isdisjoint(name.lower().split("_"))
    return Metric(name, measure, lower_is_better=not getattr(function, "greater_is_better", not is_loss))
