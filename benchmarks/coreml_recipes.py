"""Mixed recipes against coremltools' uniform k-means palettes: ``coreml_recipes.py [minilm|resnet|unet ...]``.

Both are saved packages, replayed on inputs that the search never saw. One search serves the three budgets.
"""

from __future__ import annotations

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import samples
from timing import table

from doctor.models import inputs, opened
from doctor.models.source import resolve
from doctor.optimizing.candidate import size_of
from doctor.optimizing.goal import Goal
from doctor.optimizing.job import Job
from doctor.optimizing.original import track_for
from doctor.optimizing.samples import MOST, TEXTS_IN_A_CALL, divide
from doctor.palettizing import proof
from doctor.palettizing.conversion import Converter
from doctor.palettizing.search import Search
from matrix.lab import Lab, Settings
from matrix.selection import Filters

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


def job_for(lab: Lab, case, unseen: bool = False) -> Job:
    name, source = case(Path(opened.workspace(lab)), unseen)
    model = opened.open_model(lab, name, resolve(name))
    given = inputs.gather(lab, model, str(source), (), MOST, TEXTS_IN_A_CALL)
    divided = divide(lab, model, given, None if unseen else str(source))
    return Job(lab, model, divided, Goal(), Filters(), (), "", lambda line: print(line, file=sys.stderr))


def uniform(package: str, bits: int, folder: str) -> str:
    import coremltools as ct

    optimize, path = ct.optimize.coreml, os.path.join(folder, f"{bits}.mlpackage")
    config = optimize.OptimizationConfig(optimize.OpPalettizerConfig(mode="kmeans", nbits=bits))
    optimize.palettize_weights(ct.models.MLModel(package, skip_model_load=True), config).save(path)
    return path


def rows(case):
    with Lab(Settings(timeout=3600)) as lab, tempfile.TemporaryDirectory() as folder:
        pairs = track_for(job_for(lab, case, unseen=True))[0].verification
        converted = Converter(job_for(lab, case), "float16", TARGET).run()
        search = Search(converted, TARGET)
        points = [search.within(bits) for bits in BUDGETS]
        packages = [proof.palettized(converted, search.ledger, point.recipe)[0] for point in points]
        for bits, point, mixed in zip(BUDGETS, points, packages, strict=True):
            even = mixed._replace(path=uniform(converted.package.path, bits, folder))
            ours, theirs = (package.replayed(lab, pairs, ()).snr_db for package in (mixed, even))
            sizes = [f"{size_of(package.path) / 1e6:.2f}" for package in (mixed, even)]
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
