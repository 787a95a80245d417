"""The findings about what a model is wrapped in: attributes that do not get through, and a replaced ``forward``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from doctor.report import ERROR, WARNING, Finding
from doctor.wording import count, gist, listed, some
from matrix.lab import Lab, Settings
from probes.calibration.wrappers import Lack
from probes.outcome import FAILURES, OK, Cell


def _member(spelled: str, name: str) -> str:
    return f"{spelled}.{name}" if name.isidentifier() else f"getattr({spelled}, {name!r})"


def _lacking(lacks: Sequence[Lack], checked: bool) -> Finding:
    wrapper, variable = lacks[0].wrapper, lacks[0].variable
    owners: dict[tuple[str, str], list[str]] = {}
    for lack in lacks:
        owners.setdefault((reduce(_member, lack.path, variable), lack.owner), []).append(lack.attribute)
    cause = [
        f"The wrapped model has {listed(names)}: it is {where}, of class {owner}."
        if owner
        else f"Nothing that it wraps has {listed(names)}."
        for (where, owner), names in owners.items()
    ]
    code = [
        f"{variable}.{name} = {where}.{name}" for (where, owner), names in owners.items() if owner for name in names
    ]
    absent = [lack.attribute for lack in lacks if not lack.owner]
    fix = [f"Define {listed(absent)} on {wrapper}, or do without."] if absent else []
    fix += [f"Pass on what the wrapped model has{' (checked)' * checked}:"] * bool(code)
    names = [lack.attribute for lack in lacks]
    title = f"{wrapper} lacks {listed(names)}, which the transform needs"
    return Finding("wrapper-lacks-attributes", ERROR, title, "\n".join(cause), " ".join(fix), "\n".join(code), names)


def lacking(lacks: Iterable[Lack], checked: bool) -> Iterator[Finding]:
    """``checked`` if the transform ran to its end once they were lent."""
    by_wrapper: dict[str, list[Lack]] = {}
    for lack in lacks:
        by_wrapper.setdefault(lack.wrapper, []).append(lack)
    return (_lacking(found, checked) for found in by_wrapper.values())


def _by_comparison(found: Any) -> tuple[str, str]:
    """A severity, or nothing if the override does no harm, and what was seen."""
    control = f"The control, which is this model without the override, gets {count(found.control, 'quantizer')}."
    if found.error:
        return ERROR, f"NNCF raises {gist(found.error).rstrip('.')}. {control}"
    if found.inserted != found.control:
        return ERROR, f"NNCF raises nothing, and inserts {found.inserted} of {found.control} quantizers. {control}"
    if not found.same_ranges:
        return ERROR, f"{control} With it NNCF inserts as many, and their statistics differ from the control's."
    return "", ""


def _by_cell() -> tuple[str, str]:
    with Lab(Settings(jobs=1)) as lab:
        (outcome,) = lab.outcomes([Cell("nncf", "cpu", "bfloat16", "autocast_statistics")])
    if outcome.status in FAILURES and outcome.fallback:
        seen = gist(outcome.message).rstrip(":.")
        return ERROR, f"This model could not be tried. A small one with an override fails against its control: {seen}."
    why = "a small model with an override lost nothing" if outcome.status == OK else gist(outcome.message).rstrip(".")
    return WARNING, f"That was not confirmed: this model could not be tried, and {why}."


def replaced_forward(replaced: Mapping[str, bool], comparison: Any) -> Iterator[Finding]:
    """``comparison`` is of the model itself. Without one, only an override that does something counts."""
    if comparison is None and not any(replaced.values()):
        return
    severity, seen = _by_comparison(comparison) if comparison else _by_cell()
    if not severity:
        return
    modules = [reduce(_member, filter(None, path.split(".")), "model") for path in replaced]
    harm = f"NNCF's statistics {'go' if severity == ERROR else 'may go'} wrong"
    yield Finding(
        "autocast-statistics",
        severity,
        f"{harm}: forward is replaced on the instance ({some(modules, 2)})",
        f"accelerate's mixed precision does that, and it can hide the model from NNCF's tracing.\n{seen}",
        f"Remove the override before you quantize, and calibrate in float32{' (checked)' * bool(comparison)}:",
        "\n".join(f"del {module}.forward" for module in modules)
        if len(modules) < 4
        else 'for module in model.modules():\n    vars(module).pop("forward", None)',
        [path or "(model)" for path in replaced],
    )
