"""Which module and which lines are running: by the stack, and in a backward pass by autograd's nodes.

No hook is put on a module, since hooks change which path some modules take, and are saved with them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from traceback import walk_tb
from types import FrameType
from typing import Any, Callable, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from probes.api.faults import WHOLE_MODEL, SourceLine
from probes.backends.torch.retry import tensors_in
from probes.runtime import user_code

#: Under this key a node keeps the place that made it.
_MADE_AT = "optdoctor"


class Place(NamedTuple):
    module: str = ""
    lines: Sequence[SourceLine] = ()
    #: It is the place of a forward op, whose gradient is being computed.
    backward: bool = False


def _module_of(frame: FrameType) -> torch.nn.Module | None:
    """A method such as ``encode`` counts too. A module that is still being built has no parts to name."""
    is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__"
    owner = frame.f_locals.get("self") if is_method else None
    return owner if issubclass(type(owner), torch.nn.Module) and "_modules" in vars(owner) else None


def forward_name(node: Any) -> str:
    """``log_softmax`` for ``LogSoftmaxBackward0``. Empty for a node that is no op of torch's."""
    match = re.fullmatch(r"(\w+)Backward\d+", node.name())
    return re.sub("(?<!^)(?=[A-Z])", "_", match[1]).lower() if match else ""


def nodes_behind(values: Any, stops_at: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """Autograd's nodes that lead to these tensors."""
    waiting = [tensor.grad_fn for tensor in tensors_in(values)]
    nodes: dict[Any, None] = {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes and not stops_at(node):
            nodes[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(nodes)


class ModuleTracker:
    """Paths are those in ``model``. Without one, they start at the class of the outermost module that runs."""

    def __init__(self, model: torch.nn.Module | None = None) -> None:
        self._is_of_one_model = model is not None
        self._paths = WeakIdKeyDictionary()
        self._last = Place()
        self._differentiated: Place | None = None
        for path, module in model.named_modules() if model is not None else ():
            self._paths[module] = path or WHOLE_MODEL

    def weights(self) -> Iterator[torch.Tensor]:
        """Of the modules that have run."""
        return (weight for module in list(self._paths) for weight in module.parameters(recurse=False))

    def _path_in(self, stack: Sequence[tuple[FrameType, int]]) -> str:
        calls_a_module = torch.nn.Module._call_impl.__code__
        called = (frame.f_locals["self"] for frame, _ in stack if frame.f_code is calls_a_module)
        if self._is_of_one_model:
            return next(filter(None, map(self._paths.get, called)), "")
        innermost = next(called, None)
        if innermost is not None and innermost not in self._paths:
            for outer in (_module_of(frame) for frame, _ in reversed(stack)):
                if outer is not None and outer not in self._paths:
                    for path, module in outer.named_modules(prefix=type(outer).__name__):
                        self._paths.setdefault(module, path)
        return "" if innermost is None else self._paths.get(innermost, "")

    def _place_of(self, stack: Sequence[tuple[FrameType, int]]) -> Place:
        return Place(self._path_in(stack), user_code.lines_in(stack))

    def _with_module(self, place: Place) -> Place:
        return place._replace(module=WHOLE_MODEL) if self._is_of_one_model and not place.module else place

    def here(self) -> Place:
        stack = list(user_code.stack_from(sys._getframe()))
        if (node := torch._C._current_autograd_node()) is None:
            return self._with_module(self._place_of(stack))
        end = next((at for at, (frame, _) in enumerate(stack) if frame.f_code.co_name.endswith("run_backward")), None)
        inside, made_at = self._place_of(stack[:end]), node.metadata.get(_MADE_AT, Place())
        if torch.is_grad_enabled() and inside.module:  # a checkpoint runs its forward pass again
            return inside
        outer = user_code.lines_in(stack)
        lines = [*inside.lines, *made_at.lines, *outer] if end else [*made_at.lines, *outer]
        return self._with_module(Place(made_at.module, lines, backward=True))

    def of_error(self, error: BaseException) -> Place:
        return self._with_module(self._differentiated or self._place_of(list(walk_tb(error.__traceback__))[::-1]))

    def follow(self, node: Any) -> None:
        """Have ``of_error`` name this node, if it is the last that a backward pass reaches."""
        place = node.metadata.get(_MADE_AT, Place())._replace(backward=True)
        node.register_prehook(lambda _: setattr(self, "_differentiated", place))

    def claim(self, values: Any) -> None:
        """The nodes behind these tensors that have no place yet were made at the last one."""
        for node in nodes_behind(values, lambda node: _MADE_AT in node.metadata):
            node.metadata[_MADE_AT] = self._last

    def arrive(self) -> None:
        """Make this the last place."""
        self._last = self._place_of(list(user_code.stack_from(sys._getframe(1))))
