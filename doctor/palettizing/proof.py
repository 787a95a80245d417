"""Write a recipe's package into the job's folder, and judge what was saved, not what was planned."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from doctor import files
from doctor.models.opened import workspace
from doctor.optimizing import folder
from doctor.optimizing.candidate import Candidate, size_of
from doctor.optimizing.goal import Gate
from doctor.optimizing.track import Entrant, Failed
from doctor.palettizing import samples
from doctor.palettizing.budget import Ledger, Recipe
from doctor.palettizing.conversion import Converted
from doctor.palettizing.package import Package, ask
from doctor.report import Path
from doctor.wording import some
from matrix import machine
from probes.backends.coreml import usage
from probes.backends.spec import Device
from probes.outcome import OK, WRONG

_ROUNDS = 7


def original(converted: Converted) -> Entrant:
    return {"runtime": "torch", "source": converted.job.model.source, "settings": {"threads": machine.threads()}}


def palettized(converted: Converted, ledger: Ledger, recipe: Recipe) -> Package:
    """coremltools skips a weight in silence, so each must be found again with its values and its bits."""
    lab, package = converted.job.lab, converted.package
    if recipe == ledger.whole:
        return package
    converted.job.say(f"writing the package with {ledger.average(recipe):.2f} bits a weight, and reading it back")
    made = ask(
        lab, "palettes:write", "Writing", path=package.path, recipe=ledger.changes(recipe), folder=workspace(lab)
    )
    ask(lab, "measuring:forget", "Writing")
    stored = {tuple(weight) for weight in ask(lab, "palettes:read_back", "Verifying", path=made["path"])}
    wanted = zip(ledger.layers, recipe, strict=True)
    if lost := [layer.name for layer, bits in wanted if (made["digests"][layer.key], bits) not in stored]:
        raise Failed(WRONG, f"the saved package does not have the recipe's bits in {some(lost)}")
    return package._replace(path=made["path"])


def _run_on_this_mac(converted: Converted, candidate: Candidate, gate: Gate | None) -> None:
    job, track, planned = converted.job, converted.track, candidate.fidelity
    job.say("running the folder on Core ML in a fresh process")
    found, odd = track.judge_script("coreml", os.path.join(job.folder, folder.SCRIPT))
    candidate.fidelity = found
    miss = gate.miss(found) if gate else samples.miss(found, planned and planned.snr_db, None)
    if miss or odd.fault:
        raise Failed(WRONG, f"on Core ML: {miss or odd.describe() + ' at another size or padding'}")
    entrants = [original(converted), candidate.entrant]
    candidate.pace = track.race(entrants, _ROUNDS)[1]
    candidate.path = candidate.path._replace(status=OK, reason="")
    for entrant in entrants:
        track.close(entrant)


def deliver(
    converted: Converted, package: Package, path: Path, gate: Gate | None, runs: bool, beside: Mapping[str, Any]
) -> Path:
    """Fill the job's folder, with the JSON files ``beside`` the package. Raises ``Failed`` if it is not right."""
    job, track = converted.job, converted.track
    settings = usage.settings(Device(path.device), path.dtype, machine.threads(), package.inputs)
    entrant = {"runtime": "coreml", "path": package.path, "settings": settings, "outputs": package.outputs}
    candidate, measured = Candidate(path, entrant, size=size_of(package.path)), dict(path.measured or {})
    folder.fill(job, entrant, path)
    for name, content in beside.items():
        files.write_text(os.path.join(job.folder, name), f"{json.dumps(content, indent=1)}\n")
    pairs = samples.store(job.folder, track.verification)
    if converted.fidelity:
        saved = package._replace(path=os.path.join(job.folder, os.path.basename(package.path)))
        candidate.fidelity = found = saved.replayed(job.lab, track.verification, job.logits)
        if miss := gate.miss(found) if gate else found.fault and found.describe():
            raise Failed(WRONG, f"with its stored weights: {miss}")
        measured["weights_snr_db"] = round(found.snr_db, 1)
        measured["samples_snr_db"] = round(saved.replayed(job.lab, pairs, job.logits).snr_db, 1)
        ask(job.lab, "measuring:forget", "Verifying")
    if runs:
        _run_on_this_mac(converted, candidate, gate)
    reported = candidate.reported()
    reported = reported._replace(measured={**measured, **(reported.measured or {})})
    folder.describe(job, entrant, reported)
    return reported
