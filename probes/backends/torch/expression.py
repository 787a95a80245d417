"""A record's ``torch`` expression as a call, or as a module for the converters."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Callable

import torch

from probes.backends.torch import torchscript
from probes.case import Case


def tensors_of(case: Case, device: str = "cpu", floats: str | None = None) -> dict[str, torch.Tensor]:
    """The inputs as tensors."""
    wanted = case.tensor_dtypes(floats)
    found = {name: torch.tensor(one).to(device, getattr(torch, wanted[name])) for name, one in case.inputs.items()}
    for name in case.feeds if case.is_strided else ():
        found[name] = torch.stack([found[name], torch.zeros_like(found[name])], -1)[..., 0]
    return found


def own_names(case: Case) -> Mapping[str, Any]:
    return case.op.origin.names if case.op.origin else {}


def function_of(case: Case) -> Callable[..., Any]:
    """A function of its own, as the compiler wants one."""
    names = {**own_names(case), "torch": torch, "F": torch.nn.functional}
    return eval(f"lambda {', '.join(case.inputs)}: ({case.torch})", names)


class Call:
    def __init__(self, expression: str | None, /, **names: Any) -> None:
        assert expression is not None
        self._code = compile(expression, "<torch expression>", "eval")
        self._names = {"torch": torch, "F": torch.nn.functional, **names}

    def __call__(self, tensors: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        result = eval(self._code, {**self._names, **tensors})
        return (result,) if isinstance(result, torch.Tensor) else tuple(result)


class OneOp(torch.nn.Module):
    def __init__(self, case: Case, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.call = Call(case.torch, **own_names(case))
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


def captured(case: Case, floats: str | None = None) -> tuple[Any, tuple[torch.Tensor, ...]]:
    """The op as a user of this torch would give it to a converter, and its example inputs."""
    _forget_traces()
    tensors = tensors_of(case, floats=floats)
    examples = tuple(tensors[name] for name in case.feeds)
    module = OneOp(case, tensors).eval()
    if torchscript.is_offered():
        return torchscript.trace(module, examples), examples
    return torch.export.export(module, examples).run_decompositions({}), examples
