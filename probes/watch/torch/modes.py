"""Keep the watcher's modes on in a thread, beneath any that the program uses, and lift them for a while."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Callable, NamedTuple

import torch
from torch import overrides
from torch.utils import _python_dispatch

from probes.backends.torch.modes import Functions, Handler, Ops

#: They have a fused path, which they leave for any function mode.
_WITH_FAST_PATHS = ("torch.nn.modules.activation", "torch.nn.modules.transformer")


class _Stack(NamedTuple):
    length: Callable[[], int]
    pop: Callable[[], Any]
    push: Callable[[Any], None]

    def rearrange(self, change: Callable[[list[Any]], list[Any]]) -> None:
        for mode in change([self.pop() for _ in range(self.length())][::-1]):
            self.push(mode)

    def remove(self, mode: Any) -> None:
        self.rearrange(lambda modes: [one for one in modes if one is not mode])


_FUNCTIONS = _Stack(torch._C._len_torch_function_stack, overrides._pop_mode, overrides._push_mode)
_OPS = _Stack(torch._C._len_torch_dispatch_stack, _python_dispatch._pop_mode, _python_dispatch._push_mode)


class ProgramFunctions(Functions):
    """``around_backward`` gets the tensors that a backward pass starts from."""

    def __init__(self, handler: Handler, around_backward: Callable[[Any], AbstractContextManager[None]]) -> None:
        super().__init__(handler)
        self._around_backward = around_backward

    def _differentiate(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is torch.Tensor.backward or torch._C._current_autograd_node() is not None:
            return super()._differentiate(function, types, args, kwargs)
        with self._around_backward(args[0] if function is torch.autograd.backward else None):
            return super()._differentiate(function, types, args, kwargs)


class ProgramOps(Ops):
    pass


def _is_ours(mode: Any) -> bool:
    return isinstance(mode, (ProgramFunctions, ProgramOps))


@contextmanager
def _lifted_from(stack: _Stack) -> Iterator[None]:
    taken: list[Any] = []

    def without_ours(modes: list[Any]) -> list[Any]:
        taken.extend(filter(_is_ours, modes))
        return [mode for mode in modes if not _is_ours(mode)]

    def with_ours(modes: list[Any]) -> list[Any]:
        """torch wants the mode of ``set_default_device`` to be the lowest."""
        at = int(bool(modes) and type(modes[0]).__name__ == "DeviceContext")
        return [*modes[:at], *taken, *modes[at:]]

    stack.rearrange(without_ours)
    try:
        yield
    finally:
        stack.rearrange(with_ours)


@contextmanager
def lifted() -> Iterator[None]:
    with _lifted_from(_FUNCTIONS), _lifted_from(_OPS):
        yield


@contextmanager
def pushed(*modes: ProgramFunctions | ProgramOps) -> Iterator[None]:
    with ExitStack() as undo:
        for mode in modes:
            stack = _OPS if isinstance(mode, ProgramOps) else _FUNCTIONS
            stack.push(mode)
            undo.callback(stack.remove, mode)
        yield


def keep_fast_paths() -> None:
    original = torch.overrides.has_torch_function

    def has_torch_function(operands: Any) -> bool:
        if sys._getframe(1).f_globals.get("__name__") not in _WITH_FAST_PATHS:
            return original(operands)
        with lifted():
            return original(operands)

    torch.overrides.has_torch_function = has_torch_function
    torch.jit._builtins._register_builtin(has_torch_function, "aten::has_torch_function")
