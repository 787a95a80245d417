"""Fold a model's faults into one finding for each cause."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from doctor.diagnosis import releases
from doctor.diagnosis.catalogue import GRAPH_FAULTS, MODULE_FAULTS, Entry
from doctor.report import Finding, Path, Severity
from doctor.wording import count, gist, listed, some
from matrix import atlas
from matrix.catalog import Catalog
from matrix.environment import Environment
from matrix.op_names import op_for_kernel
from probes import dtypes
from probes.api.faults import Fault, SourceLine
from probes.api.outcome import Cell

_EXAMPLES = 3
_ORDER = list({**GRAPH_FAULTS, **MODULE_FAULTS})
_MAY_COME_FROM_INPUTS = ("run-failure", "frozen-size", "not-finite", "inaccurate", "nothing-compared")
_IN_OUR_WORDS = ("frozen-branch", "frozen-value", "unproven-sizes", "inaccurate", "differs-from-original")


def _is_from_a_pass(fault: Fault) -> bool:
    return bool(fault.module) and fault.kind in MODULE_FAULTS


def _fallbacks(faults: Sequence[Fault]) -> str:
    return listed(("on the CPU" if fault.works_as == "cpu" else f"in {fault.works_as}" for fault in faults), "or")


def _lines(faults: Sequence[Fault]) -> list[SourceLine]:
    """Each fault's nearest line, and then the lines that called those."""
    return list(dict.fromkeys(line for lines in zip_longest(*(one.where for one in faults)) for line in lines if line))


def _of_graph(faults: Sequence[Fault], repair: str) -> Finding:
    first, entry = faults[0], GRAPH_FAULTS[faults[0].kind]
    places = list(dict.fromkeys(fault.place for fault in faults if fault.place))
    ops = some((f"{fault.op} in {fault.dtype}" if fault.dtype else fault.op for fault in faults), 2)
    examples: dict[object, str] = {}
    for fault in (fault for fault in faults if fault.detail):
        detail = fault.detail if fault.kind in _IN_OUR_WORDS else gist(fault.detail, 260)
        key = fault.op, fault.dtype, fault.where, detail if fault.kind in ("dropped-input", "not-examined") else ""
        examples.setdefault(key, f"{fault.place}: {detail}".removeprefix(": "))
    words = {"target": first.target, "ops": ops, "nodes": count(len(places), "node") if places else "the model"}
    finding = entry.finding(first.kind, words, list(examples.values())[:_EXAMPLES])._replace(where=_lines(faults))
    if all(fault.works_as for fault in faults):
        finding = finding._replace(fix=f"{finding.fix} It runs {_fallbacks(faults)} (checked).")
    if repair and entry.repair is not None:
        finding = finding._replace(command=f"{repair} {entry.repair}".strip())
    return finding


def called(fault: Fault) -> str:
    """The op by the name that the model calls it by, if it has one."""
    name = fault.function if fault.function and not fault.function.startswith("__") else fault.op
    return f"{name} (backward)" if fault.backward and "backward" not in name else name


def words_for(faults: Sequence[Fault]) -> dict[str, str]:
    """The fields of ``MODULE_FAULTS``."""
    return {
        "target": faults[0].target,
        "ops": some(map(called, faults)),
        "nodes": count(len({fault.module for fault in faults}), "module"),
        "dtype": listed(fault.dtype for fault in faults),
        "fallbacks": _fallbacks(faults),
        "tensors": "",
    }


def _example(op: str, faults: Sequence[Fault]) -> str:
    modules = some(fault.module for fault in faults if fault.module)
    return f"{op}{modules and f' in {modules}'}: {gist(faults[0].detail, 260)}".removeprefix(": ")


def of_modules(faults: Sequence[Fault], entry: Entry, words: Mapping[str, str]) -> Finding:
    """``words`` come before those of ``words_for``."""
    by_op: dict[str, list[Fault]] = {}
    for fault in faults:
        by_op.setdefault(called(fault), []).append(fault)
    in_modules = [fault for fault in faults if fault.module]
    evidence = list(dict.fromkeys(f"{fault.module} ({called(fault)})" for fault in in_modules))
    finding = entry.finding(faults[0].kind, {**words_for(faults), **words}, [_example(*pair) for pair in by_op.items()])
    modules = list(dict.fromkeys(fault.module for fault in in_modules))
    return finding._replace(nodes=modules, evidence=evidence, where=_lines(faults))


def fold_pass(faults: Sequence[Fault], tensors: str) -> list[Finding]:
    """For one pass of a live model. ``tensors`` says which dtypes and devices it had."""
    groups = {kind: [fault for fault in faults if fault.kind == kind] for kind in MODULE_FAULTS}
    return [of_modules(group, MODULE_FAULTS[kind], {"tensors": tensors}) for kind, group in groups.items() if group]


def _with_releases(finding: Finding, faults: Sequence[Fault], path: Path, environment: Environment | None) -> Finding:
    """Add what the atlas knows of the ops, or of the version, that the runtime lacks."""
    advice = releases.Advice()
    if finding.id in ("no-kernel", "crash"):
        catalog, info = Catalog(use_cache=False), environment and environment.backends.get(path.backend)
        ops = {
            (op_for_kernel(op, catalog), dtype): None
            for op, dtype in dict.fromkeys((one.op, one.dtype) for one in faults)
        }
        cells = [Cell(path.backend, path.device, dtypes.canonical(dtype), op) for op, dtype in ops if op]
        advice = releases.advise(cells, info.version if info else "")
    elif path.backend == releases.ONNX_RUNTIME:
        limits = (fault.limit for fault in faults if fault.limit and fault.limit.domain in ("", "ir"))
        each = [releases.for_format(limit.domain or "opset", limit.needed) for limit in limits]
        advice = max(each, key=lambda one: (not one.release, atlas.parse_version(one.release)), default=advice)
    # Unless the interpreter is known, a command might upgrade another one.
    return releases.added(
        finding, advice if environment else advice._replace(release=""), path.backend, environment or ()
    )


def fold(
    found: Iterable[tuple[Fault, Path | None]],
    severity: Severity,
    environment: Environment | None = None,
    synthetic: bool = False,
    repair: str = "",
) -> list[Finding]:
    """``found`` has each fault with the path that met it, if one did. ``repair`` is the command for this model."""
    groups: dict[tuple[int, str, bool], list[tuple[Fault, Path | None]]] = {}
    for fault, path in found:
        groups.setdefault((_ORDER.index(fault.kind), fault.target, _is_from_a_pass(fault)), []).append((fault, path))
    findings = []
    for _, group in sorted(groups.items(), key=lambda item: item[0][0]):
        faults = list(dict.fromkeys(fault for fault, _ in group))
        is_from_a_pass = _is_from_a_pass(faults[0])
        finding = of_modules(faults, MODULE_FAULTS[faults[0].kind], {}) if is_from_a_pass else _of_graph(faults, repair)
        if synthetic and finding.id in _MAY_COME_FROM_INPUTS:
            doubt = "The inputs were made up, and may be the cause: give real ones with --inputs."
            finding = finding._replace(cause=f"{finding.cause}\n{doubt}".strip())
        places = list(dict.fromkeys(fault.place for fault in faults if fault.place))
        paths = [path for _, path in group if path]
        level = Severity.INFO if finding.severity is Severity.INFO else severity
        finding = finding._replace(severity=level, nodes=places, evidence=list({path.id: None for path in paths}))
        findings.append(_with_releases(finding, faults, paths[0], environment) if paths else finding)
    return findings


def summarize(faults: Sequence[Fault]) -> str:
    """In a few words, for the row of a path."""
    kinds = some((kind.replace("-", " ") for kind in _ORDER if any(fault.kind == kind for fault in faults)), 2)
    places = {fault.place for fault in faults if fault.place}
    if faults[0].where and not places:
        return f"{kinds} at {faults[0].where[0].place}"
    return f"{kinds} in {count(len(places), 'node')}" if places else f"{kinds}: {gist(faults[0].detail, 140)}"
