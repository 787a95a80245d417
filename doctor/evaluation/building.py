"""Apply a chain of recipes to a model. Chains that begin alike share what those steps built."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from doctor.evaluation.evaluation import Candidate
from doctor.models.model import Model, open_onnx
from probes.api.backend import Backend, path_of
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import ONNX, Format, ModelFile
from probes.api.outcome import Status
from probes.api.recipes import Artifact, BuildRequest, Layer, Quantizer, Recipe
from probes.backends import BACKENDS

if TYPE_CHECKING:
    from doctor.evaluation.evaluator import Evaluator

Route = tuple[Recipe, ...]
_T = TypeVar("_T")


class LocalRecipe(Recipe):
    """A recipe that needs no backend's library, and runs in this process. It keeps the model's format."""

    def apply(self, evaluator: Evaluator, model: Model) -> Artifact:
        raise NotImplementedError


class PrivateCopy(LocalRecipe):
    """The model alone in a folder of ours, with no links: tools write beside a model, and refuse links."""

    def apply(self, evaluator: Evaluator, model: Model) -> Artifact:
        if model.parent:
            return Artifact(path_of(model.spec))
        assert model.graph
        folder = evaluator.session.workspace()
        weights = {one.location: one.path for one in model.graph.external.values() if os.path.isfile(one.path)}
        for name, path in {**weights, "model.onnx": model.graph.path}.items():
            os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
            shutil.copyfile(path, os.path.join(folder, name))
        return Artifact(os.path.join(folder, "model.onnx"))


def routes(start: Format, backend: Backend, seen: tuple[Format, ...] = ()) -> Iterator[Route]:
    """The chains of converters from a format to one that the backend opens, in the order in which to try them."""
    if start in backend.opens:
        yield ()
        return
    converters = (recipe for other in BACKENDS.values() for recipe in other.converters())
    for recipe in sorted(converters, key=lambda recipe: recipe.rank):
        if recipe.takes == start and recipe.gives not in seen:
            yield from ((recipe, *rest) for rest in routes(recipe.gives, backend, (*seen, start)))


def saved(route: Route, backend: Backend) -> list[Route]:
    """The route, continued in each of the ways that end in files of the backend's own format."""
    return [(*route, saver) for saver in backend.savers() or [PrivateCopy()]]


class Builder:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._built: dict[tuple[Model, Recipe], Model | BackendError] = {}

    def _run(self, model: Model, recipe: Recipe, method: Callable[[BuildRequest], _T]) -> _T:
        """A method of the recipe, in its backend's worker."""
        session, dataset, cache = self._evaluator.session, self._evaluator.dataset, self._evaluator.build_cache
        calibration = [sample.inputs for sample in dataset.calibration]
        request = BuildRequest(model.spec, model.inputs, session.workspace(), dataset.examples(), calibration)

        def run() -> _T:
            return session.executor(recipe.tool, "Building", model.isolation).run(method, request)

        step = f"{type(recipe).__name__}{vars(recipe)}.{method.__name__}"
        return cache.through(model, step, request, run) if cache else run()

    def sensitivity(self, model: Model, quantizer: Quantizer) -> list[Layer]:
        """Of the layers of a float model. Raises ``BackendError`` if they cannot be measured."""
        return self._run(model, quantizer, quantizer.sensitivity)

    def _in_worker(self, model: Model, recipe: Recipe) -> Artifact:
        try:
            return self._run(model, recipe, recipe.build)
        except BackendError as error:
            if error.status is Status.SKIPPED:  # the recipe does not apply, which is nobody's fault
                raise
            faults = error.faults or [Fault("conversion-fails", error.message)]
            error.faults = [fault._replace(target=recipe.title) for fault in faults]
            raise

    def _apply(self, model: Model, recipe: Recipe) -> Model:
        if isinstance(recipe, LocalRecipe):
            artifact, made = recipe.apply(self._evaluator, model), model.spec.format
        else:
            artifact, made = self._in_worker(model, recipe), recipe.gives
        spec = ModelFile(artifact.path, made)
        limits = [
            model.limits,
            artifact.limits,
            self._evaluator.reference.frozen.limits if recipe.runs_on_example else {},
        ]
        return replace(
            model,
            spec=spec,
            outputs=tuple(artifact.outputs) or model.outputs,
            dtype=artifact.dtype or model.dtype,
            graph=model.graph if spec == model.spec else open_onnx(spec.path).graph if made == ONNX else None,
            parent=model,
            changes={**model.changes, **artifact.changes},
            limits=dict(sorted((pair for one in limits for pair in one.items()), key=lambda pair: -pair[1])),
        )

    def build(self, candidate: Candidate) -> Model:
        """Raises ``BackendError``, with its faults, if a step fails."""
        model = self._evaluator.model
        for recipe in (recipe.for_target(candidate.target) for recipe in candidate.recipes):
            if (model, recipe) not in self._built:
                try:
                    self._built[model, recipe] = self._apply(model, recipe)
                except BackendError as error:
                    self._built[model, recipe] = error
            if isinstance(built := self._built[model, recipe], BackendError):
                raise built
            model = built
        return model

    def discard(self, model: Model) -> None:
        """Free the disk of a result that lost, and that nothing else was made from."""
        self._built = {key: built for key, built in self._built.items() if built is not model}
        shutil.rmtree(model.folder, ignore_errors=True)
