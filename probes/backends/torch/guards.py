"""Trace a module, and note each guard: a place where its own code reads a tensor into Python.

A trace keeps what Python did with the value, and forgets where it came from.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

from probes.api.faults import SourceLine
from probes.backends.torch import torchscript
from probes.backends.torch.adapter import FlatModule
from probes.backends.torch.retry import name_of
from probes.backends.torch.seeding import seed
from probes.runtime import user_code

_READS = (
    *("__bool__", "is_nonzero", "equal", "allclose", "__contains__"),
    *("item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__"),
)
#: These make a tensor from a list, whose items they read.
_BUILDS = ("tensor", "as_tensor", "new_tensor")
#: These give as many tensors as the size allows.
_SPLITS = ("unbind", "split", "chunk")
_MEASURES = ("size", "shape", "numel", "nelement", "__len__")
_SIZES = (*_MEASURES, *_SPLITS)
_LIKE = ("new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like", "full_like", "empty_like")
_SELECTS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms")
_RANDOM_OPS = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "bernoulli", "multinomial", "normal")
_COMPARES = ("gt", "ge", "lt", "le", "eq", "ne")
#: Frames that only pass a call on to the mode.
_RELAYS = ("torch.overrides", "torch._tensor")


class Source(IntFlag):
    """What a tensor was computed from."""

    NOTHING = 0
    SIZES = 1
    VALUES = 2
    #: Its shape, too, depends on the inputs' values.
    SELECTION = 4


class Site(NamedTuple):
    file: str
    instruction: int
    function: str


@dataclass
class Guard:
    where: tuple[SourceLine, ...]
    #: The call that read the tensor, such as ``__bool__`` or ``item``.
    reader: str
    #: The numbers that the code around it has at hand.
    numbers: set[float]
    on_values: bool = False
    #: What Python got, each time that it came here.
    values: list[Any] = field(default_factory=list)
    #: For a comparison of two numbers: how far apart they were.
    margin: float | None = None

    @property
    def is_branch(self) -> bool:
        return isinstance(self.values[0], bool)

    @property
    def is_split(self) -> bool:
        return self.reader in _SPLITS

    def reads_as(self, other: Guard) -> bool:
        return len(self.values) == len(other.values) and all(map(np.array_equal, self.values, other.values))


class Endless(Exception):
    """The model's loop does not end on this call."""


def _tensors(values: Any) -> list[torch.Tensor]:
    leaves = [part for leaf in tree_flatten(values)[0] for part in _parts(leaf)]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _parts(leaf: Any) -> Sequence[Any]:
    """While a module is traced, a size or a slice may hold tensors."""
    if isinstance(leaf, slice):
        return leaf.start, leaf.stop, leaf.step
    return leaf if isinstance(leaf, tuple) else (leaf,)


def _caller() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and (frame.f_globals.get("__name__") in _RELAYS or user_code.package_of(frame) == "numpy"):
        frame = frame.f_back
    return frame


def _numbers_near(frame: FrameType) -> Iterator[float]:
    code, own = frame.f_code, getattr(frame.f_locals.get("self"), "__dict__", {})
    named: list[Any] = [scope.get(name) for name in code.co_names for scope in (frame.f_globals, own)]
    for value in (*code.co_consts, *named, *frame.f_locals.values()):
        for number in value if type(value) in (tuple, list) else (value,):
            if type(number) in (int, float) and np.isfinite(float(number)):
                yield number


class _GuardRecorder(TorchFunctionMode):
    """``substitutes`` has, by site, what Python is to get there in place of the real value."""

    def __init__(self, inputs: Sequence[torch.Tensor], substitutes: Mapping[Site, Any], most_calls: float) -> None:
        super().__init__()
        self.guards: dict[Site, Guard] = {}
        self.calls = 0
        self._substitutes, self._most_calls = substitutes, most_calls
        self._sources = WeakIdKeyDictionary(dict.fromkeys(inputs, Source.VALUES))
        self._compared = WeakIdKeyDictionary()

    def _source(self, name: str, args: Any, given: Sequence[torch.Tensor]) -> Source:
        found = Source.VALUES if name in _RANDOM_OPS else Source.NOTHING
        for tensor in given:
            found |= self._sources.get(tensor, Source.NOTHING)
        is_masked = name == "__getitem__" and any(one.dtype == torch.bool for one in _tensors(args[1:]))
        if found & Source.VALUES and (name in _SELECTS or is_masked or (name == "where" and len(args) == 1)):
            return found | Source.SELECTION
        return found

    def _pass_on(self, name: str, args: Any, source: Source, result: Any) -> None:
        if name in (*_MEASURES, *_LIKE) and not source & Source.SELECTION:
            source = Source.SIZES
        written = [args[0], args[0]._base] if name == "__setitem__" or (args and result is args[0]) else []
        for tensor in _tensors([result, written]):
            self._sources[tensor] = source | self._sources.get(tensor, Source.NOTHING)
        if name.strip("_") in _COMPARES and isinstance(result, torch.Tensor) and result.ndim == 0:
            self._compared[result] = args[:2]

    def _note(self, frame: FrameType, name: str, source: Source, read: Any, value: Any) -> Site:
        site = Site(frame.f_code.co_filename, frame.f_lasti, f"{frame.f_code.co_name}:{frame.f_lineno}")
        if site not in self.guards:
            self.guards[site] = Guard(user_code.own_lines(frame), name, set(_numbers_near(frame)))
        guard = self.guards[site]
        guard.on_values |= bool(source & (Source.SELECTION if name in _SIZES else Source.VALUES))
        kept = value.copy() if isinstance(value, np.ndarray) else value
        guard.values.append(value.item() if isinstance(value, torch.Tensor) else kept)  # a traced length is a tensor
        if isinstance(read, torch.Tensor) and len(sides := self._compared.get(read, ())) == 2:
            left, right = map(float, sides)
            guard.margin = abs(left - right)
            guard.numbers.update(side for side in (left, right) if np.isfinite(side))
        return site

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        if self.calls > self._most_calls:
            raise Endless
        name, result = name_of(function), function(*args, **(kwargs or {}))
        if not (source := self._source(name, args, _tensors((args, kwargs)))):
            return result
        self._pass_on(name, args, source, result)
        data = (kwargs or {}).get("data", args[-1] if args else None)
        builds = name in _BUILDS and isinstance(data, (list, tuple)) and bool(_tensors(data))
        if not ((builds or name in (*_READS, "__len__", *_SPLITS)) and user_code.is_own(frame := _caller())):
            return result
        value = len(result) if name in _SPLITS else result.numpy(force=True) if builds else result
        site = self._note(frame, name, source, args[0] if args else data, value)
        if site not in self._substitutes:
            return result
        other = self._substitutes[site](value)
        return torch.tensor(other, dtype=result.dtype, device=result.device) if builds else other


class _Recorded(torch.nn.Module):
    def __init__(self, module: FlatModule, substitutes: Mapping[Site, Any], most_calls: float) -> None:
        super().__init__()
        self.module, self._options = module, (substitutes, most_calls)
        self.runs: list[tuple[_GuardRecorder, tuple[torch.Tensor, ...]]] = []

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _GuardRecorder(tensors, *self._options) as recorder:
            outputs = tuple(self.module.named(*tensors).values())
        self.runs.append((recorder, outputs))
        return outputs


class Trace(NamedTuple):
    module: Any
    guards: dict[Site, Guard]
    #: What the model itself gave, and how many torch functions it called.
    outputs: tuple[torch.Tensor, ...]
    calls: int

    def program(self) -> list[Any]:
        """Equal for two traces that compute the same."""
        graph = self.module.inlined_graph
        numbers = {value.unique(): number for number, value in enumerate(graph.inputs())}
        steps = []
        for node in (*graph.nodes(), graph.return_node()):
            constant = node.output().toIValue() if node.kind() == "prim::Constant" else None
            constant = constant.tolist() if isinstance(constant, torch.Tensor) else constant
            steps.append((node.kind(), repr(constant), [numbers[value.unique()] for value in node.inputs()]))
            numbers.update({value.unique(): len(numbers) + number for number, value in enumerate(node.outputs())})
        return steps


def trace(
    module: FlatModule,
    tensors: Sequence[torch.Tensor],
    substitutes: Mapping[Site, Any] | None = None,
    most_calls: float = float("inf"),
) -> Trace:
    """Raises what the model raises, and ``Endless`` after ``most_calls`` torch functions."""
    recorded = _Recorded(module, substitutes or {}, most_calls)
    seed(tensors=tensors)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torchscript.trace(recorded, [tensor.clone() for tensor in tensors])
    recorder, outputs = recorded.runs[-1]
    return Trace(traced, recorder.guards, outputs, recorder.calls)
