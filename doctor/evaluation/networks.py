"""Build a generative model: each of its networks goes through the same recipes, and they end in one folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from doctor.evaluation.building import Builder
from doctor.evaluation.evaluation import Candidate
from doctor.models.model import Model
from probes.api.backend import path_of
from probes.api.models import ModelFile
from probes.api.recipes import Layer, Quantizer
from probes.prediction.loop import DECODER, ENCODER, ENCODER_STATES

if TYPE_CHECKING:
    from doctor.evaluation.evaluator import Evaluator


def _for_network(candidate: Candidate, network: str) -> Candidate:
    """A layer that a quantizer keeps is named with its network, since two networks may have the same names."""

    def own(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.removeprefix(f"{network}:") for name in names if name.startswith(f"{network}:"))

    recipes = [replace(one, keep=own(one.keep)) if isinstance(one, Quantizer) else one for one in candidate.recipes]
    return candidate._replace(recipes=tuple(recipes))


class NetworksBuilder(Builder):
    def __init__(self, evaluator: Evaluator, networks: Mapping[str, Evaluator]) -> None:
        super().__init__(evaluator)
        self.networks = networks
        self._whole: dict[tuple[Model, ...], Model] = {}

    def _joined(self, built: Mapping[str, Model]) -> ModelFile:
        decoder = built[DECODER]
        assert isinstance(decoder.spec, ModelFile)
        if ENCODER not in built:
            return decoder.spec
        folder = self._evaluator.session.workspace()
        shutil.copytree(decoder.folder, folder, dirs_exist_ok=True)
        shutil.copytree(built[ENCODER].folder, os.path.join(folder, ENCODER))
        return replace(decoder.spec, path=os.path.join(folder, os.path.basename(path_of(decoder.spec))))

    def _whole_of(self, built: Mapping[str, Model], parent: Model) -> Model:
        key, generation = tuple(built.values()), self._evaluator.model.generation
        assert generation
        if key not in self._whole:
            self._whole[key] = replace(
                self._evaluator.model,
                spec=self._joined(built),
                outputs=("logits", ENCODER_STATES) if ENCODER in built else ("logits",),
                dtype=built[DECODER].dtype,
                parent=parent,
                limits=generation.limits,
                changes={what: nodes for one in built.values() for what, nodes in one.changes.items()},
            )
        return self._whole[key]

    def build(self, candidate: Candidate) -> Model:
        if not candidate.recipes:
            return self._evaluator.model
        for network in self.networks.values():
            network.build_cache = self._evaluator.build_cache
        built = {name: one.builder.build(_for_network(candidate, name)) for name, one in self.networks.items()}
        return self._whole_of(built, self.build(candidate._replace(recipes=candidate.recipes[:-1])))

    def networks_in(self, whole: Model) -> dict[str, Model]:
        if whole is self._evaluator.model:
            return {name: one.model for name, one in self.networks.items()}
        return dict(zip(self.networks, next(key for key, one in self._whole.items() if one is whole), strict=True))

    def sensitivity(self, model: Model, quantizer: Quantizer) -> list[Layer]:
        return [
            layer._replace(nodes=tuple(f"{name}:{node}" for node in layer.nodes))
            for name, network in self.networks_in(model).items()
            for layer in self.networks[name].builder.sensitivity(network, quantizer)
        ]

    def discard(self, model: Model) -> None:
        """One of its networks may be another result's too."""
        own = self.networks_in(model)
        self._whole = {key: one for key, one in self._whole.items() if one is not model}
        in_use = {older for key in self._whole for one in key for older in one.lineage}
        for name, network in own.items():
            if network not in in_use:
                self.networks[name].builder.discard(network)
        if ENCODER in own:
            shutil.rmtree(model.folder, ignore_errors=True)
