"""Write a result: the model, its manifest, and a script that runs it without optdoctor."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from importlib.resources import files as resources
from typing import Any

from doctor import __version__, files
from doctor.optimizing import manifest
from doctor.optimizing.job import Job
from doctor.optimizing.samples import is_calibrated
from doctor.optimizing.track import Entrant
from doctor.privacy import scrubbed
from doctor.report import Path
from probes.models import calls

SCRIPT = "run.py"
_FUTURE = "from __future__ import annotations\n"
_HEAD = f'''"""Runs the model in this folder, with the settings in {manifest.NAME} that it was measured with.

    python {SCRIPT} INPUTS.npz [OUTPUTS.npz]

In Python, ``load()`` gives a function from arrays by name to arrays by name.
"""

{_FUTURE}
'''
_TAIL = """

def load() -> Callable[..., dict[str, np.ndarray]]:
    return open_folder(os.path.dirname(os.path.abspath(__file__)), open_runner)


if __name__ == "__main__":
    main(load())
"""
_NUMPY_NAMES = {"string": "object", "bfloat16": "float32"}


def script(runtime: str) -> str:
    """The very code that was timed, and that ``doctor.load`` runs."""
    texts = [
        resources(package).joinpath(name).read_text("utf-8").partition(_FUTURE)[2]
        for package, name in ((f"probes.backends.{runtime}", "standalone.py"), ("probes.models", "folder.py"))
    ]
    heads, bodies = zip(*(text.strip("\n").split("\n\n\n", 1) for text in texts), strict=True)
    imports = sorted(
        {line for head in heads for line in head.splitlines() if line}, key=lambda line: (line[0] != "i", line)
    )
    return _HEAD + "\n\n\n".join(["\n".join(imports), *bodies]) + "\n" + _TAIL


def _write(folder: str, fields: dict[str, Any]) -> None:
    head = {"kind": manifest.KIND, "schema": manifest.SCHEMA, "optdoctor": __version__}
    listed = sorted({*manifest.contents(folder), manifest.NAME})
    text = json.dumps({**head, **fields, "files": listed}, indent=1)
    files.write_text(os.path.join(folder, manifest.NAME), f"{text}\n")


def describe(job: Job, entrant: Entrant, path: Path) -> None:
    """Write the manifest. It lists every file that the folder has by now."""
    environment, tried = job.lab.environment.to_json(), calls.load(job.samples.usual)
    inputs = [
        {
            "name": port.name,
            "dtype": _NUMPY_NAMES.get(port.dtype, port.dtype),
            "dims": port.dims,
            "optional": port.optional,
        }
        for port in job.model.inputs
        if not port.optional or port.name in tried  # a conversion may have made a constant of it
    ]
    measured = {"milliseconds": path.milliseconds, "snr_db": path.snr_db, **(path.measured or {})}
    told = {
        "source": job.model.name,
        "path": {"id": path.id, **{name: getattr(path, name) for name in ("backend", "device", "dtype", "status")}},
        "goal": job.goal.to_json(),
        "measurements": {**measured, "inputs": job.samples.note(is_calibrated(path.backend))},
        "versions": {"python": environment["python"], **environment["packages"]},
        "machine": {name: environment[name] for name in ("system", "cpu", "gpus")},
    }
    needed = {
        "runtime": entrant["runtime"],
        "model": os.path.basename(entrant["path"]),
        "settings": entrant["settings"],
        "inputs": inputs,
        "outputs": entrant["outputs"],
        "logits": list(job.logits),
    }
    _write(job.folder, {**scrubbed(told), **needed})


def fill(job: Job, entrant: Entrant, path: Path) -> None:
    """With all that lies beside the entrant's model, in place of whatever an earlier try left."""
    shutil.rmtree(job.folder)
    shutil.copytree(os.path.dirname(entrant["path"]), job.folder, copy_function=shutil.copyfile)
    shutil.copymode(os.path.dirname(job.folder), job.folder)
    files.write_text(os.path.join(job.folder, SCRIPT), script(entrant["runtime"]))
    describe(job, entrant, path)


def describe_pipeline(folder: str, name: str, components: Sequence[str]) -> None:
    _write(folder, {"source": scrubbed(name), "components": list(components)})
