"""Which module is running: by hooks in the forward pass, and by autograd's nodes in the backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from probes.backends.torch.adapter import module_path
from probes.backends.torch.retry import tensors_in


class ModuleTracker:
    def __init__(self) -> None:
        self._modules: list[str] = []
        self._nodes: set[Any] = set()
        self._differentiated: str | None = None
        #: The tensors into which a backward pass would put gradients.
        self.leaves: list[torch.Tensor] = []

    @property
    def in_backward(self) -> bool:
        return self._differentiated is not None and not self._modules

    @property
    def current(self) -> str:
        """After an error it is still the module that raised it."""
        return module_path(self._modules[-1] if self._modules else self._differentiated or "")

    def _arrive(self, name: str, *_: Any) -> None:
        self._modules.clear()  # a checkpoint stops its second forward pass midway
        self._differentiated = name

    def claim(self, values: Any) -> None:
        """The nodes behind these tensors that belong to no module yet are the current one's."""
        name = self._modules[-1] if self._modules else ""
        waiting = [tensor.grad_fn for tensor in tensors_in(values)] if torch.is_grad_enabled() else []
        while waiting:
            node = waiting.pop()
            if node is None or node in self._nodes:
                continue
            self._nodes.add(node)
            if hasattr(node, "variable"):
                self.leaves.append(node.variable)
            else:
                node.register_prehook(partial(self._arrive, name))
                waiting += [earlier for earlier, _ in node.next_functions]

    def _enter(self, name: str, _: Any, args: Any, kwargs: Any = None) -> None:
        self.claim((args, kwargs))
        self._modules.append(name)

    def _leave(self, name: str, _: Any, __: Any, result: Any) -> None:
        while name in self._modules[:-1] and self._modules[-1] != name:  # it caught an error of a child
            self._modules.pop()
        self.claim(result)
        del self._modules[-1:]

    @contextmanager
    def following(self, root: torch.nn.Module) -> Iterator[None]:
        parts = [(name, part) for name, part in root.named_modules() if not isinstance(part, torch.jit.ScriptModule)]
        hooks = [
            part.register_forward_pre_hook(partial(self._enter, name), prepend=True, with_kwargs=True)
            for name, part in parts
        ]
        hooks += [part.register_forward_hook(partial(self._leave, name)) for name, part in parts]
        try:
            yield
        finally:
            self._nodes.clear()
            for hook in hooks:
                hook.remove()
