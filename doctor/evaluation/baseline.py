"""A model's baseline: a folder with what it gave, which paths worked, and how long they took."""

import io
import json
import os
import re
import zlib
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from doctor import __version__, files
from doctor.privacy import scrubbed
from matrix import atomic
from matrix.errors import UsageError
from probes.runtime import npz

NAME, KIND, SCHEMA = "baseline.json", "optdoctor-baseline", 1
_FLOOR = "/noise floor"
_OUTPUTS = re.compile(r"outputs-[0-9a-f]{12}\.npz")
#: Of all the outputs of one call together, and of each at least.
_VALUES_OF_A_CALL, _FEWEST_VALUES = 8192, 256
#: Another machine may draw or resample the same inputs a little otherwise.
_SAME_INPUTS = 1e-3
Arrays = Mapping[str, np.ndarray]


class RelativeTime(NamedTuple):
    """A call's time over that of a fixed workload on the same backend and device."""

    workload: str
    ratio: float


class RecordedCall(NamedTuple):
    #: By name: an input's shape, and three sums of its values, by which a change in it shows.
    inputs: Mapping[str, tuple[list[int], list[float]]]
    shapes: Mapping[str, list[int]]
    #: A large one is thinned out.
    outputs: Arrays
    #: For an output that moved by itself then, as a random one does: the squared error that this explains.
    noise_floors: Arrays

    def is_of(self, inputs: Arrays) -> bool:
        sketches = {name: _sketch(values) for name, values in inputs.items()}
        return sketches.keys() == self.inputs.keys() and all(
            shape == sketches[name][0] and np.allclose(sums, sketches[name][1], rtol=0, atol=_SAME_INPUTS * sums[0])
            for name, (shape, sums) in self.inputs.items()
        )

    def thinned(self, name: str, values: np.ndarray) -> np.ndarray:
        """Of an array in that output's shape: the positions that were kept."""
        return _thinned(values, self.outputs[name].shape)


class Part(NamedTuple):
    """Of a model, or of one network of a pipeline."""

    calls: list[RecordedCall]
    #: The paths that worked, each with its time if it has one.
    paths: dict[str, RelativeTime | None]


class Baseline(NamedTuple):
    parts: dict[str, Part]
    versions: dict[str, str]


def _sketch(values: np.ndarray) -> tuple[list[int], list[float]]:
    numbers = [zlib.crc32(text.encode()) for text in values.ravel()] if values.dtype.kind == "U" else values.real
    flat = np.nan_to_num(np.array(numbers, np.float64).ravel(), posinf=0, neginf=0)
    angles = np.arange(flat.size) * 1.3
    sums = np.linalg.norm(flat), flat @ np.cos(angles), flat @ np.sin(angles * angles % 1000)
    return list(values.shape), [float(f"{one:.7g}") for one in sums]


def _thinned(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    evenly = (np.arange(kept) * size // max(kept, 1) for kept, size in zip(shape, values.shape, strict=True))
    return values[np.ix_(*evenly)] if shape else values


def _small_shape(shape: tuple[int, ...], most: int) -> tuple[int, ...]:
    sizes = list(shape)
    while np.prod(sizes) > most:
        longest = int(np.argmax(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
    return tuple(sizes)


def recorded_call(inputs: Arrays, outputs: Arrays, noise_floors: Arrays) -> RecordedCall:
    most = max(_VALUES_OF_A_CALL // max(len(outputs), 1), _FEWEST_VALUES)
    kept = {name: _small_shape(values.shape, most) for name, values in outputs.items()}
    floors = {name: np.broadcast_to(floor, outputs[name].shape) for name, floor in noise_floors.items()}
    return RecordedCall(
        {name: _sketch(values) for name, values in inputs.items()},
        {name: list(values.shape) for name, values in outputs.items()},
        {name: _thinned(values, kept[name]) for name, values in outputs.items()},
        {name: _thinned(values, kept[name]) for name, values in floors.items()},
    )


def _name_for(outputs: bytes) -> str:
    return f"outputs-{blake2b(outputs, digest_size=6).hexdigest()}.npz"


def _part_to_json(part: Part) -> dict[str, Any]:
    paths = {name: time and time._asdict() for name, time in part.paths.items()}
    return {"paths": paths, "calls": [{"inputs": call.inputs, "shapes": call.shapes} for call in part.calls]}


def _is_ours(folder: str) -> bool:
    return KIND in files.read_text(os.path.join(folder, NAME))


def exists(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, NAME))


def write(folder: str, baseline: Baseline) -> None:
    """The outputs get a file that is named after them, so replacing the JSON file replaces the whole baseline."""
    if exists(folder) and not _is_ours(folder):
        raise UsageError(f"{os.path.join(folder, NAME)} is damaged or another program's. Delete it, or move it away.")
    arrays = {
        f"{name}/{number}/{output}{ending}": values
        for name, part in baseline.parts.items()
        for number, call in enumerate(part.calls)
        for ending, own in (("", call.outputs), (_FLOOR, call.noise_floors))
        for output, values in own.items()
    }
    npz.write(outputs := io.BytesIO(), arrays)
    file = _name_for(outputs.getvalue())
    head = {"kind": KIND, "schema": SCHEMA, "optdoctor": __version__, "versions": scrubbed(baseline.versions)}
    fields = {**head, "outputs": file, "parts": {name: _part_to_json(part) for name, part in baseline.parts.items()}}
    with files.writing(folder):
        atomic.write_bytes(os.path.join(folder, file), outputs.getvalue())
        files.write_text(os.path.join(folder, NAME), f"{json.dumps(fields, indent=1)}\n")
        for old in filter(_OUTPUTS.fullmatch, set(os.listdir(folder)) - {file}):
            os.unlink(os.path.join(folder, old))


def _part(name: str, stored: dict[str, Any], arrays: Arrays) -> Part:
    calls = [
        RecordedCall(
            {key: (list(shape), [float(one) for one in sums]) for key, (shape, sums) in call["inputs"].items()},
            call["shapes"],
            {output: arrays[f"{name}/{number}/{output}"] for output in call["shapes"]},
            {
                output: arrays[key]
                for output in call["shapes"]
                if (key := f"{name}/{number}/{output}{_FLOOR}") in arrays
            },
        )
        for number, call in enumerate(stored["calls"])
    ]
    times = stored["paths"].items()
    return Part(calls, {path: time and RelativeTime(time["workload"], float(time["ratio"])) for path, time in times})


def read(folder: str) -> Baseline:
    """Raises ``ValueError`` with the reason if there is none that can be used."""
    if not exists(folder):
        raise ValueError("does not exist")
    try:
        fields = json.loads(files.read_bytes(os.path.join(folder, NAME)))
        if fields["kind"] == KIND and fields["schema"] != SCHEMA:
            raise UsageError(f"has schema {fields['schema']}, and this optdoctor reads schema {SCHEMA}")
        file = os.path.join(folder, os.path.basename(fields["outputs"]))
        if not (os.path.isfile(file) and _name_for(files.read_bytes(file)) == fields["outputs"]):
            raise UsageError(f"has no whole {fields['outputs']}, as when git ignores it or has only its LFS pointer")
        arrays = npz.load(file)
        return Baseline(
            {name: _part(name, part, arrays) for name, part in fields["parts"].items()}, {**fields["versions"]}
        )
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"has a damaged {NAME}") from None
