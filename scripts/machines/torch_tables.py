"""What torch's ``op_db``, ``module_db`` and ``native_functions.yaml`` declare of CUDA and MPS.

They need no device. A cell that they say nothing certain of is left out, and so is unknown.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import Any
from unittest import mock

import torch
import yaml

from matrix.catalog import Catalog
from probes.api.outcome import Cell, Outcome, Status
from probes.backends.torch import kernels
from probes.dtypes import FLOATS
from probes.modes import BACKWARD
from probes.ops import OPS

#: The entry and its variant, where the cell's own name or its function's is not that.
_ENTRIES = {
    **{op: ("nn.functional.pad", mode) for op, mode in (("pad", "constant"), ("pad_reflect", "reflect"))},
    **{f"pad_{mode}": ("nn.functional.pad", mode) for mode in ("replicate", "circular")},
    **{f"resize_{mode}": ("nn.functional.interpolate", mode) for mode in ("nearest", "bicubic", "trilinear")},
    "resize": ("nn.functional.interpolate", "bilinear"),
    "resize_linear1d": ("nn.functional.interpolate", "linear"),
    "resize_antialias": ("_upsample_bilinear2d_aa", ""),
    "div": ("div", "no_rounding_mode"),
    "scatter_max": ("scatter_reduce", "amax"),
    "equal": ("eq", ""),
    "greater": ("gt", ""),
    "greater_equal": ("ge", ""),
    "less": ("lt", ""),
    "less_equal": ("le", ""),
    "right_shift": ("bitwise_right_shift", ""),
    "gather_nd": ("__getitem__", ""),
}
_MODULES = {"lstm": "nn.LSTM", "gru": "nn.GRU", "rnn": "nn.RNN"}
_ONLY_ON_CPU = re.compile("cpu|mkldnn")


@cache
def _op_db(capability: tuple[int, int]) -> dict[tuple[str, str], Any]:
    """It is built once in a process, with the card that torch.cuda then shows."""
    cuda: Any = import_module("torch.testing._internal.common_cuda")
    flags = {name: re.fullmatch(r"SM(\d+)(\d)OrLater", name) for name in vars(cuda)}
    met = {name: capability >= (int(least[1]), int(least[2])) for name, least in flags.items() if least}
    with mock.patch.dict(vars(cuda), met):
        entries = import_module("torch.testing._internal.common_methods_invocations").op_db
    return {(entry.name, entry.variant_test_name): entry for entry in entries}


def _entry(op: str, catalog: Catalog, capability: tuple[int, int]) -> Any:
    op_db = _op_db(capability)
    names = dict.fromkeys(filter(None, (catalog.ops[op].get("torch_name"), op)))
    spellings = [(f"{module}{name}", "") for name in names for module in ("nn.functional.", "fft.", "linalg.", "")]
    return next((op_db[key] for key in ([_ENTRIES[op]] if op in _ENTRIES else spellings) if key in op_db), None)


def _lists(entry: Any, cell: Cell, device: str) -> bool:
    dtype = getattr(torch, cell.dtype)
    has_gradient = cell.mode != BACKWARD or dtype in entry.supported_backward_dtypes(device)
    return dtype in entry.supported_dtypes(device) and has_gradient


def _of_module(cell: Cell) -> Iterator[Outcome]:
    """module_db lists the dtypes that are tested, and not all that work."""
    modules = import_module("torch.testing._internal.common_modules").module_db
    entry = next(one for one in modules if one.name == _MODULES[cell.op])
    if getattr(torch, cell.dtype) in entry.supported_dtypes(cell.device):
        yield Outcome(cell, Status.OK)


def _with_entries(
    on_cpu: Mapping[Cell, Outcome], catalog: Catalog, capability: tuple[int, int]
) -> Iterator[tuple[Cell, Any]]:
    """An entry stands for a cell only where it is right about that cell on the CPU."""
    for cell, outcome in on_cpu.items():
        entry = None if catalog.is_quantized(cell) else _entry(cell.op, catalog, capability)
        if cell.op in _MODULES or (entry and _lists(entry, cell, "cpu") == (outcome.status is not Status.UNSUPPORTED)):
            yield cell, entry


def for_cuda(on_cpu: Mapping[Cell, Outcome], catalog: Catalog, capability: tuple[int, int]) -> Iterator[Outcome]:
    """torch's own tests hold these lists to be exact. cuFFT has float16 only at sizes that are powers of two."""
    for on_the_cpu, entry in _with_entries(on_cpu, catalog, capability):
        cell = on_the_cpu._replace(device="cuda")
        if cell.op in _MODULES:
            yield from _of_module(cell)
        elif not _lists(entry, cell, "cuda"):
            yield Outcome(cell, Status.UNSUPPORTED, "run", "torch's own tests list no such kernel for CUDA")
        elif (catalog.family(cell.op), cell.dtype) != ("fft", "float16"):
            yield Outcome(cell, Status.OK)


@cache
def _dispatch_keys() -> dict[str, str]:
    """By op, for all its overloads. One with no dispatch is made of other ops."""
    keys: dict[str, str] = {}
    source = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    for function in yaml.safe_load(source):
        name = re.split(r"[.(]", function["func"])[0].rstrip("_")
        own = function.get("dispatch") or ({} if "structured_delegate" in function else ["Composite"])
        keys[name] = " ".join([keys.get(name, ""), *own])
    return keys


def _lacks_mps_kernel(op: str) -> bool:
    used = [kernel for _, kernel in kernels.dispatched(OPS[op]) if not _ONLY_ON_CPU.search(kernel)]
    return any(not re.search(r"\bMPS|Composite", _dispatch_keys().get(kernel, "Composite")) for kernel in used)


def _is_expected_to_fail_on_mps(entry: Any) -> bool:
    marks = (mark for mark in entry.decorators if getattr(mark, "device_type", None) == "mps" and mark.active_if)
    return any(mark.test_name in (None, "test_dtypes") and not mark.dtypes for mark in marks)


def for_mps(on_cpu: Mapping[Cell, Outcome], catalog: Catalog) -> Iterator[Outcome]:
    """Off a Mac op_db's lists are incomplete, so a dtype that they lack is unknown, and an op needs both tables."""
    for on_the_cpu, entry in _with_entries(on_cpu, catalog, (0, 0)):
        cell = on_the_cpu._replace(device="mps")
        if cell.op in _MODULES:
            yield from _of_module(cell)
        elif _lacks_mps_kernel(cell.op) and _is_expected_to_fail_on_mps(entry):
            yield Outcome(cell, Status.UNSUPPORTED, "run", "torch has no such kernel for MPS")
        elif cell.dtype not in FLOATS and _is_expected_to_fail_on_mps(entry):  # its list of integers is known to be off
            continue
        elif _lists(entry, cell, "mps") and not _lacks_mps_kernel(cell.op):
            yield Outcome(cell, Status.OK)
