"""Whether a ``forward`` that was replaced on an instance harms NNCF: quantize with it and without it.

Whether it does depends on how it was set and on NNCF's release, so its presence alone is only a hint.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from probes.api.errors import message_of
from probes.backends.torch.preserve_state import randomness_kept
from probes.calibration import Comparison
from probes.runtime import scratch
from probes.runtime.in_process import quietly


class _Holder(torch.nn.Module):
    """NNCF 3 adds a child to the model, which a bare ``Sequential`` would then call."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def replaced(model: torch.nn.Module) -> dict[str, bool]:
    """By module path: whether the override is more than the class's own method, as a good unwrap leaves it."""
    if isinstance(model, torch.fx.GraphModule):  # torch sets such methods itself, there and on what it compiles
        return {}
    found = {}
    for name, module in model.named_modules():
        own = vars(module).get("forward")
        if own is not None and not isinstance(module, torch.jit.ScriptModule) and "_orig_mod" not in module._modules:
            found[name] = getattr(own, "__func__", None) is not type(module).forward or own.__self__ is not module
    return found


@contextmanager
def removed(model: torch.nn.Module) -> Iterator[None]:
    taken = {name: vars(model.get_submodule(name)).pop("forward") for name in replaced(model)}
    try:
        yield
    finally:
        for name, forward in taken.items():
            vars(model.get_submodule(name))["forward"] = forward


def _ranges(model: torch.nn.Module, item: Any) -> list[torch.Tensor]:
    """The parameters of each quantizer."""
    root = _Holder(model) if isinstance(model, torch.nn.Sequential) else model
    with randomness_kept():
        found = import_module("probes.calibration.quantizers").quantizers_of(root, item)
    values = [[part.detach().flatten().float().cpu() for part in one.parameters()] for one in found]
    return [torch.cat([torch.zeros(0), *parts]) for parts in values]


def compare(model: torch.nn.Module, item: Any) -> Comparison | None:
    """``model`` may be changed. None if NNCF does not quantize it even without the override."""
    with quietly(), scratch.as_working_folder():  # NNCF 2 dumps its graphs there
        try:
            import_module("nncf.torch")
            with removed(model):
                control = _ranges(model, item)
        except Exception:
            return None
        try:
            found = _ranges(model, item)
        except Exception as error:
            return Comparison(len(control), 0, message_of(error).rstrip(": "))
    same = all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-5) for a, b in zip(control, found))
    return Comparison(len(control), len(found), "", same) if control else None
