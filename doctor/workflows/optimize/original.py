"""Before the long work: refuse inputs, or an original, that give nothing to compare with."""

import os
from collections.abc import Sequence

import numpy as np

from doctor.diagnosis import faults
from doctor.diagnosis.data import findings_of_calls
from doctor.evaluation import culprits, explaining
from doctor.evaluation.evaluation import Candidate, path_for
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.results import ModelResult
from doctor.models.dataset import Dataset, Origin
from doctor.models.model import Model
from doctor.report import Finding, Severity
from doctor.wording import gist
from matrix.errors import UsageError, suggestion
from probes.api.outcome import Status
from probes.api.trials import Sample
from probes.runtime import npz


def data_findings(model: Model, dataset: Dataset) -> list[Finding]:
    """The warnings about the user's inputs. What is graver is raised."""

    def found_in(samples: Sequence[Sample]) -> list[Finding]:
        return findings_of_calls((npz.load(sample.inputs) for sample in samples), model.inputs)

    are_calls = dataset.origin is Origin.USER and dataset.unit != "prompt" and not dataset.timed_generation
    findings = found_in(dataset.samples) if are_calls else []
    if grave := next((finding for finding in findings if finding.severity is Severity.ERROR), None):
        bad = (one.name for one in dataset.samples if any(each.severity is Severity.ERROR for each in found_in([one])))
        raise UsageError(f"cannot use {next(bad, dataset.source)}: {gist(grave.title)}.")
    return findings


def _unverifiable(evaluator: Evaluator, why: str, sample: Sample) -> ModelResult:
    """With what ``check`` finds on that sample."""
    findings, alone = [], evaluator.on_sample(sample)
    if alone.reference.run:
        original = explaining.explain(alone, alone.evaluate(Candidate(alone.own_target)))
        findings = [
            one._replace(severity=Severity.ERROR) for one in explaining.findings(alone, [(original, original.path())])
        ]
    return ModelResult(f"cannot be optimized: {why}" + (f" on {sample.name}" if sample.name else ""), findings=findings)


def refusal(evaluator: Evaluator) -> ModelResult | None:
    """Runs the original on every sample."""
    model, samples = evaluator.model, evaluator.dataset.everything
    if model.behaviour.has("keeps-state"):
        findings = [one._replace(severity=Severity.ERROR) for one in explaining.findings(evaluator, [])]
        return ModelResult("cannot be optimized: it keeps state between calls, and no result would", findings=findings)
    run = evaluator.reference.run
    if run and run.error and 0 < len(run.failed) < len(samples) and run.failed[0].name:  # then the inputs are to blame
        raise UsageError(
            f"{model.name} runs on other inputs, and not on {run.failed[0].name}: {gist(run.error.message, 300)}"
        )
    for sample in samples:
        if not evaluator.reference.method or not os.path.exists(sample.expected):
            return _unverifiable(evaluator, "the original does not run", sample)
        outputs = npz.load(sample.expected)
        if any(np.isnan(values).any() for values in outputs.values() if values.dtype.kind == "f"):
            return _unverifiable(evaluator, "the original gives NaN", sample)
    if (served := evaluator.dataset.served) and not os.path.exists(served.expected):
        raise UsageError(f"{model.name} does not run at the size that --shape names.")
    if not outputs:
        raise UsageError(f"{model.name} returns no tensor, so there is nothing to verify.")
    names = model.outputs or list(outputs)
    if unknown := [name for name in evaluator.criteria.logits if name not in names]:
        hint = suggestion(unknown[0], names, f"It has: {', '.join(names)}.")
        raise UsageError(f"--logits: the model has no output '{unknown[0]}'. {hint}")
    _ = evaluator.scorecard.original  # it raises if a metric was asked for and cannot be had
    return None


def frozen_sizes(evaluator: Evaluator) -> list[Finding]:
    """A graph that fails at sizes that it declares. Its result is no worse for that, and keeps the fault."""
    model, reference = evaluator.model, evaluator.own_target
    failed = [
        sample for sample in evaluator.dataset.edge_cases if sample.resized and not os.path.exists(sample.expected)
    ]
    if not (model.graph and failed and evaluator.reference.run and not evaluator.reference.run.error):
        return []
    found = culprits.classify(model.graph, reference, evaluator.sweeps.culprits(model, reference, failed[:1], {}))
    return faults.fold(((fault, path_for(reference, Status.OK)) for fault in found), Severity.WARNING)
