"""The task's metrics: which of them these inputs can show, and what the original scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from doctor.evaluation.criteria import SMALLEST_DROP, Criteria
from doctor.evaluation.reference import Reference
from doctor.models.calls import on_class_order
from doctor.models.generation import may_generate
from doctor.models.model import Model, reader
from doctor.report import Finding, Severity
from doctor.wording import count, gist, title_of_metric
from matrix.errors import UsageError
from probes.api.tasks import Annotation, Processing, Score, Scoring
from probes.api.trials import PERFECT, TrialRequest
from probes.prediction.decoding import finished_boxes, main_output
from probes.runtime import npz
from probes.tasks import CLASSIFICATION, DETECTION, MULTI_LABEL, REGRESSION, UNKNOWN, heads, labels, scoring, task_named
from probes.tasks.metrics import COSINE

_LEAST_COSINE = 0.9


@dataclass(eq=False)
class Scorecard:
    reference: Reference
    criteria: Criteria

    @cached_property
    def _annotations(self) -> list[Annotation]:
        samples = self.reference.dataset.everything
        return [one for sample in samples if sample.annotations for one in scoring.annotations_of(sample)]

    @property
    def _has_outputs(self) -> bool:
        return bool(self._annotations and self.reference.method) and self.reference.dataset.has_outputs()

    @cached_property
    def _outputs(self) -> dict[str, np.ndarray]:
        return npz.load(self.reference.dataset.samples[0].expected)

    @cached_property
    def _width(self) -> int:
        """Of the original's row of scores. Zero if it gives none."""
        has_floats = any(values.dtype.kind == "f" for values in self._outputs.values())
        shape = main_output(self._outputs, "logits").shape if has_floats else ()
        return shape[1] if len(shape) > 1 and set(shape[2:]) <= {1} else 0

    @cached_property
    def _misfit(self) -> str:
        """Why the labels are not those of the original's row of scores, or nothing."""
        given = self.reference.dataset.processing
        if task_named(given.task).targets is not labels.classes or not self._has_outputs:
            return ""
        classes, room = given.decoding.get("labels", ()), max(self._width, 2)
        targets = [one.target for one in self._annotations if one.target is not None]
        if all(one.label is None for one in self._annotations) or (given.task and not targets):
            return ""
        if not (self._width and targets):
            return "the model's first output is no row with a score for each of them"
        if classes and len(classes) not in (self._width, room):
            return f"they name {len(classes)} classes, and the model scores {self._width}"
        return (
            f"they go up to {max(targets)}, and the model's classes from 0 to {room - 1}"
            if max(targets) >= room
            else ""
        )

    def _guessed_task(self) -> str:
        """From what the original gave: boxes with scores, or a row of scores with room for every label."""
        if any(True for _ in finished_boxes(self._outputs)):
            return DETECTION
        has_labels = any(one.label is not None for one in self._annotations) and not self._misfit
        return CLASSIFICATION if self._width > 1 and (has_labels or "logits" in self._outputs) else ""

    @cached_property
    def processing(self) -> Processing:
        """The dataset's, with a task for a model that names none if its outputs show one."""
        given = self.reference.dataset.processing
        if self._misfit:
            given = given._replace(decoding={key: value for key, value in given.decoding.items() if key != "labels"})
        if given.task or given.problem or not self._has_outputs:
            return given
        task, classes = self._guessed_task(), given.decoding.get("labels", ())
        decoding, notes = task_named(task).head(heads.Source(None, given.reads, given.folder)), list(given.notes)
        if task == CLASSIFICATION and classes:
            decoding["labels"] = classes
            notes.append(on_class_order(classes))
        return given._replace(task=task, decoding=decoding, notes=notes)

    @cached_property
    def scoring(self) -> Scoring | None:
        """None if nothing can be scored."""
        processing = self.processing
        task, has_items = task_named(processing.task), any(one.item for one in self._annotations)
        if not self._has_outputs:
            return None
        if processing.problem or (task.needs_items and not has_items):
            task, processing = UNKNOWN, Processing()
        return (
            Scoring(processing, self.criteria.metric, not self._misfit)
            if task.metrics or self.criteria.metric
            else None
        )

    @cached_property
    def original(self) -> list[Score]:
        """Raises if the user's metric does not work, or if ``--max-drop`` has nothing to hold a result to."""
        found: list[Score] = []
        if self.scoring:
            metric = ":".join(self.criteria.metric or ())
            failure = f"--metric {metric} fails" if metric else f"cannot score {self.reference.model.name}"
            with reader(self.reference.session, failure) as executor:
                found, why = executor.run(scoring.of_original, self.scoring, self.reference.dataset.everything)
            if why and self.criteria.is_scored:
                raise UsageError(f"{failure}: {gist(why, 400)}")
        if (
            self.criteria.is_scored
            and (self._has_outputs or not self._annotations)
            and all(score.cannot_gate for score in found)
        ):
            raise UsageError(self._why_unscored())
        return found

    def _why_unscored(self) -> str:
        flag, processing = "--metric" if self.criteria.metric else "--max-drop", self.processing
        if not self._annotations:
            return f"{flag} needs real inputs to measure on. Give them with --inputs."
        if self.scoring:
            return f"{flag} has nothing to measure: on these inputs the original finds nothing that could be compared."
        if self._misfit:
            return f"{flag} needs a metric, and the labels do not fit {self.reference.model.name}: {self._misfit}."
        why = processing.problem or "nothing says what its outputs mean"
        return f"{flag} needs a metric, and {self.reference.model.name} has none: {why}. Give --task or --metric."

    def scored(self, request: TrialRequest, model: Model) -> TrialRequest:
        request = request._replace(has_softmax=self.processing.task not in (MULTI_LABEL, REGRESSION))
        if not self.original:
            return request
        if self.criteria.may_be_lossy:  # it is the only candidate, so its figures are worth their time
            request = request._replace(early_stop_db=-PERFECT)
        goes_by_metric = self.criteria.drop_replaces_gate and not self.criteria.is_exact(model, request.target)
        varies = goes_by_metric and self.processing.task == DETECTION
        return request._replace(scoring=self.scoring, lengths_may_differ=varies)

    def in_order(self, scores: Sequence[Score]) -> list[Score]:
        """The one to gate on comes first. Labels that the original does not match could show no drop."""
        unfit = {score.name for score in self.original if score.cannot_gate}
        marked = [score._replace(cannot_gate=score.name in unfit) for score in scores]
        return sorted(marked, key=lambda score: score.cannot_gate)

    def _on_labels(self) -> Iterator[str]:
        if self._misfit and not self.criteria.metric:
            yield f"The labels were not used: {self._misfit}."
        if unfit := next((score for score in self.original if score.cannot_gate), None):
            title, every = title_of_metric(unfit.name), len(self._annotations)
            if 2 * unfit.items < every:
                yield f"Only {unfit.items} of the {every} inputs have a label, too few to gate on {title}."
            else:
                chance = f"The original's {title} of {unfit.result:.3f} is no better than with shuffled labels."
                yield f"{chance} They may be too few, or be numbered otherwise than the model's classes."

    def notes(self) -> list[str]:
        """What was read and assumed."""
        found = [*self.reference.dataset.notes, *self.processing.notes, *self._on_labels()]
        if self.criteria.metric and self.original:
            direction = "Lower" if self.original[0].lower_is_better else "Higher"
            found.append(f"{direction} is taken to be better for {self.original[0].name}.")
        if self.processing.problem and self.processing.reads and not may_generate(self.reference.model):
            found.append(f"It has no metrics, and a result cannot predict: {self.processing.problem}.")
        return found

    def warnings(self, scores: Sequence[Score]) -> Iterator[Finding]:
        """For a result that passed by its metric."""
        drop = self.criteria.max_drop
        if drop is None or not scores:
            return
        if scores[0].items * max(drop, SMALLEST_DROP) < 1:
            title = f"{count(scores[0].items, 'item')} cannot show a drop as small as {drop:g}"
            cause = "A fault that strikes so rarely may well have struck none of them."
            fix = f"Give {self.criteria.inputs_needed:,} or more with --inputs."
            yield Finding("few-inputs", Severity.WARNING, title, cause, fix)
        if cosine := next((one for one in scores if one.name == COSINE.name and one.result < _LEAST_COSINE), None):
            title = f"Its embeddings have a cosine of only {cosine.result:.2f} with the original's"
            cause, fix = "They cannot be mixed with vectors that the original made.", "Embed your stored items again."
            yield Finding("other-embeddings", Severity.WARNING, title, cause, fix)
