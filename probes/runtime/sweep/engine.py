"""Run one node on a backend, as a model of its own. Equal nodes share a session."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from probes.api.errors import BackendError, tolerating_refusal
from probes.backends import BACKENDS
from probes.onnx_graph import types, wire
from probes.runtime.sweep.plan import Step, Weight

_MOST_SESSIONS = 512


class Operand(NamedTuple):
    """``value`` is None if it is not known. Then the node is only loaded, for which its type is enough."""

    value: Any
    type: str | None
    #: Set if it is a constant of the model.
    weight: Weight | None = None


def _input_names(step: Step) -> list[str]:
    return [*(name and f"in{position}" for position, name in enumerate(step.inputs)), *step.captured]


def node_model(
    step: Step, operands: Sequence[Operand], opsets: dict[str, int], embedded: Sequence[int] = (), shapes: bool = False
) -> bytes:
    """``operands`` has the step's inputs, then what its subgraphs capture."""
    names = _input_names(step)
    inputs, constants = [], []
    for position, (name, operand) in enumerate(zip(names, operands)):
        value, dtype = operand.value, operand.type or ""
        if position in embedded and dtype in types.NUMPY:
            constants.append(wire.stored_tensor(name, dtype, value.shape, value.tobytes()))
        elif position in embedded and operand.weight:
            constants.append(wire.stored_tensor(name, dtype, operand.weight.shape, operand.weight.raw()))
        elif name:
            inputs.append(
                wire.value_info(name, dtype, value.shape if shapes and isinstance(value, np.ndarray) else None)
            )
    outputs = [wire.value_info(f"out{position}") for position, name in enumerate(step.outputs) if name]
    domains = {"": opsets.get("", 13), step.domain: opsets.get(step.domain, 1)}
    return wire.model(wire.graph([step.node], constants, inputs, outputs), opsets if step.captured else domains)


def feeds_of(step: Step, operands: Sequence[Operand], embedded: Sequence[int] = ()) -> dict[str, Any]:
    names = _input_names(step)
    fed = [position for position, name in enumerate(names) if name and position not in embedded]
    return {names[position]: operands[position].value for position in fed if position < len(operands)}


def in_place(step: Step, results: Sequence[Any]) -> list[Any]:
    """The results at the positions of the node's outputs, some of which may be omitted."""
    remaining = iter(results)
    return [next(remaining, None) if name else None for name in step.outputs]


def _can_pass(dtype: str | None) -> bool:
    """Values of this type can go in and come out as numpy arrays."""
    return dtype is None or dtype.rstrip(")").rpartition("(")[2] in (*types.NUMPY, "string")


def _foldable(operand: Operand) -> bool:
    small_integers = (
        isinstance(operand.value, np.ndarray) and operand.value.dtype.kind == "i" and operand.value.size <= 8
    )
    stored = operand.weight is not None and operand.weight.path is not None
    return (stored and (operand.value is not None or operand.type not in types.NUMPY)) or small_integers


class Engine:
    def __init__(self, backend: str, device: str, opsets: dict[str, int]) -> None:
        self._library, self._needs_shapes = BACKENDS[backend].library(), BACKENDS[backend].needs_node_shapes
        self._device = device
        self._opsets = opsets
        self._sessions: dict[bytes, Any] = {}

    def _session(self, model: bytes, keep: bool) -> Any:
        if model in self._sessions:
            session = self._sessions[model]
        else:
            try:
                session = self._library.open_node(model, self._device)
            except BackendError as error:
                session = error
            if keep:
                if len(self._sessions) >= _MOST_SESSIONS:
                    self._sessions.clear()
                self._sessions[model] = session
        if isinstance(session, BackendError):
            raise BackendError(session.status, session.stage, session.message)
        return session

    def _attempt(self, step: Step, operands: Sequence[Operand], embedded: Sequence[int]) -> list[Any] | None:
        feeds = feeds_of(step, operands, embedded)
        fed = [operand.type for position, operand in enumerate(operands) if position not in embedded]
        can_pass = all(map(_can_pass, (*fed, *step.output_types)))
        runnable = can_pass and all(value is not None for value in feeds.values())
        if not runnable and self._needs_shapes:
            model = node_model(step, operands, self._opsets, embedded, shapes=True)
            self._library.read_node(model)
            return None
        model = node_model(step, operands, self._opsets, embedded, shapes=self._needs_shapes or bool(embedded))
        session = self._session(model, keep=not embedded)
        return in_place(step, session(feeds)) if runnable else None

    def run(self, step: Step, operands: Sequence[Operand]) -> list[Any] | None:
        """The outputs, or None if the node loads and cannot be fed. Raises ``BackendError`` if it fails."""
        constants = [position for position, operand in enumerate(operands) if _foldable(operand)]
        exotic = [position for position in constants if not _can_pass(operands[position].type)]
        try:
            return self._attempt(step, operands, exotic)
        except BackendError as error:
            with tolerating_refusal():
                if constants != exotic and not error.spoils_process:  # some ops take certain inputs only as constants
                    return self._attempt(step, operands, constants)
            raise
