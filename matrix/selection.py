"""From the user's names and globs to cells."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from matrix.catalog import Catalog
from matrix.errors import UsageError, suggestion
from probes import dtypes
from probes.api.outcome import Cell, id_matches
from probes.backends import BACKENDS
from probes.modes import FORWARD, MODES

KINDS = ("backend", "device", "dtype", "op")
FILTER_KINDS = (*KINDS, "mode")
#: Where nearly all of a model's time goes.
HEAVY_OPS = ("matmul", "conv2d")
CORE_DTYPES = ("float32", "float16", "bfloat16")
DEVICES = tuple(dict.fromkeys(device for backend in BACKENDS.values() for device in backend.devices))
_BACKEND_ALIASES = {"pytorch": "torch", "ort": "onnxruntime", "ov": "openvino", "coremltools": "coreml"}


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def _spelled(kind: str, name: object) -> str:
    if kind == "dtype" and not is_glob(str(name)):
        return dtypes.canonical(name)
    text = str(name).strip().lower()
    if kind == "device":
        return re.sub(r"[:.]0$", "", text)
    return _BACKEND_ALIASES.get(text, text) if kind == "backend" else text


def _known(kind: str, catalog: Catalog) -> Sequence[str]:
    names = tuple(BACKENDS), DEVICES, dtypes.KNOWN, tuple(catalog.ops), (FORWARD, *MODES)
    return names[FILTER_KINDS.index(kind)]


def checked(kind: str, name: object, catalog: Catalog) -> str:
    """The name or glob as optdoctor spells it. One that matches nothing known is bad usage."""
    if kind == "op" and not is_glob(str(name)):
        from matrix.op_names import op_for_user_name

        name = op_for_user_name(str(name).strip(), catalog) or name
    pattern, known = _spelled(kind, name), _known(kind, catalog)
    family = re.sub(r"\.\d+$", "", pattern) if kind == "device" else pattern  # OpenVINO's gpu.1
    if family in known or any(fnmatchcase(candidate, family) for candidate in known):
        return pattern
    listing = "`doctor list` shows them all." if kind == "op" else f"Known: {', '.join(known)}."
    aliases = dtypes.ALIASES if kind == "dtype" else {}
    hint = suggestion(pattern.strip("*"), [*known, *aliases], listing)
    for alias, full in aliases.items():
        hint = hint.replace(f"'{alias}'", f"'{full}'")
    raise UsageError(f"no {kind} matches '{name}'. {hint}" if is_glob(pattern) else f"unknown {kind} '{name}'. {hint}")


def _checked_requirement(glob: str, catalog: Catalog) -> str:
    plain, _, mode = glob.strip().partition("@")
    parts, mode = plain.split("/"), mode and checked("mode", mode, catalog)
    if len(parts) == len(KINDS):
        parts = [checked(kind, part, catalog) for kind, part in zip(KINDS, parts, strict=True)]
    else:
        parts = [dtypes.ALIASES.get(part.lower(), part.lower()) for part in parts]
    return "/".join(parts) + (f"@{mode}" if mode else "")


def named_cell(catalog: Catalog, backend: object, device: object, dtype: object, op: object) -> Cell:
    """The one cell with these parts, however they are spelled. The op may end in a mode, as in ``conv2d@backward``."""
    name, _, mode = str(op).partition("@")
    parts = backend, device, dtype, name, mode or FORWARD
    if globs := [str(part) for part in parts if is_glob(str(part))]:
        raise UsageError(f"'{globs[0]}' is a glob, and one name is needed")
    *plain, mode = (checked(kind, part, catalog) for kind, part in zip(FILTER_KINDS, parts, strict=True))
    cell = Cell(*plain)._replace(mode="" if mode == FORWARD else mode)
    if not catalog.has(cell):
        listing = f"doctor list --op {cell.op}" + (f" --mode {cell.mode}" if cell.mode else "")
        raise UsageError(f"there is no cell {cell.id}. `{listing}` shows its backends and dtypes.")
    return cell


def _names_low_precision(pattern: str) -> bool:
    """``*`` and ``float*`` do not."""
    return "float8" in pattern or "int4" in pattern


def _admits(patterns: Sequence[str], name: str) -> bool:
    return not patterns or name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


class Filters(NamedTuple):
    """Names or globs for each part of a cell's id. An empty one admits everything, but only the plain mode."""

    backends: Sequence[str] = ()
    devices: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    ops: Sequence[str] = ()
    modes: Sequence[str] = ()

    def checked(self, catalog: Catalog) -> Filters:
        split = [[name for item in names for name in str(item).split(",")] for names in self]
        return Filters(
            *([checked(kind, name, catalog) for name in names] for kind, names in zip(FILTER_KINDS, split, strict=True))
        )

    def admit(self, *parts: str) -> bool:
        """Takes a cell's parts from the backend on, as many as there are."""
        return all(_admits(patterns, name) for patterns, name in zip(self, parts, strict=False))

    def backends_asked(self) -> list[str]:
        return [name for name in self.backends if not is_glob(name)]

    def devices_of(self, backend: str, listed: Iterable[str]) -> list[str]:
        """Those listed that match, and absent ones that the user named and this backend could have."""
        devices = [device for device in listed if _admits(self.devices, device)]
        for pattern in self.devices:
            if not any(fnmatchcase(device, pattern) for device in devices):
                could_have = [
                    name for name in BACKENDS[backend].devices if fnmatchcase(name, pattern.partition(".")[0])
                ]
                devices.extend(could_have if is_glob(pattern) else [pattern] * len(could_have))
        return list(dict.fromkeys(devices))


class Selection:
    """The cells that a command runs: those that pass the filters, and those that are required.

    With ``core``, ops and dtypes for which there is no filter are the core ones. A required glob
    covers every cell that it matches within the filters; if there is none, it brings its own.
    """

    def __init__(self, catalog: Catalog, filters: Filters, core: bool = False, required: Sequence[str] = ()) -> None:
        self.catalog = catalog
        self.filters = filters.checked(catalog)
        self._core = core
        self.required = [_checked_requirement(glob, catalog) for glob in required]
        self._scopes = {glob: self._scope(glob, given) for glob, given in zip(self.required, required, strict=True)}
        self.backends = [name for name, backend in BACKENDS.items() if next(self._cells(name, backend.devices), None)]
        if not self.backends:
            raise UsageError(self._why_empty())

    def _why_empty(self) -> str:
        given = ", ".join(
            f"{kind} {' or '.join(names)}" for kind, names in zip(FILTER_KINDS, self.filters, strict=True) if names
        )
        return f"no cell has {given}. `doctor list` shows each op's backends and dtypes."

    def _within(self, filters: Filters, backend: str, listed: Iterable[str]) -> Iterator[Cell]:
        if not filters.admit(backend):
            return
        ops = [op for op in self.catalog.ops if _admits(filters.ops, op)]
        wanted = {dtype for dtype in dtypes.ALL if _admits(filters.dtypes, dtype)}
        if low := list(filter(_names_low_precision, filters.dtypes)):
            wanted.update(dtype for dtype in dtypes.LOW_PRECISION if _admits(low, dtype))
        modes = [mode for mode in ("", *MODES) if _admits(filters.modes or [FORWARD], mode or FORWARD)]
        for device in filters.devices_of(backend, listed):
            for op, mode in product(ops, modes):
                support = self.catalog.support(op, backend)
                if device in (support.get("devices") or [device]):
                    cells = (
                        Cell(backend, device, dtype, op, "", mode) for dtype in support["dtypes"] if dtype in wanted
                    )
                    yield from filter(self.catalog.has, cells) if mode else cells

    def _scope(self, glob: str, given: str) -> Filters:
        named = [part for part in glob.split("/") if part in DEVICES and part not in BACKENDS]
        device = glob.split("/")[1:2] if glob.count("/") == len(KINDS) - 1 else named
        own = [] if device == ["*"] else device
        low = [part for part in glob.split("/") if _names_low_precision(part)]
        by_itself = Filters(devices=own, dtypes=low, modes=glob.split("@")[1:])
        within = Filters(*(asked or its for asked, its in zip(self.filters, by_itself, strict=True)))
        for scope in (within, by_itself):
            cells = (cell for name, backend in BACKENDS.items() for cell in self._within(scope, name, backend.devices))
            if any(id_matches(cell.id, glob) for cell in cells):
                return scope
        raise UsageError(
            f"--require '{given}' matches no cell. A cell's id is backend/device/dtype/op: torch/cpu/float16/conv2d."
        )

    def _in_core(self, cell: Cell) -> bool:
        if self.filters.ops:
            has_core_dtype = not set(CORE_DTYPES).isdisjoint(self.catalog.support(cell.op, cell.backend)["dtypes"])
        elif cell.op not in self.catalog.core:
            return False
        else:
            has_core_dtype = True
        is_core = cell.dtype in CORE_DTYPES or self.catalog.is_quantized(cell)
        return is_core or bool(self.filters.dtypes) or not has_core_dtype

    def _required(self, backend: str, listed: Sequence[str]) -> Iterator[Cell]:
        for glob, scope in self._scopes.items():
            yield from (cell for cell in self._within(scope, backend, listed) if self._requires(glob, cell))

    def _cells(self, backend: str, listed: Sequence[str]) -> Iterator[Cell]:
        yield from (
            cell for cell in self._within(self.filters, backend, listed) if not self._core or self._in_core(cell)
        )
        yield from self._required(backend, listed)

    def cells(self, backend: str, listed: Sequence[str]) -> list[Cell]:
        """``listed`` holds the devices that the backend lists here."""
        return list(dict.fromkeys(self._cells(backend, listed)))

    def _requires(self, glob: str, cell: Cell) -> bool:
        """An op that no build has for the CPU is required there only by its own name."""
        is_named = cell.op in (glob.rpartition("/")[2].partition("@")[0], *self.filters.ops)
        return id_matches(cell.id, glob) and (is_named or not self.catalog.lacks_cpu_kernel(cell))

    def is_required(self, cell: Cell) -> bool:
        return any(self._requires(glob, cell) for glob in self.required)

    def details(self, cells: Iterable[Cell]) -> dict[str, list[str]]:
        """For a report: the globs, and the cells that they match and do not require."""
        matched = (cell for cell in cells if any(id_matches(cell.id, glob) for glob in self.required))
        return {"required": self.required, "exempt": [cell.id for cell in matched if not self.is_required(cell)]}
