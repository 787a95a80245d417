"""Write a recipe's package into the job's folder, and judge what was saved, not what was planned."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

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
from probes.models.fidelity import Fidelity
from probes.outcome import OK, WRONG

_ROUNDS = 7
#: By layer: the digest of its values, and its bits.
Promises = Mapping[str, tuple[str, int]]


def original(converted: Converted) -> Entrant:
    return {"runtime": "torch", "source": converted.job.model.source, "settings": {"threads": machine.threads()}}


def palettized(converted: Converted, ledger: Ledger, recipe: Recipe) -> tuple[Package, Promises]:
    lab, package = converted.job.lab, converted.package
    if recipe == ledger.whole:
        return package, {}
    converted.job.say(f"writing the package with {ledger.average(recipe):.2f} bits a weight, and reading it back")
    arguments = {"path": package.path, "recipe": ledger.changes(recipe), "folder": workspace(lab)}
    made = ask(lab, "palettes:write", "Writing", **arguments)
    wanted = zip(ledger.layers, recipe, strict=True)
    return package._replace(path=made["path"]), {one.name: (made["digests"][one.key], bits) for one, bits in wanted}


def _read_back(converted: Converted, saved: Package, promises: Promises, gate: Gate | None) -> Fidelity:
    """coremltools skips a weight in silence, so each must be found again with its values and its bits."""
    job = converted.job
    ask(job.lab, "measuring:forget", "Verifying")
    stored = {tuple(weight) for weight in ask(job.lab, "palettes:read_back", "Verifying", path=saved.path)}
    if lost := [name for name, promise in promises.items() if promise not in stored]:
        raise Failed(WRONG, f"the saved package does not have the recipe's bits in {some(lost)}")
    found = saved.replayed(job.lab, converted.track.verification, job.logits)
    if miss := gate.miss(found) if gate else found.fault and found.describe():
        raise Failed(WRONG, f"with its stored weights: {miss}")
    return found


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


class Draft(NamedTuple):
    package: Package
    path: Path
    promises: Promises
    #: The contents of the JSON files beside the package, by name.
    beside: Mapping[str, Any]


def deliver(converted: Converted, draft: Draft, gate: Gate | None, runs: bool) -> Path:
    """Fill the job's folder. Raises ``Failed`` if what it then holds is not right."""
    job, track = converted.job, converted.track
    package, path, promises, beside = draft
    settings = usage.settings(Device(path.device), path.dtype, machine.threads(), package.inputs)
    entrant = {"runtime": "coreml", "path": package.path, "settings": settings, "outputs": package.outputs}
    candidate, measured = Candidate(path, entrant, size=size_of(package.path)), dict(path.measured or {})
    folder.fill(job, entrant, path)
    for name, content in beside.items():
        files.write_text(os.path.join(job.folder, name), f"{json.dumps(content, indent=1)}\n")
    pairs = samples.store(job.folder, track.verification)
    if converted.fidelity:
        saved = package._replace(path=os.path.join(job.folder, os.path.basename(package.path)))
        candidate.fidelity = found = _read_back(converted, saved, promises, gate)
        measured["weights_snr_db"] = round(found.snr_db, 1)
        measured["samples_snr_db"] = round(saved.replayed(job.lab, pairs, job.logits).snr_db, 1)
        ask(job.lab, "measuring:forget", "Verifying")
    if runs:
        _run_on_this_mac(converted, candidate, gate)
    reported = candidate.reported()
    reported = reported._replace(measured={**measured, **(reported.measured or {})})
    folder.describe(job, entrant, reported)
    return reported
