"""Go through a plan, and note each node that the backend fails on."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from probes.api.errors import BackendError, message_of, tolerating_refusal
from probes.api.outcome import Stage, Status
from probes.dtypes import FLOATS
from probes.onnx_graph import types
from probes.runtime.sweep import control, substitutes
from probes.runtime.sweep.engine import Engine, Operand
from probes.runtime.sweep.plan import Body, Plan, Step, Weight
from probes.runtime.sweep.scales import RESIZES, position_of_scales, unrounded

#: A refusal in these words does not come from the values that the node was given.
_LACKING = re.compile(r"not.implemented|not (yet )?supported|unsupported", re.IGNORECASE)
#: These only pick among values, so an integer comes through a float that holds it unchanged.
_PICKING = re.compile(
    r"(Reduce|Arg)?(Max|Min)|Relu|Clip|Where|TopK|MaxPool|Pad|Trilu|Equal|Greater.*|Less.*|Abs|Sign|Unique|NonZero"
)


#: These give the same bits whether or not the top one is a sign, so uint64 comes through int64 unchanged.
_SIGN_BLIND = ("Where", "Equal", "Pad", "Trilu", "Add", "Sub", "Mul", "CumSum", "Expand", "Tile", "NonZero")


class Failure(NamedTuple):
    stage: Stage | None
    message: str
    #: The first other dtype in which the node runs, if there is one.
    works_as: str | None = None
    status: Status = Status.UNSUPPORTED


class _Held(NamedTuple):
    value: Any
    #: It rests on a guess, or is in a branch that is not taken: a node may fail on it and be healthy.
    doubtful: bool = False


def _as(value: Any, dtype: str | None) -> Any:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":  # from ONNX's evaluator
        value = value.astype(np.float32)
    fits = isinstance(value, np.ndarray) and dtype in types.NUMPY and value.dtype.name in types.NUMPY
    return value.astype(dtype, copy=False) if fits else value


def _type_of(value: Any, planned: str | None) -> str | None:
    return value.dtype.name if isinstance(value, np.ndarray) and value.dtype.name in types.NUMPY else planned


class Sweep:
    """``target`` is the backend under test. ``helper`` gives the values that it cannot, before the references do."""

    def __init__(self, plan: Plan, target: Engine | None, helper: Engine | None = None) -> None:
        self._plan = plan
        self._target = target
        self._helper = helper
        self._sizes: list[int] = []
        self.failures: dict[str, Failure] = {}
        #: The nodes whose outputs came from a reference, and whether any value had to be guessed.
        self.referenced: set[str] = set()
        self.exact = True
        #: Compute float16 as float32, which gives what a badly converted model was meant to give.
        self.widen = False
        #: Called before the target gets a node, so that a crash can be blamed on that node.
        self.announce: Callable[[str], None] = lambda name: None
        #: Sees each node that really ran, with its operands and results.
        self.observe: Callable[[Step, Sequence[Operand], list[Any]], None] = lambda *seen: None
        #: May change the operands that the target gets.
        self.adapt: Callable[[Step, list[Operand]], list[Operand]] = lambda step, operands: operands

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        graph = self._plan.graph
        self._sizes = [size for value in feeds.values() for size in np.shape(value)]
        with np.errstate(all="ignore"):
            held = self._body(graph, ChainMap(), {name: _Held(value) for name, value in feeds.items()}, reached=True)
        return {name: item.value for name, item in zip(graph.outputs, held)}

    def _body(self, body: Body, outer: ChainMap[str, Any], given: dict[str, _Held], reached: bool) -> list[_Held]:
        scope = outer.new_child({**body.weights, **given})
        last_use = {name: step for step in body.steps for name in (*step.outputs, *step.inputs, *step.captured)}
        last_use.update(dict.fromkeys(body.outputs))  # type: ignore[arg-type]
        for step in body.steps:
            scope.update(zip(step.outputs, self._step(step, scope, reached)))
            for name in (*step.inputs, *step.captured, *step.outputs):
                if last_use[name] is step:
                    scope.maps[0].pop(name, None)
        return [self._fetch(scope, name) for name in body.outputs]

    def _fetch(self, scope: ChainMap[str, Any], name: str) -> _Held:
        item = scope.get(name) if name else None
        if not isinstance(item, Weight):
            return item or _Held(None)
        if item.path:
            return _Held(item.array())
        self.exact = False
        floats = item.dtype in ("float16", "float32", "float64")
        filler = None
        if item.dtype in types.NUMPY and min(item.shape, default=0) >= 0:
            filler = np.broadcast_to(np.array(0.01 if floats else 0, item.dtype), item.shape)
        return _Held(filler, doubtful=not floats)

    def _stored(self, dtype: str | None) -> str | None:
        return "float32" if self.widen and dtype == "float16" else dtype

    def _operand(self, step: Step, position: int, value: Any, stored: Any) -> Operand:
        planned = self._stored(step.input_types[position]) if position < len(step.inputs) else None
        if step.op_type in RESIZES and position == position_of_scales(len(step.inputs)) and value is not None:
            value = unrounded(value)
        value = _as(value, self._stored(_type_of(value, None)) if step.guessed or not planned else planned)
        dtype = planned if planned == "bfloat16" else _type_of(value, planned)
        return Operand(value, dtype, stored if isinstance(stored, Weight) else None)

    def _step(self, step: Step, scope: ChainMap[str, Any], reached: bool) -> list[_Held]:
        names = [*step.inputs, *([] if step.bodies else step.captured)]
        held = [self._fetch(scope, name) for name in names]
        doubtful = not reached or any(item.doubtful for item in held)
        operands = [
            self._operand(step, position, held[position].value, scope.get(name)) for position, name in enumerate(names)
        ]
        if step.bodies:
            results, guessed = self._control(step, operands, scope, not doubtful)
        else:
            results, guessed = self._compute(step, operands, doubtful)
        self.exact &= not (guessed and reached)
        results = [*results, *[None] * len(step.outputs)][: len(step.outputs)]
        results = [
            _as(value, None if step.guessed or (step.domain and not guessed) else self._stored(dtype))
            for value, dtype in zip(results, step.output_types)
        ]
        if not doubtful and not guessed and not step.bodies:
            self.observe(step, operands, results)
        return [_Held(value, doubtful or guessed) for value in results]

    def _control(
        self, step: Step, operands: list[Operand], scope: ChainMap[str, Any], reached: bool
    ) -> tuple[list[Any], bool]:
        doubts = []

        def run(body: Body, inputs: Sequence[Any], taken: bool) -> list[Any]:
            held = self._body(
                body, scope, {name: _Held(value) for name, value in zip(body.inputs, inputs)}, reached and taken
            )
            doubts.append(taken and any(item.doubtful for item in held))
            return [
                None if item.doubtful and position == 0 and step.op_type == "Loop" else item.value
                for position, item in enumerate(held)
            ]

        try:
            results = control.interpret(step, [operand.value for operand in operands], run)
        except (KeyError, IndexError, ValueError) as error:
            if reached and not any(doubts):
                self.failures.setdefault(step.name, Failure("run", message_of(error)))
            return [], True
        return results, any(doubts) or any(value is None for value in results)

    def _compute(self, step: Step, operands: list[Operand], doubtful: bool) -> tuple[list[Any], bool]:
        """The node's outputs, and whether they are only a guess."""
        typed = all(operand.type for name, operand in zip([*step.inputs, *step.captured], operands) if name)
        results = self._on_target(step, operands, doubtful) if typed and step.name not in self.failures else None
        if results is None and typed and self._helper:
            results = _quietly(self._helper, step, operands)
        if results is None:
            results = substitutes.by_reference(step, operands, self._plan.own_opsets)
            self.referenced.add(step.name)
        if results is None and (results := substitutes.unfrozen(step, operands, self._sizes)):
            self.exact = False
        return (substitutes.guess(step, operands), True) if results is None else (results, False)

    def _on_target(self, step: Step, operands: list[Operand], doubtful: bool) -> list[Any] | None:
        if self._target is None:
            return None
        self.announce(step.name)
        operands = self.adapt(step, operands)
        try:
            return self._target.run(step, operands)
        except BackendError as error:
            if error.spoils_process:
                raise
            if not doubtful or _LACKING.search(error.message) or self._fails_without_values(step, operands):
                self.failures[step.name] = Failure(error.stage, error.message, self.other_dtype(step, operands))
            return None

    def _fails_without_values(self, step: Step, operands: list[Operand]) -> bool:
        assert self._target
        return _fails(self._target, step, [Operand(None, operand.type) for operand in operands])

    def other_dtype(self, step: Step, operands: list[Operand]) -> str | None:
        """The first dtype that holds the op's values and in which it runs. float64 may drop to float32."""
        dtype = operands[step.main_inputs[0]].type if step.main_inputs else None
        options = list(types.holders(dtype or ""))
        if dtype == "float64":
            options.append("float32")
        if dtype == "uint64" and step.op_type in _SIGN_BLIND:
            options.append("int64")
        for option in options:
            if option in FLOATS and dtype not in FLOATS and not _PICKING.fullmatch(step.op_type):
                continue
            recast = [
                Operand(_as(operand.value, option), option) if position in step.main_inputs else operand
                for position, operand in enumerate(operands)
            ]
            if self._target and not _fails(self._target, step._replace(output_types=[]), recast):
                return option
        return None


def _fails(engine: Engine, step: Step, operands: list[Operand]) -> bool:
    with tolerating_refusal():
        engine.run(step, operands)
        return False
    return True


def _quietly(engine: Engine, step: Step, operands: list[Operand]) -> list[Any] | None:
    try:
        return engine.run(step, operands)
    except BackendError:
        return None
