"""If, Loop and Scan, interpreted, so that the nodes inside them are run one at a time too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from probes.runtime.sweep.plan import Body, Step

#: Runs a body on its inputs. The flag is false where the model would not really get there.
RunBody = Callable[[Body, "Sequence[Any]", bool], "list[Any]"]
_MOST_TURNS = 100_000


def _known(*values: Any) -> bool:
    return all(value is not None for value in values)


def _stacked(turns: list[list[Any]], column: int, axis: int = 0, backwards: bool = False) -> Any:
    values = [turn[column] for turn in (reversed(turns) if backwards else turns)]
    alike = values and _known(*values) and len({np.shape(value) for value in values}) == 1
    return np.stack(values, axis) if alike else None


def _if(step: Step, inputs: Sequence[Any], run: RunBody) -> list[Any]:
    known = _known(inputs[0]) and np.size(inputs[0]) == 1
    taken, other = ("then_branch", "else_branch") if not known or inputs[0] else ("else_branch", "then_branch")
    run(step.bodies[other], [], False)
    return run(step.bodies[taken], [], known)


def _loop(step: Step, inputs: Sequence[Any], run: RunBody) -> list[Any]:
    limit, go_on, *carried = inputs
    body, turns = step.bodies["body"], []
    known = all(value is not None for name, value in zip(step.inputs[:2], inputs) if name)
    most = min(int(np.ravel(limit)[0]), _MOST_TURNS) if _known(limit) else _MOST_TURNS
    go_on = go_on if _known(go_on) else np.array(True)
    for turn in range(most if known else 0):
        if not _known(go_on) or (step.inputs[1] and not go_on.all()):
            break
        go_on, *results = run(body, [np.array(turn, np.int64), go_on, *carried], True)
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    if not turns:
        run(body, [np.array(0, np.int64), np.array(True), *carried], False)
    return [*carried, *(_stacked(turns, column) for column in range(len(step.outputs) - len(carried)))]


def _scan(step: Step, inputs: Sequence[Any], run: RunBody) -> list[Any]:
    def setting(name: str, position: int) -> int:
        return int(step.attributes.get(name, [0] * (position + 1))[position])

    count = len(inputs) - step.attributes["num_scan_inputs"]
    state, scanned, body = list(inputs[:count]), inputs[count:], step.bodies["body"]
    if not _known(*scanned):
        run(body, [*state, *[None] * len(scanned)], False)
        return state
    rows = [
        np.moveaxis(x, setting("scan_input_axes", i), 0)[:: -1 if setting("scan_input_directions", i) else 1]
        for i, x in enumerate(scanned)
    ]
    turns = []
    for items in zip(*rows):
        results = run(body, [*state, *map(np.array, items)], True)
        state = results[:count]
        turns.append(results[count:])
    columns = range(len(step.outputs) - count)
    for column in columns:
        backwards = bool(setting("scan_output_directions", column))
        state = [*state, _stacked(turns, column, setting("scan_output_axes", column), backwards)]
    return state


def interpret(step: Step, inputs: Sequence[Any], run: RunBody) -> list[Any]:
    """Raises ``KeyError``, ``IndexError`` or ``ValueError`` for a node that is malformed."""
    return {"If": _if, "Loop": _loop, "Scan": _scan}[step.op_type](step, inputs, run)
