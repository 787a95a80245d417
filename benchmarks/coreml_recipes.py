"""Mixed recipes against coremltools' uniform k-means palettes: ``coreml_recipes.py [minilm|resnet|unet ...]``.

Both are saved packages, replayed on inputs that the search never saw. One search serves the three budgets.
"""

from __future__ import annotations

import math
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import samples
from timing import table

from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate, Evaluation, size_of
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import load_dataset
from doctor.models.inputs import Inputs
from doctor.models.model import open_model
from doctor.models.readers import Amount
from doctor.models.spec import resolve
from doctor.strategies import axes
from doctor.strategies.goal import Budget, Goal, Problem
from doctor.strategies.palettes.search import PaletteSearch
from matrix.selection import Filters
from matrix.session import Session, Settings
from probes.api.models import ModelFile, Target
from probes.backends.coreml import PACKAGE
from probes.backends.coreml.recipes import Convert, PaletteProbe, Palettize

MINILM, BUDGETS, TARGET = "sentence-transformers/all-MiniLM-L6-v2", (3, 4, 6), 18


def minilm(folder: Path, unseen: bool) -> tuple[str, Path]:
    (folder / "texts.txt").write_text("\n".join(samples.sentences(64, unseen)), encoding="utf-8")
    return MINILM, folder / "texts.txt"


def resnet(folder: Path, unseen: bool) -> tuple[str, Path]:
    for number, picture in enumerate(samples.crops(24, unseen)):
        picture.save(folder / f"{number:03}.png")
    return "microsoft/resnet-50", folder


def unet(folder: Path, unseen: bool) -> tuple[str, Path]:
    """With random weights, on noise, which is what a UNet starts from."""
    import diffusers
    import torch

    torch.manual_seed(0)
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32, **blocks
    )
    model.save_pretrained(folder / "unet")
    chance = np.random.default_rng(unseen)
    for number in range(32):
        sample, states = (chance.standard_normal(shape, "float32") for shape in ((1, 4, 16, 16), (1, 8, 32)))
        np.savez(
            folder / f"{number}.npz", sample=sample, timestep=chance.uniform(0, 999, 1), encoder_hidden_states=states
        )
    return str(folder / "unet"), folder


def evaluator_for(session: Session, case, unseen: bool = False) -> Evaluator:
    """With the original's outputs."""
    name, source = case(Path(session.workspace()), unseen)
    model = open_model(session, name, resolve(name))
    dataset = load_dataset(session, model, Inputs(str(source)), Amount(128, batch=4))
    evaluator = Evaluator.of(session, model, dataset if unseen else dataset.split(model), Criteria())
    assert evaluator.reference.method
    return evaluator


def search_on(session: Session, case) -> tuple[Evaluator, Evaluation, PaletteSearch]:
    evaluator = evaluator_for(session, case)
    candidate = Candidate(Target("coreml", "cpu", "float16"), (Convert(oldest_os=TARGET),))
    converted = axes.with_most_axes(evaluator, candidate, Criteria())[-1]
    evaluator = evaluator.narrowed(converted.model.inputs)
    problem = Problem(evaluator, Goal(), Filters(), "", lambda line: print(line, file=sys.stderr), Budget(math.inf, 0))
    return evaluator, converted, PaletteSearch(problem, converted, TARGET)


def uniform(package: str, bits: int, folder: str) -> str:
    import coremltools as ct

    optimize, path = ct.optimize.coreml, os.path.join(folder, f"{bits}.mlpackage")
    config = optimize.OptimizationConfig(optimize.OpPalettizerConfig(mode="kmeans", nbits=bits))
    optimize.palettize_weights(ct.models.MLModel(package, skip_model_load=True), config).save(path)
    return path


def rows(case):
    with Session(Settings(timeout=3600)) as session, tempfile.TemporaryDirectory() as folder:
        unseen = evaluator_for(session, case, unseen=True).dataset.samples
        evaluator, converted, search = search_on(session, case)

        def replayed(package: str) -> float:
            probe = PaletteProbe(converted.run.config._replace(model=ModelFile(package, PACKAGE)), ())
            return session.executor("coreml").run(probe.fidelity, unseen, {}).snr_db

        for bits in BUDGETS:
            point = search.within(bits)
            palettize = Palettize(tuple(zip(search.allocator.layers, point.allocation, strict=True)))
            mixed = evaluator.builder.build(Candidate(converted.target, (*converted.candidate.recipes, palettize)))
            packages = mixed.spec.path, uniform(converted.model.spec.path, bits, folder)
            ours, theirs = map(replayed, packages)
            sizes = [f"{size_of(package) / 1e6:.2f}" for package in packages]
            figures = [f"{value:.1f}" for value in (point.fidelity.snr_db, ours, theirs)]
            yield [case.__name__, str(bits), *sizes, *figures, f"{ours - theirs:+.1f}"]


def all_rows(case) -> list[list[str]]:
    return list(rows(case))


if __name__ == "__main__":
    os.environ.update(TQDM_DISABLE="1", OMP_NUM_THREADS="1")
    cases = [case for case in (minilm, resnet, unet) if case.__name__ in (sys.argv[1:] or [case.__name__])]
    head = ("Model", "Bits", "Mixed MB", "Uniform MB", "Claimed dB", "Mixed dB", "Uniform dB", "Gain")
    with ProcessPoolExecutor(len(cases), get_context("spawn")) as pool:
        table(head, *[row for found in pool.map(all_rows, cases) for row in found])
