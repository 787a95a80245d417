"""Run a model once, and note every op that fails or overflows, with the module that it is in.

An op that fails is run again in float32, then on the CPU, so that the pass can go on. A result
that overflows stays float32 until it fits again, so one overflow does not hide the next.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from probes.backends.torch.subject import module_path
from probes.stages import message_of

NO_KERNEL, OVERFLOW, FAILS = "no-kernel", "overflow", "fails"
_HALVES = (torch.float16, torch.bfloat16)


class Incident(NamedTuple):
    kind: str
    module: str
    op: str
    message: str
    #: Where the op did run: a dtype, or ``cpu``.
    works_as: str = ""


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, torch.Tensor)]


def _finite(values: Any) -> bool:
    return all(bool(torch.isfinite(tensor).all()) for tensor in _tensors(values) if tensor.is_floating_point())


def _moved(leaf: Any, to_cpu: bool) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.to("cpu" if to_cpu else leaf.device, torch.float32 if leaf.dtype in _HALVES else leaf.dtype)
    if isinstance(leaf, torch.device) and to_cpu:
        return torch.device("cpu")
    return torch.float32 if isinstance(leaf, torch.dtype) and leaf in _HALVES else leaf


class _Composites(TorchFunctionMode):
    """Some functions refuse a dtype themselves, before any op is dispatched."""

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self._scan = scan

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except RuntimeError as error:
            if error is self._scan.hopeless:
                raise
            return self._scan.rescued(function, args, kwargs or {}, error)


class Scan(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self._dtype, self._device = dtype, device
        self._modules: list[str] = []
        self._too_large = WeakIdKeyDictionary()
        #: The last error that no other dtype or device got round.
        self.hopeless: Exception | None = None
        self.incidents: dict[tuple[str, str, str], Incident] = {}

    def note(self, kind: str, op: str, message: str, works_as: str = "") -> None:
        module = module_path(self._modules[-1] if self._modules else "")
        self.incidents.setdefault((kind, module, op), Incident(kind, module, op, message, works_as))

    @contextmanager
    def watching(self, root: torch.nn.Module) -> Iterator[None]:
        """After an error the stack of modules still ends with the one that raised it."""

        def enter(name: str, *_: Any) -> None:
            self._modules.append(name)

        def leave(*_: Any) -> None:
            self._modules.pop()

        parts = [(name, part) for name, part in root.named_modules() if not isinstance(part, torch.jit.ScriptModule)]
        hooks = [part.register_forward_pre_hook(partial(enter, name)) for name, part in parts]
        hooks += [part.register_forward_hook(leave) for _, part in parts]
        try:
            with self, _Composites(self):
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def _narrowed(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        leaf = leaf.to(self._device)
        if leaf.dtype != torch.float32:
            return leaf
        narrow = leaf.to(self._dtype)
        if bool((torch.isinf(narrow) & torch.isfinite(leaf)).any()):
            self._too_large[leaf] = True
            return leaf
        return narrow

    def _wider(self, op: Any, args: Any, kwargs: Any, to_cpu: bool = False) -> Any:
        wide_args, wide_kwargs = tree_map(partial(_moved, to_cpu=to_cpu), (args, kwargs))
        result = op(*wide_args, **wide_kwargs)
        if (
            hasattr(op, "_schema")
            and op._schema.is_mutable
            and isinstance(args[0], torch.Tensor)
            and result is wide_args[0]
        ):
            return args[0].copy_(result)
        return tree_map(self._narrowed, result)

    def rescued(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        name, message = getattr(op, "overloadpacket", op).__name__, message_of(error)
        for to_cpu in dict.fromkeys((False, self._device != "cpu")):
            try:
                result = self._wider(op, args, kwargs, to_cpu)
            except Exception:
                continue
            mixed = len({tensor.dtype for tensor in _tensors((args, kwargs)) if tensor.is_floating_point()}) > 1
            kind = (
                OVERFLOW
                if "without overflow" in message
                else FAILS
                if mixed and "not implemented" not in message
                else NO_KERNEL
            )
            self.note(kind, name, message, "cpu" if to_cpu else "float32")
            return result
        self.note(FAILS, name, message)
        self.hopeless = error
        raise error

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(tensor in self._too_large for tensor in _tensors((args, kwargs))):
            return self._wider(op, args, kwargs)
        name = op.overloadpacket.__name__
        watched = self._dtype == torch.float16 and "empty" not in name and not op.is_view
        before = (
            tree_map(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, args)
            if watched and op._schema.is_mutable
            else args
        )
        try:
            result = op(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            result = self.rescued(op, args, kwargs, error)
            if any(tensor in self._too_large for tensor in _tensors(result)):
                self.note(OVERFLOW, name, "its result does not fit float16", "float32")
            return result
        if not watched or _finite(result) or not _finite((before, kwargs)):
            return result
        wide_args, wide_kwargs = tree_map(partial(_moved, to_cpu=False), (before, kwargs))
        wide = op(*wide_args, **wide_kwargs)
        if not _finite(wide):  # infinity is what it means to give, as in a mask
            return result
        largest = max(float(tensor.abs().max()) for tensor in _tensors(wide) if tensor.numel())
        self.note(OVERFLOW, name, f"it gives NaN or infinity in float16, and up to {largest:.3g} in float32", "float32")
        return result.nan_to_num_() if op._schema.is_mutable else tree_map(self._narrowed, wide)
