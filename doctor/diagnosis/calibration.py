"""The findings about a calibration: attributes that a wrapper hides, a replaced ``forward``, and the data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce

from doctor.diagnosis import data
from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, some
from matrix.session import Session, Settings
from probes.api.faults import WHOLE_MODEL
from probes.api.outcome import FAILURES, Cell, Status
from probes.calibration import Comparison
from probes.calibration.examination import Examination
from probes.calibration.wrappers import MissingAttribute

_REMOVE_EVERYWHERE = 'for module in model.modules():\n    vars(module).pop("forward", None)'
_ONE_SHOT = Finding(
    "data-one-shot",
    Severity.WARNING,
    "The data is an iterator that can be read only once",
    "It was not read, so its items were not checked. NNCF goes through the data more than once, "
    "as with ModelType.TRANSFORMER, and then finds it empty.",
    "Give a list, a DataLoader or another iterable that starts again, and check that:",
    "data = list(itertools.islice(data, 300))",
)


def _member(spelled: str, name: str) -> str:
    return f"{spelled}.{name}" if name.isidentifier() else f"getattr({spelled}, {name!r})"


def _lacking(lacks: Sequence[MissingAttribute], checked: bool) -> Finding:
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
    if code:
        fix.append(f"Pass on what the wrapped model has{' (checked)' if checked else ''}:")
    names = [lack.attribute for lack in lacks]
    title = f"{wrapper} lacks {listed(names)}, which the transform needs"
    return Finding(
        "wrapper-lacks-attributes", Severity.ERROR, title, "\n".join(cause), " ".join(fix), "\n".join(code), names
    )


def _by_wrapper(lacks: Iterable[MissingAttribute], checked: bool) -> Iterator[Finding]:
    """``checked`` if the transform ran to its end once they were forwarded."""
    by_wrapper: dict[str, list[MissingAttribute]] = {}
    for lack in lacks:
        by_wrapper.setdefault(lack.wrapper, []).append(lack)
    return (_lacking(found, checked) for found in by_wrapper.values())


def _by_comparison(found: Comparison) -> tuple[Severity | None, str]:
    """A severity, or nothing if the override does no harm, and what was seen."""
    if not found.shows_harm:
        return None, ""
    control = f"The control, which is this model without the override, gets {count(found.control, 'quantizer')}."
    if found.error:
        return Severity.ERROR, f"NNCF raises {gist(found.error).rstrip('.')}. {control}"
    if found.inserted != found.control:
        seen = f"NNCF raises nothing, and inserts {found.inserted} of {found.control} quantizers. {control}"
        return Severity.ERROR, seen
    return Severity.ERROR, f"{control} With it NNCF inserts as many, and their statistics differ from the control's."


def _by_cell(python: str | None) -> tuple[Severity, str]:
    with Session(Settings(python, jobs=1)) as session:
        (outcome,) = session.outcomes([Cell("nncf", "cpu", "bfloat16", "autocast_statistics")])
    if outcome.status in FAILURES and outcome.fallback:
        why = gist(outcome.message).rstrip(":.")
        seen = f"This model could not be tried. A small one with an override fails against its control: {why}."
        return Severity.ERROR, seen
    why = "a small model with an override lost nothing" if outcome.status is Status.OK else gist(outcome.message)
    return Severity.WARNING, f"That was not confirmed: this model could not be tried, and {why.rstrip('.')}."


def _replaced_forward(
    replaced: Mapping[str, bool], comparison: Comparison | None, python: str | None
) -> Iterator[Finding]:
    """``comparison`` is of the model itself. Without one, only an override that does something counts."""
    if comparison is None and not any(replaced.values()):
        return
    severity, seen = _by_comparison(comparison) if comparison else _by_cell(python)
    if not severity:
        return
    modules = [reduce(_member, filter(None, path.split(".")), "model") for path in replaced]
    harm = f"NNCF's statistics {'go' if severity == Severity.ERROR else 'may go'} wrong"
    title = f"{harm}: forward is replaced on the instance ({some(modules, 2)})"
    cause = f"accelerate's mixed precision does that, and it can hide the model from NNCF's tracing.\n{seen}"
    fix = f"Remove the override before you quantize, and calibrate in float32{' (checked)' if comparison else ''}:"
    code = "\n".join(f"del {module}.forward" for module in modules) if len(modules) < 4 else _REMOVE_EVERYWHERE
    yield Finding("autocast-statistics", severity, title, cause, fix, code, [path or WHOLE_MODEL for path in replaced])


def findings_of(found: Examination, python: str | None = None) -> list[Finding]:
    """``python`` is the interpreter that made the examination, if it is not this one."""
    findings = [
        *_by_wrapper(found.missing, checked=bool(found.transformed)),
        *_replaced_forward(found.replaced, found.comparison, python),
    ]
    if found.data is None:
        return findings
    if not found.seen:
        return [*findings, _ONE_SHOT if found.is_one_shot else data.EMPTY]
    return findings + data.findings_of(found.data)
