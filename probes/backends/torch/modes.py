"""The two levels at which torch lets its ops be watched.

A function mode sees what Python calls, above autograd, and so also the functions that refuse a dtype
before any op is dispatched. A dispatch mode sees the ops, also those of TorchScript and of a backward pass.
"""

import sys
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Handler = Callable[[Any, Any, Any], Any]


def _backward(tensor: Any, gradient: Any = None, *more: Any, **options: Any) -> None:
    options.update(zip(("retain_graph", "create_graph", "inputs"), more))
    torch.autograd.backward(tensor, gradient, **options)


class Functions(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def _differentiate(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A mode is off inside the call that it handles, and a checkpoint runs its forward pass again in this one."""
        if hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if function is torch.Tensor.backward:
            with self:
                return _backward(*args, **kwargs)
        return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._differentiate(function, types, args, kwargs or {})
        return self._handler(function, args, kwargs or {})


class Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Hiding from the compiler imports it, which takes seconds."""
        return "torch._dynamo" in sys.modules

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):  # such as torch.cond, which runs whole graphs
            return op(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return self._handler(op, args, kwargs or {})
