"""A few samples with the original's outputs, which travel in a result so that another machine can verify it."""

import os
import shutil
import zipfile
from itertools import count, takewhile

from doctor.evaluation.criteria import NOISE_DB
from doctor.evaluation.evaluator import Evaluator
from doctor.models import synthetic
from doctor.models.dataset import Origin
from doctor.models.generation import made_up_continuation
from matrix.errors import UsageError
from probes.api.models import Target
from probes.api.trials import Sample, TrialRequest
from probes.runtime import npz

FOLDER = "samples"
_MOST, _MOST_BYTES = 8, 4 << 20


def _sample(folder: str, number: int) -> Sample:
    stem = os.path.join(folder, FOLDER, str(number))
    return Sample(f"{stem}.inputs.npz", f"{stem}.outputs.npz")


def _is_whole(file: str) -> bool:
    try:
        return bool(npz.load(file))
    except (ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile):
        return False


def read(folder: str) -> list[Sample]:
    samples = list(takewhile(lambda one: os.path.isfile(one.inputs), (_sample(folder, number) for number in count())))
    if damaged := [file for one in samples for file in (one.inputs, one.expected) if not _is_whole(file)]:
        raise UsageError(f"{damaged[0]} is damaged. Copy the whole folder again.")
    return samples


def _made_up(evaluator: Evaluator, number: int) -> list[Sample]:
    """In the typical call's shapes, with the original's outputs. Empty if the original does not take them."""
    dataset, model, original = evaluator.dataset, evaluator.model, evaluator.reference.run
    typical = npz.load(dataset.samples[0].inputs)
    if model.generation:
        calls = [made_up_continuation(model, typical)]
    else:
        shapes = {name: values.shape for name, values in typical.items()}
        calls = [synthetic.make(model.inputs, shapes, seed) for seed in range(number)]
    samples = list(map(dataset.new_sample, calls))
    if original:
        request = TrialRequest(original.config, evaluator.own_target, samples, records=True)
        if evaluator.trials.submit(request, model.isolation).trial.nan_outputs:
            return []
    return [sample for sample in samples if os.path.exists(sample.expected)]


def write(folder: str, evaluator: Evaluator, target: Target, keeps_inputs: bool) -> list[Sample]:
    """A model that is random gets none, since no one output of it is the right one."""
    dataset = evaluator.dataset
    if evaluator.model.is_random or not os.path.exists(dataset.samples[0].expected):
        return []
    one_call = os.path.getsize(dataset.samples[0].inputs) + os.path.getsize(dataset.samples[0].expected)
    number = min(max(_MOST_BYTES // one_call, 1), _MOST)
    may_be_stored = keeps_inputs or (dataset.origin is Origin.SYNTHETIC and not evaluator.model.generation)
    samples = dataset.held_out(target)[:number] if may_be_stored else _made_up(evaluator, number)
    for position, sample in enumerate(samples):
        os.makedirs(os.path.join(folder, FOLDER), exist_ok=True)
        shutil.copyfile(sample.inputs, _sample(folder, position).inputs)
        shutil.copyfile(sample.expected, _sample(folder, position).expected)
    return read(folder)


def caveat(snr_db: float | None) -> list[str]:
    if snr_db is None or snr_db >= NOISE_DB:
        return []
    return [f"On the calls in {FOLDER}/ it had only {snr_db:.0f} dB, so they prove little. --keep-inputs stores yours."]
