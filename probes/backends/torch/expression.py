"""A record's ``torch`` expression as a call, or as a module for the converters."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from probes.case import Case


def tensors_of(case: Case, device: str = "cpu", floats: str | None = None) -> dict[str, torch.Tensor]:
    """The inputs as tensors."""
    wanted = case.dtypes_with(floats)
    return {name: torch.tensor(values).to(device, getattr(torch, wanted[name])) for name, values in case.inputs.items()}


class Call:
    def __init__(self, expression: str | None, **names: Any) -> None:
        assert expression is not None
        self._code = compile(expression, "<torch expression>", "eval")
        self._names = {"torch": torch, "F": torch.nn.functional, **names}

    def __call__(self, tensors: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        result = eval(self._code, {**self._names, **tensors})
        return (result,) if isinstance(result, torch.Tensor) else tuple(result)


class OneOp(torch.nn.Module):
    def __init__(self, case: Case, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.call = Call(case.torch)
        self.fed = list(case.feeds)
        self.held = [name for name in tensors if name not in case.feeds]
        for name in self.held:
            self.register_buffer(name, tensors[name])

    def forward(self, *feeds: torch.Tensor) -> Any:
        outputs = self.call({**{name: getattr(self, name) for name in self.held}, **dict(zip(self.fed, feeds))})
        return outputs[0] if len(outputs) == 1 else outputs


def _forget_traces() -> None:
    """TorchScript keeps the class of every module that it ever traced, some 45 kB each."""
    with suppress(AttributeError):  # private calls, which torch's own tests use for this
        torch._C._jit_clear_class_registry()
        torch.jit._recursive.concrete_type_store = torch.jit._recursive.ConcreteTypeStore()


def traced(case: Case, floats: str | None = None) -> tuple[Any, tuple[torch.Tensor, ...]]:
    """The op as TorchScript, and its example inputs."""
    _forget_traces()
    tensors = tensors_of(case, floats=floats)
    examples = tuple(tensors[name] for name in case.feeds)
    return torch.jit.trace(OneOp(case, tensors).eval(), examples, check_trace=False), examples
