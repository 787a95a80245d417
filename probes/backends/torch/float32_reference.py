"""The true values of float16 tensors that overflowed, kept in float32 beside them.

They go by storage, so that views, in-place ops and what autograd saved all find them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from probes.backends.torch.retry import converter, wider

_widened = converter(wider)


def has_values(tensor: torch.Tensor) -> bool:
    """Of floats that can be read."""
    dispatches_itself = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if dispatches_itself or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor._is_zerotensor())
    return plain and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def is_finite(tensor: torch.Tensor) -> bool:
    """By its sum or else its extremes, which take no memory. Older MPS kernels lose a NaN in those."""
    if not has_values(tensor):
        return True
    if tensor.device.type == "mps":
        return bool(tensor.isfinite().all())
    return math.isfinite(tensor.sum().item()) or all(
        math.isfinite(end.item()) for end in (tensor.amax(), tensor.amin())
    )


class Float32Reference:
    def __init__(self) -> None:
        self._kept: dict[int, tuple[StorageWeakRef, torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def of(self, leaf: Any) -> torch.Tensor | None:
        if not (self._kept and isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float16 and has_values(leaf)):
            return None
        _, whole = self._kept.get(leaf.untyped_storage()._cdata, (None, None))
        if whole is None or 2 * whole.numel() != leaf.untyped_storage().nbytes():
            return None
        return whole.as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())

    def widened(self, leaf: Any) -> Any:
        kept = self.of(leaf)
        return _widened(leaf) if kept is None else kept

    def forget(self, tensor: torch.Tensor) -> None:
        if self.of(tensor) is not None:
            del self._kept[tensor.untyped_storage()._cdata]

    def keep(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """``tensor`` has just been given these values, as far as they fit."""
        if tensor.dtype != torch.float16 or (self.of(tensor) is None and not lost(tensor, values).any()):
            return
        storage = tensor.untyped_storage()
        if self.of(tensor) is None:
            self._kept = {key: entry for key, entry in self._kept.items() if not entry[0].expired()}
            whole = tensor.detach().as_strided((storage.nbytes() // 2,), (1,), 0).float()
            self._kept[storage._cdata] = StorageWeakRef(storage), whole
        whole = self._kept[storage._cdata][1]
        whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(values)
        if not lost(whole.half(), whole).any():
            del self._kept[storage._cdata]


def lost(narrow: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
    """Where only the narrow one is NaN or infinite. Elsewhere infinity is what is meant, as in a mask."""
    return ~torch.isfinite(narrow) & torch.isfinite(wide).to(narrow.device)
