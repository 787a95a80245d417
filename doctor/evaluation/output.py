"""Write a result: the model, its manifest, and a script that runs it without optdoctor."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from importlib.resources import files as resources
from typing import Any

from doctor import __version__, files
from doctor.evaluation import manifest, snippet, stored_samples
from doctor.evaluation.criteria import Criteria, is_exact
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import TEXTS_IN_A_CALL, Dataset, Origin, shapes_of
from doctor.privacy import scrubbed
from doctor.report import Finding, Path, Severity
from doctor.wording import count
from probes import prediction
from probes.api.backend import path_of
from probes.api.models import BATCH, ModelFile, RunnerConfig, RunnerSettings, Target, TensorSpec
from probes.api.tasks import TEXT, Processing
from probes.api.trials import TrialRequest
from probes.backends.onnxruntime import ENGINE_CACHE, TENSORRT
from probes.tasks import task_named

SCRIPT = "run.py"
#: The fewest inputs to verify on without a warning.
_ENOUGH = 16
_ENTRY_POINTS = """

def load() -> LoadedModel:
    return LoadedModel(os.path.dirname(os.path.abspath(__file__)), Runner)


if __name__ == "__main__":
    main(load())
"""
_NUMPY_NAMES = {"string": "object", "bfloat16": "float32"}


def script(runtime: str) -> str:
    """Whole files, one after the other: the very code that was verified, and that ``doctor.load`` runs."""

    def source(package: str, name: str) -> str:
        text = resources(f"probes.{package}").joinpath(f"{name}.py").read_text("utf-8")
        return re.sub(r"^from probes\..*\n", "", text, flags=re.MULTILINE)

    others = [source("runtime", "cores")]
    others += [*(source("prediction", name) for name in prediction.FILES), source(f"backends.{runtime}", "runner")]
    only_at_the_top = "from __future__ import annotations\n"
    return (
        "\n\n".join([source("runtime", "standalone"), *(one.replace(only_at_the_top, "") for one in others)])
        + _ENTRY_POINTS
    )


def _as_stored(settings: RunnerSettings) -> RunnerSettings:
    """A custom-op library lies beside the model, and the threads are left to the machine that loads it."""
    own: dict[str, Any] = (
        {"custom_ops": list(map(os.path.basename, settings["custom_ops"]))} if "custom_ops" in settings else {}
    )
    if TENSORRT in settings.get("providers", ()):
        own["engine_cache"] = ENGINE_CACHE
    return {**settings, **own, **({"threads": None} if "threads" in settings else {})}


def _for_predict(processing: Processing) -> dict[str, Any]:
    """The manifest's fields for ``predict``."""
    if not processing.reads:
        why = "it has no tokenizer or processor, and was not optimized on pictures or sound"
        return {"cannot_predict": scrubbed(processing.problem) or why}
    fields = {name: getattr(processing, name) for name in ("task", "reads", "encoding", "decoding")}
    fields["decoder"] = "" if processing.problem else task_named(processing.task).decoder
    fields["batch"] = TEXTS_IN_A_CALL if processing.reads == TEXT else 1
    return {"processing": fields, **({"cannot_predict": processing.problem} if processing.problem else {})}


def verified_on(dataset: Dataset, target: Target) -> str:
    held_out = dataset.held_out(target)
    what = f"{count(dataset.count(held_out), dataset.unit)} from " if dataset.origin is Origin.USER else ""
    calibrated = len(held_out) < len(dataset.everything)
    others = f", and calibrated on {dataset.count(dataset.calibration)} others" if calibrated else ""
    return f"Verified on {what}{dataset.source}{others}."


def _described(spec: TensorSpec) -> dict[str, Any]:
    dtype = _NUMPY_NAMES.get(spec.dtype, spec.dtype)
    return {"name": spec.name, "dtype": dtype, "dims": spec.dims, "optional": spec.optional}


def write_json(folder: str, name: str, content: object) -> None:
    files.write_text(os.path.join(folder, name), f"{json.dumps(content, indent=1)}\n")


def write_manifest(folder: str, fields: Mapping[str, Any]) -> None:
    """It lists every file that the folder has by now."""
    head = {"kind": manifest.KIND, "schema": manifest.SCHEMA, "optdoctor": __version__}
    write_json(folder, manifest.NAME, {**head, **fields, "files": sorted({*manifest.contents(folder), manifest.NAME})})


class OutputFolder:
    """A draft of one model's result. ``goal`` is what was asked for, and ``made_for`` the other machine."""

    def __init__(
        self,
        path: str,
        evaluator: Evaluator,
        goal: Mapping[str, Any],
        keeps_inputs: bool,
        made_for: Mapping[str, Any] | None,
    ) -> None:
        self._made_for = made_for
        self.path, self._evaluator, self._goal, self._keeps_inputs = path, evaluator, goal, keeps_inputs

    def describe(self, evaluation: Evaluation, path: Path) -> None:
        model, run = evaluation.model, evaluation.run
        assert model and run
        evaluator = self._evaluator.narrowed(model.inputs)
        environment, fed = evaluator.session.environment.to_json(), shapes_of(evaluator.dataset.samples[0])
        # A conversion may have made a constant of an optional input that no sample gave.
        taken = [spec for spec in model.inputs if not spec.optional or spec.name in fed]
        inputs = [_described(spec) for spec in taken]
        measured = {
            "milliseconds": path.milliseconds,
            "snr_db": path.snr_db,
            "metrics": path.metrics,
            **(path.measured or {}),
        }
        if evaluation.generated:  # a folder is passed on, and the texts came of the user's inputs
            measured["generation"] = {key: one for key, one in evaluation.generated.items() if key != "examples"}
        told = {
            "source": model.name,
            **({"commit": model.commit} if model.commit else {}),
            "path": {name: getattr(path, name) for name in ("id", "backend", "device", "dtype", "status")},
            "goal": dict(self._goal),
            "measurements": {
                **measured,
                "threads": 1 if evaluation.is_machine_busy else evaluator.trials.threads,
                "inputs": verified_on(evaluator.dataset, evaluation.target),
            },
            "versions": {"python": environment["python"], **environment["packages"]},
            "machine": {name: environment[name] for name in ("system", "cpu", "gpus")},
            **({"made_for": self._made_for} if self._made_for else {}),
        }
        needed = {
            "runtime": run.config.runtime,
            "model": os.path.basename(path_of(model.spec)),
            "settings": _as_stored(run.config.settings),
            "inputs": inputs,
            "limits": dict(model.limits),
            "refuses": [corner._asdict() for corner in evaluation.refuses],
            "outputs": model.outputs,
            "logits": evaluator.criteria.logits,
            **({"generation": run.config.generation} if run.config.generation else {}),
            **_for_predict(self._evaluator.scorecard.processing),
        }
        write_manifest(self.path, {**scrubbed(told), **needed})

    def _on_samples(self, evaluation: Evaluation) -> list[str]:
        if not (stored := evaluation.on_stored_samples):
            cure = "" if self._keeps_inputs or self._evaluator.model.is_random else " --keep-inputs stores yours."
            return [f"It has no stored calls to prove its accuracy by on another machine.{cure}"]
        if self._keeps_inputs:
            return [f"{stored_samples.FOLDER}/ holds {count(stored.calls, 'call')} of yours."]
        return stored_samples.caveat(stored.judged_db)

    def coverage(self, evaluation: Evaluation) -> tuple[list[str], list[Finding]]:
        """What the result was verified on, and a warning if that is too little."""
        assert evaluation.model
        dataset = self._evaluator.narrowed(evaluation.model.inputs).dataset
        notes, number = [verified_on(dataset, evaluation.target)], dataset.count(dataset.held_out(evaluation.target))
        notes += self._on_samples(evaluation)
        if dataset.origin is Origin.USER and number >= _ENOUGH:
            return notes, []
        what = {Origin.USER: f"only {count(number, 'input')}", Origin.EXAMPLE: "its example alone"}
        title = f"The result was verified on {what.get(dataset.origin, 'made-up inputs')}"
        cause = f"With under {_ENOUGH} real inputs to verify on, the dB on yours may be far from the figure here."
        fix = f"Give {2 * _ENOUGH} or more with --inputs. Half of them are kept for calibration."
        is_safe = is_exact(self._evaluator.model, evaluation.target)  # it gives up nothing, and met the stress cases
        return notes, [Finding("few-inputs", Severity.INFO if is_safe else Severity.WARNING, title, cause, fix)]

    def usage(self, evaluation: Evaluation) -> tuple[str, str]:
        assert evaluation.model
        dataset = self._evaluator.narrowed(evaluation.model.inputs).dataset
        return snippet.usage(dataset, self._evaluator.scorecard.processing, set(evaluation.fixed_axes) <= {BATCH})

    def publish(self, evaluation: Evaluation, criteria: Criteria) -> bool:
        """Write it in place of any earlier try, and judge it again from there. The evaluation gets that verdict."""
        model, run = evaluation.model, evaluation.run
        assert model and run
        shutil.rmtree(self.path)
        shutil.copytree(model.folder, self.path, copy_function=shutil.copyfile)
        if (processing := self._evaluator.scorecard.processing).reads:
            for name in os.listdir(processing.folder):
                copy_one = shutil.copytree if os.path.isdir(os.path.join(processing.folder, name)) else shutil.copyfile
                copy_one(os.path.join(processing.folder, name), os.path.join(self.path, name))
        for library in run.config.settings.get("custom_ops", ()):
            shutil.copy(library, self.path)
        shutil.copymode(os.path.dirname(self.path), self.path)
        files.write_text(os.path.join(self.path, SCRIPT), script(run.config.runtime))
        self.describe(evaluation, evaluation.measured_path())
        copy = ModelFile(os.path.join(self.path, os.path.basename(path_of(model.spec))), model.spec.format)
        run_script = "" if run.trial.placement.replayed else os.path.join(self.path, SCRIPT)
        config = run.config._replace(model=copy, script=run_script)
        again = self._evaluator.narrowed(model.inputs).verify(evaluation.candidate, model, config, criteria)
        evaluation.fidelity = again.fidelity or evaluation.fidelity
        evaluation.serving = again.run.trial.serving if again.run else None
        evaluation.scores = again.scores or evaluation.scores
        if not again.is_right:
            evaluation.fail(again.status, again.faults, f"from its folder: {again.path().reason}")
        else:
            self._store_samples(evaluation, config._replace(script=""))
        return again.is_right

    def _store_samples(self, evaluation: Evaluation, config: RunnerConfig) -> None:
        """With what the result gives on them here, to which another machine is held. Those that it fails on go."""
        assert evaluation.model
        evaluator, target = self._evaluator.narrowed(evaluation.model.inputs), evaluation.target
        if samples := stored_samples.write(self.path, evaluator, target, self._keeps_inputs):
            request = TrialRequest(config, target, samples, logits=evaluator.criteria.logits)
            run = evaluator.trials.submit(request, evaluation.model.isolation)
            found = None if run.error else run.trial.fidelity
            evaluation.on_stored_samples = found if found and found.calls and not found.mismatch else None
            if not evaluation.on_stored_samples:
                shutil.rmtree(os.path.join(self.path, stored_samples.FOLDER))
