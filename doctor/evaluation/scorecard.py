"""The task's metrics: which of them these inputs can show, and what the original scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from doctor.evaluation.criteria import Criteria
from doctor.evaluation.reference import Reference
from doctor.models.calls import on_class_order
from doctor.models.model import Model, reader
from doctor.wording import gist, title_of_metric
from matrix.errors import UsageError
from probes.api.tasks import Annotation, Processing, Score, Scoring
from probes.api.trials import TrialRequest
from probes.prediction.decoding import finished_boxes, main_output
from probes.runtime import npz
from probes.tasks import CLASSIFICATION, DETECTION, UNKNOWN, heads, scoring, task_named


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

    def _guessed_task(self, given: Processing) -> str:
        """From what the original gave: boxes with scores, or a row of scores with room for every label."""
        outputs, classes = npz.load(self.reference.dataset.samples[0].expected), given.decoding.get("labels", ())
        if any(True for _ in finished_boxes(outputs)):
            return DETECTION
        has_floats = any(values.dtype.kind == "f" for values in outputs.values())
        shape = main_output(outputs, "logits").shape if has_floats else ()
        width = shape[1] if len(shape) > 1 and set(shape[2:]) <= {1} else 0
        targets = [one.target for one in self._annotations if one.target is not None]
        fits = width == len(classes) if classes else targets and max(targets) < width
        return CLASSIFICATION if width > 1 and (fits or (not targets and "logits" in outputs)) else ""

    @cached_property
    def processing(self) -> Processing:
        """The dataset's, with a task for a model that names none if its outputs show one."""
        given = self.reference.dataset.processing
        if given.task or given.problem or not self._has_outputs:
            return given
        task, classes = self._guessed_task(given), given.decoding.get("labels", ())
        decoding, notes = task_named(task).head(heads.Source(None, given.reads, given.folder)), list(given.notes)
        if task == CLASSIFICATION and classes:
            decoding["labels"] = classes
            notes.append(on_class_order(classes))
        elif (
            task != CLASSIFICATION
            and not self.criteria.metric
            and any(one.label is not None for one in self._annotations)
        ):
            notes.append("The labels were not used: the model's first output is no row with a score for each of them.")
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
        return Scoring(processing, self.criteria.metric) if task.metrics or self.criteria.metric else None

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
            and all(score.is_chance for score in found)
        ):
            raise UsageError(self._why_unscored())
        return found

    def _why_unscored(self) -> str:
        flag, processing = "--metric" if self.criteria.metric else "--max-drop", self.processing
        if not self._annotations:
            return f"{flag} needs real inputs to measure on. Give them with --inputs."
        if self.scoring:
            return f"{flag} has nothing to measure: on these inputs the original finds nothing that could be compared."
        why = processing.problem or "nothing says what its outputs mean"
        return f"{flag} needs a metric, and {self.reference.model.name} has none: {why}. Give --task or --metric."

    def scored(self, request: TrialRequest, model: Model) -> TrialRequest:
        if not self.original:
            return request
        goes_by_metric = self.criteria.drop_replaces_gate and not self.criteria.is_exact(model, request.target)
        varies = goes_by_metric and self.processing.task == DETECTION
        return request._replace(scoring=self.scoring, lengths_may_differ=varies)

    def in_order(self, scores: Sequence[Score]) -> list[Score]:
        """The one to gate on comes first. Labels that the original does not match could show no drop."""
        by_chance = {score.name for score in self.original if score.is_chance}
        marked = [score._replace(is_chance=score.name in by_chance) for score in scores]
        return sorted(marked, key=lambda score: score.is_chance)

    def notes(self) -> list[str]:
        """What was read and assumed."""
        by_chance = [
            f"The original's {title_of_metric(score.name)} of {score.result:.3f} is no better than with shuffled "
            "labels. They may be too few, or be numbered otherwise than the model's classes."
            for score in self.original
            if score.is_chance
        ]
        return [*self.reference.dataset.notes, *self.processing.notes, *by_chance[:1]]
