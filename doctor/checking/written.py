"""Check a folder that ``optimize`` wrote, perhaps on another machine: is it whole, and does it run and stay right?"""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from doctor.checking import faults
from doctor.checking.bench import Target
from doctor.checking.faults import Fault
from doctor.models import inputs
from doctor.models.opened import Opened, workspace
from doctor.optimizing import manifest
from doctor.optimizing.track import Failed, value_of
from doctor.palettizing import samples
from doctor.palettizing.package import Package, ask
from doctor.palettizing.target import newest_known
from doctor.report import ERROR, Finding, Path
from doctor.wording import count, gist
from matrix.errors import UsageError
from matrix.jobs import Request
from matrix.lab import Lab
from matrix.selection import Filters
from probes.backends import BACKENDS
from probes.backends.coreml import targets
from probes.models import calls, fidelity
from probes.models.signature import Port
from probes.outcome import EMULATED, OK, SKIPPED, UNAVAILABLE, UNVERIFIED, WRONG

#: A replay repeats itself, but for the last bits of float32, which decide only above the cap.
_REPLAY_DB, _CAP_DB = 1.0, 60.0


def parts(folder: str, component: str | None) -> dict[str, str]:
    """The folders of a pipeline's components by name. Any other result is one part, with no name."""
    names = manifest.read(folder).get("components", [])
    if component and component not in names:
        raise UsageError(f"{folder} has no component '{component}'." + f" It has: {', '.join(names)}." * bool(names))
    return {name: os.path.join(folder, name) for name in names if component in (None, name)} or {"": folder}


class Written:
    def __init__(self, lab: Lab, folder: str, options: Namespace, component: str) -> None:
        self._lab, self._folder, self._options = lab, folder, options
        found = self._manifest = manifest.read(folder)
        manifest.ensure_whole(folder, found)
        try:
            self._runtime, self._measured = found["runtime"], dict(found["measurements"])
            self._target = Target(*(str(found["path"][name]) for name in Target._fields))
            self._ports = [Port(**port) for port in found["inputs"]]
            self._title, self._gate_db = self._target.title, found["goal"]["snr_db"]
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{folder} is not a whole result of `doctor optimize`: its manifest is damaged.") from None
        if "torch" in BACKENDS[self._runtime].opens and not options.trust:
            raise UsageError(f"{folder} holds pickles, which can run any code. Add --trust if you trust its source.")
        variant = str(found["path"].get("id", "")).partition("#")[2]
        self._path = Path(*self._target, OK, component=component, variant=variant)
        self._pairs = samples.stored(folder)
        self.notes: list[str] = []

    def _own_calls(self) -> list[str]:
        """The user's, or made-up ones where the folder has no samples. There is nothing to compare these with."""
        options = self._options
        if self._pairs and not (options.inputs or options.shape):
            return []
        model = Opened(self._folder, {"path": os.path.join(self._folder, self._manifest["model"])}, self._ports, "")
        given = inputs.gather(self._lab, model, options.inputs, options.shape)
        self.notes.append(f"{given.note} Without the original, only their being finite was judged.")
        return given.paths

    def _run(self, paths: Sequence[str]) -> list[str]:
        output = os.path.join(workspace(self._lab), "out")
        arguments = {"folder": self._folder, "runtime": self._runtime, "inputs": paths, "output": output}
        value_of(self._lab.submit([Request(self._runtime, "probes.models.written:run", arguments, fresh=True)])[0])
        return [f"{output}.{number}.npz" for number in range(len(paths))]

    def _ran(self) -> Path:
        results = self._run([*(call for call, _ in self._pairs), *self._own_calls()])
        for name, values in (item for file in results[len(self._pairs) :] for item in calls.load(file).items()):
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise Failed(WRONG, f"output '{name}' holds NaN")
        emulated = self._manifest["path"].get("status") == EMULATED
        path = self._path._replace(status=EMULATED if emulated else OK, reason="loads and runs")
        if not self._pairs:
            return path
        self.notes.append(f"Compared with the original's outputs on {count(len(self._pairs), 'stored call')}.")
        runs = (tuple(map(calls.load, (*pair, own))) for pair, own in zip(self._pairs, results, strict=False))
        found = fidelity.measure(((one, two, three) for one, two, three in runs), self._manifest.get("logits", ()))
        if miss := samples.miss(found, self._measured.get("samples_snr_db"), self._gate_db):
            raise Failed(WRONG, miss)
        return path._replace(reason=f"{found.snr_db:.0f} dB", snr_db=round(found.snr_db, 1))

    def _replayed(self) -> Path:
        """Where Core ML cannot run the package, its weights can still be held to what they gave when written."""
        path, before = self._path._replace(status=UNVERIFIED), self._measured.get("samples_snr_db")
        self.notes.append(f"Not measured: Core ML's own arithmetic and speed, for which it takes {self._needs}.")
        if before is None or not self._pairs:
            return path._replace(reason="cannot be run here")
        file, names = os.path.join(self._folder, self._manifest["model"]), [port.name for port in self._ports]
        package = Package(file, names, self._manifest["outputs"])
        found = package.replayed(self._lab, self._pairs, self._manifest.get("logits", ()))
        if found.snr_db < min(before, _CAP_DB) - _REPLAY_DB:
            raise Failed(WRONG, f"{found.describe()}, and had {before} dB when it was written")
        self.notes.append(f"Measured: the error of its weights, on {count(len(self._pairs), 'stored call')}.")
        reason = f"cannot be run here; its weights give {found.snr_db:.0f} dB"
        return path._replace(reason=reason, snr_db=round(found.snr_db, 1))

    @property
    def _release(self) -> int:
        """That a Core ML package was made for."""
        return targets.NAMES.get(self._measured.get("target", ""), targets.PROGRAMS)

    @property
    def _needs(self) -> str:
        return f"macOS {targets.RELEASES[self._release][0]} or later"

    def check(self, filters: Filters) -> tuple[Path, list[Finding]]:
        if not filters.admit(*self._target):
            return self._path._replace(status=SKIPPED, reason="the folder holds only that path"), []
        if problem := self._lab.backend(self._runtime).why_unavailable(self._target.device):
            return self._path._replace(status=UNAVAILABLE, reason=gist(problem, 100)), []
        if self._runtime == "coreml" and self._release > newest_known(self._lab):
            reason = f"it takes coremltools {targets.RELEASES[self._release][2]} or later to open this package"
            return self._path._replace(status=UNAVAILABLE, reason=reason), []
        try:
            elsewhere = self._runtime == "coreml" and ask(self._lab, "targets:newest_here", "Reading") < self._release
            return self._replayed() if elsewhere else self._ran(), []
        except Failed as failure:
            kind = "inaccurate" if failure.status == WRONG else "model-fails"
            path = self._path._replace(status=failure.status, reason=gist(str(failure), 100))
            (finding,) = faults.fold([(Fault(kind, detail=str(failure), target=self._title), path.id)], ERROR)
            return path, [
                finding._replace(fix="Copy the whole folder again, or run `doctor optimize` on this machine.")
            ]
