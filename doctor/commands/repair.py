"""``doctor repair MODEL -o FILE``: rewrite an ONNX model so that it loads and is right on the target."""

from __future__ import annotations

import sys
from argparse import Namespace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from doctor import files, gates, paths
from doctor.commands import filters_of, open_lab
from doctor.commands.check import MODEL_SECONDS, warm
from doctor.findings import diagnose
from doctor.models import source as sources
from doctor.report import ERROR, Path, Report
from doctor.wording import count, place, typed
from matrix.errors import UsageError
from matrix.lab import Lab
from matrix.selection import Filters, is_glob
from probes.backends import BACKENDS
from probes.outcome import ELSEWHERE, EMULATED, OK, UNSUPPORTED

if TYPE_CHECKING:
    from doctor.checking.bench import Target
    from doctor.models.opened import Opened


def _one_target(filters: Filters) -> Filters:
    """With ONNX Runtime's CPU for what is not named."""
    if any(len(names) > 1 or any(map(is_glob, names)) for names in filters):
        raise UsageError("a repair has one target: give at most one --backend, --device and --dtype, with no glob.")
    able = [name for name, spec in BACKENDS.items() if "onnx" in spec.opens and not spec.needs]
    if filters.backends and filters.backends[0] not in able:
        raise UsageError(f"{filters.backends[0]} does not run ONNX models. A repair's target is {' or '.join(able)}.")
    return filters._replace(backends=filters.backends or able[:1], devices=filters.devices or ["cpu"])


def _dtype(model: Opened, asked: list[str]) -> str:
    if not asked or asked[0] == model.dtype or (asked[0], model.dtype) == ("float16", "float32"):
        return asked[0] if asked else model.dtype
    raise UsageError(
        f"{model.name} is in {model.dtype}, and a repair converts only float32 to float16. "
        "Leave --dtype out to mend it as it is."
    )


def _repair(lab: Lab, options: Namespace, model: Opened, target: Target) -> Report:
    from doctor.checking import faults
    from doctor.checking.bench import Bench
    from doctor.models import inputs
    from doctor.repairing.repairer import Refused, Repairer
    from doctor.repairing.staging import Staging
    from probes.models import PERFECT

    assert model.graph
    with Staging(options.output, [*model.graph.files, *filter(None, [options.inputs])]) as staging:
        given = inputs.gather(lab, model, options.inputs, options.shape, most=16)
        try:
            result = Repairer(Bench(lab, given, options.logits), model, target, staging).run()
        except Refused as refusal:
            path = Path(*target, UNSUPPORTED, str(refusal))
            findings = faults.fold(
                ((fault, path.id) for fault in refusal.faults), ERROR, "", given.made_up, lab.environment
            )
            details: dict[str, object] = {"notes": [given.note, "Nothing was written."], "repairs": [], "output": None}
            return Report(
                "repair",
                False,
                f"{model.name} cannot be repaired: {refusal}",
                lab.environment,
                findings,
                paths=[path],
                details=details,
            )
        written = staging.commit(result.draft)
    snr_db = result.fidelity and round(result.fidelity.snr_db, 1)
    error = "the same results as" if snr_db == PERFECT else f"{snr_db} dB against"
    checked = (
        f"Verified: {error} {result.reference}."
        if result.fidelity
        else "It runs. Its results are random, and were not compared."
    )
    info = lab.backend(target.backend)
    code = (
        BACKENDS[target.backend]
        .part("usage")
        .code(options.output, info.device(target.device), target.dtype, info.version)
    )
    moved = result.runs_as in ELSEWHERE
    path = Path(*target, EMULATED if moved else OK, runs_as=result.runs_as if moved else None, snr_db=snr_db, code=code)
    repairs = [{"summary": summary, "nodes": nodes} for summary, nodes in result.changes.items()]
    notes = [checked, given.note, *(f"Its weights are in {name}, which must travel with it." for name in written[1:])]
    notes += [f"None of it runs on {target.device}: it all goes to {place(str(result.runs_as))}."] * moved
    verdict = f"Wrote {options.output} for {paths.describe(path)}: " + (
        count(len(repairs), "change") if repairs else "nothing needed to change"
    )
    details = {"notes": notes, "repairs": repairs, "output": options.output, "snr_db": snr_db}
    return Report("repair", not moved, verdict, lab.environment, paths=[path], chosen=path, details=details)


def run(options: Namespace) -> Report:
    source = sources.resolve(options.model, trust=True)
    if source["format"] != "onnx":
        raise UsageError(f"{options.model} is not an ONNX file, and only those are repaired. `doctor check` takes it.")
    files.ensure_writable(options.output, (source["path"],))
    if not find_spec("onnx_ir"):
        raise UsageError(
            f"a repair needs onnx-ir, the `repair` extra. Add it with: {typed(sys.executable)} -m pip install onnx-ir"
        )
    with open_lab(options, MODEL_SECONDS) as lab:
        filters = _one_target(filters_of(options).checked(lab.catalog))
        warm(lab, source, filters)
        from doctor.checking.bench import Target
        from doctor.models.opened import open_onnx

        model = open_onnx(source["path"])
        target = Target(filters.backends[0], filters.devices[0], _dtype(model, list(filters.dtypes)))
        lab.backend(target.backend)
        if absent := gates.absent(filters, lab.environment):
            return Report(
                "repair",
                False,
                absent,
                lab.environment,
                diagnose(lab.environment, [], lab.catalog),
                details={"repairs": [], "output": None},
            )
        return _repair(lab, options, model, target)
