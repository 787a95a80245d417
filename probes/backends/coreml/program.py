"""Read a saved package, and replay its program in torch: its own graph and weights, in float32 arithmetic.

So whatever the converter did to a weight (folded, transposed, shared, sliced) needs no undoing.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, Callable, NamedTuple

import coremltools as ct
import numpy as np
import torch

from probes.api.errors import BackendError, message_of, stage
from probes.api.outcome import Status
from probes.backends.coreml.kernels import KERNELS, TENSORS, tensor

Values = Any  # tensors by the names of a program's variables
_PRODUCTS = ("linear", "conv", "conv_transpose", "matmul", "einsum", "lstm", "gru", "rnn")
#: coremltools compresses any constant above this size, whatever reads it.
_LARGE = 2048
#: A palette for fewer values than this takes more room than it saves.
_FEWEST = 64
#: Starting an op takes about as long as so many multiplications.
_OVERHEAD = 1_500_000
_BUILDER = threading.Lock()


class Constant(NamedTuple):
    #: A compression config goes by this, which may differ from its variable's name.
    op_name: str
    values: np.ndarray
    #: Of its palette, or else of its dtype.
    bits: int
    is_weight: bool


def _is_constant(op: Any) -> bool:
    return bool(op.op_type == "const" or op.op_type.startswith("constexpr_"))


def _constant(op: Any) -> Constant:
    values = np.asarray(op.materialized_val_inference() if op.outputs[0].val is None else op.outputs[0].val)
    if op.op_type == "constexpr_lut_to_dense":
        return Constant(op.name, values, int(math.log2(math.prod(op.lut.shape))), True)
    readers = {child.op_type for child in op.outputs[0].child_ops}
    weighs = values.size > (_LARGE if readers.isdisjoint((*_PRODUCTS, "gather")) else _FEWEST - 1)
    compressible = values.dtype.kind == "f" and values.ndim > 1 and bool(readers)
    return Constant(op.name, values, 8 * values.itemsize, compressible and weighs and bool(np.isfinite(values).all()))


def _variables(op: Any) -> Iterator[Any]:
    """All that it reads, also from within its blocks."""
    for given in op.inputs.values():
        yield from given if isinstance(given, (list, tuple)) else (given,)
    for block in op.blocks:
        yield from block.outputs
        for inner in block.operations:
            yield from _variables(inner)


def _argument(name: str, value: Any) -> Any:
    return value if name in TENSORS else value.tolist()


def _by_converter(op: Any) -> Callable[..., Any]:
    """The converter can compute many ops itself, to fold constants."""
    mil = import_module("coremltools.converters.mil.mil")

    def stored(value: Any) -> Any:
        return value.numpy().astype("int32") if value.dtype == torch.int64 else value.numpy()

    def kernel(**given: Any) -> Any:
        with _BUILDER, mil.Function({}, opset_version=op.opset_version):
            arguments = {name: stored(value) if torch.is_tensor(value) else value for name, value in given.items()}
            made = getattr(mil.Builder, op.op_type)(**arguments)
        results = [variable.val for variable in (made if isinstance(made, (list, tuple)) else [made])]
        if any(result is None for result in results):
            raise BackendError(Status.UNVERIFIED, "run", f"its op {op.op_type} can be computed only by Core ML")
        return tuple(map(tensor, results))

    return kernel


class Program:
    def __init__(self, path: str) -> None:
        with stage("load"):
            self.model = ct.models.MLModel(path, skip_model_load=True)
            spec = self.model.get_spec()
            load = import_module("coremltools.converters.mil.frontend.milproto.load").load
            self._main = load(spec, spec.specificationVersion, self.model.weights_dir).functions["main"]
        self._inputs = [port.name for port in spec.description.input]
        self._outputs = [port.name for port in spec.description.output]
        self.constants: dict[str, Constant] = {}
        self._fixed: dict[str, Any] = {}
        self.steps = self._steps_of(self._main)
        self._kernels = {op: self._bound(op) for op in self._all(self.steps)}
        reads = [(variable.name, at) for at, op in enumerate(self.steps) for variable in _variables(op)]
        self.first_read, last_read = dict(reversed(reads)), dict(reads)
        self._done_with: list[list[str]] = [[] for _ in self.steps]
        for name in last_read.keys() - self._outputs - self._fixed.keys():
            self._done_with[last_read[name]].append(name)

    def _steps_of(self, block: Any) -> list[Any]:
        for op in block.operations:
            if _is_constant(op) and not any(map(_is_constant, op.outputs[0].child_ops)):
                self.constants[op.outputs[0].name] = constant = _constant(op)
                values = constant.values
                self._fixed[op.outputs[0].name] = values if values.dtype.kind in "USO" else tensor(values)
            for inner in op.blocks:
                self._steps_of(inner)
        return [op for op in block.operations if not _is_constant(op)]

    def _all(self, ops: Any) -> Iterator[Any]:
        for op in ops:
            yield op
            for block in op.blocks:
                yield from self._all(block.operations)

    def _bound(self, op: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Its kernel with the settings that never change, and the variables that are left to give it."""
        given = {} if op.blocks else dict(op.inputs)
        fixed = [name for name, one in given.items() if name not in TENSORS and getattr(one, "name", "") in self._fixed]
        settings = {name: _argument(name, self._fixed[given.pop(name).name]) for name in fixed}
        return partial(KERNELS.get(op.op_type) or _by_converter(op), **settings), given

    @property
    def weights(self) -> dict[str, Constant]:
        """In the order in which they are used."""
        names = [name for name, constant in self.constants.items() if constant.is_weight and name in self.first_read]
        return {name: self.constants[name] for name in sorted(names, key=self.first_read.__getitem__)}

    def _value(self, variable: Any, values: Values) -> Any:
        if isinstance(variable, (list, tuple)):
            return [self._value(part, values) for part in variable]
        return values[variable.name] if variable.name in values else self._fixed[variable.name]

    def _block(self, block: Any, values: Values, arguments: Any = ()) -> tuple[Any, ...]:
        values = {**values, **{variable.name: value for variable, value in zip(block.inputs, arguments)}}
        for op in block.operations:
            if not _is_constant(op):
                self._step(op, values)
        return tuple(self._value(block.outputs, values))

    def _results(self, op: Any, values: Values) -> Any:
        if op.op_type == "cond":
            return self._block(op.blocks[0 if self._value(op.pred, values) else 1], values)
        if op.op_type == "while_loop":
            state = tuple(self._value(op.loop_vars, values))
            while self._block(op.blocks[0], values, state)[0]:
                state = self._block(op.blocks[1], values, state)
            return state
        kernel, variables = self._kernels[op]
        return kernel(**{name: _argument(name, self._value(variable, values)) for name, variable in variables.items()})

    def _step(self, op: Any, values: Values) -> None:
        try:
            results = self._results(op, values)
        except BackendError:
            raise
        except Exception as error:
            raise BackendError(Status.UNSUPPORTED, "run", f"{op.name} ({op.op_type}): {message_of(error)}") from error
        for variable, result in zip(op.outputs, results if isinstance(results, tuple) else (results,)):
            values[variable.name] = result

    def start(self, arrays: Any) -> Values:
        """From the inputs, in the package's order."""
        return {name: tensor(np.atleast_1d(array)) for name, array in zip(self._inputs, arrays)}

    def advance(self, values: Values, first: int, last: int | None = None, watch: Any = None) -> Values:
        """The values that are still needed after those steps. One with a constant's name takes its place."""
        values = dict(values)
        for position in range(first, len(self.steps) if last is None else last):
            self._step(self.steps[position], values)
            if watch:
                watch(self.steps[position], values)
            for name in self._done_with[position]:
                values.pop(name, None)
        return values

    def outputs(self, values: Values) -> list[np.ndarray]:
        return [(values[name] if name in values else self._fixed[name]).numpy() for name in self._outputs]

    def run(self, arrays: Any, weights: Mapping[str, Any] | None = None, watch: Any = None) -> list[np.ndarray]:
        return self.outputs(self.advance({**self.start(arrays), **(weights or {})}, 0, watch=watch))

    def work(self, op: Any, values: Values) -> int:
        """Roughly the multiplications of a step that has just run."""
        size, depth = 0, 1
        with suppress(AttributeError, IndexError):
            size = values[op.outputs[0].name].numel()
        if op.op_type in ("linear", "conv", "conv_transpose"):
            depth = math.prod(op.weight.shape[1:])
        elif op.op_type in ("matmul", "scaled_dot_product_attention"):
            depth = self._value(op.inputs.get("x", op.inputs.get("key")), values).shape[-1]
        return _OVERHEAD + size * (depth + 16)


@lru_cache(maxsize=1)
def opened(path: str) -> Program:
    """The last one stays loaded, since job after job asks for it."""
    return Program(path)
