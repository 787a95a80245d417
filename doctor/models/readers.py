"""Read --inputs, whatever its kind, into a file for each call."""

import os
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from doctor import files
from doctor.models.model import Model, reader
from doctor.models.spec import function_named, missing
from matrix.errors import UsageError
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.models import HubModel, ModelFile
from probes.runtime import npz, preprocessing

_T = TypeVar("_T")


class Inputs(NamedTuple):
    """What the user said of the inputs."""

    #: A file, a folder or a function.
    source: str | None = None
    #: The sizes of made-up inputs, as ``--shape`` spells them.
    shapes: Sequence[str] = ()
    #: Calls or texts that live in this process.
    items: Sequence[Any] = ()

    @property
    def name(self) -> str:
        """Empty if the user gave none."""
        return self.source or ("the inputs" if self.items else "")

    @property
    def are_texts(self) -> bool:
        if not self.source:
            return bool(self.items) and all(isinstance(item, str) for item in self.items)
        path = os.path.expanduser(self.source)
        return os.path.isfile(path) and not (path.lower().endswith((".npz", ".npy")) or zipfile.is_zipfile(path))

    def texts(self) -> list[str]:
        """Each text once."""
        given = files.read_text(os.path.expanduser(self.source)).splitlines() if self.source else self.items
        if any("\0" in text for text in given):
            raise UsageError(f"{self.name} is neither an .npz file nor text.")
        if not (texts := list(dict.fromkeys(filter(None, map(str.strip, given))))):
            raise UsageError(f"{self.name} gives no inputs.")
        return texts


def spread(items: Sequence[_T], most: int) -> list[_T]:
    """At most so many, from all over the list, which may be sorted by class."""
    return list(items) if len(items) <= most else [items[number * len(items) // most] for number in range(most)]


def read_call(path: str) -> dict[str, np.ndarray]:
    files.read_bytes(path, 1)
    try:
        call = npz.load(path)
        if all(isinstance(values, np.ndarray) for values in call.values()):
            return call
        why = "it holds other files"
    except Exception as error:  # zipfile, zlib and numpy each have kinds of their own
        pickled = "Object arrays" in str(error)
        why = "it holds Python objects, which are pickles" if pickled else "it is damaged, or another kind of file"
    raise UsageError(f"cannot read {path} as an .npz of arrays: {why}.")


def _with_preprocessor(model: Model, inputs: Inputs, config_file: str) -> HubModel:
    """For an ONNX file from the hub, the tokenizer or image processor lies beside it or one folder up."""
    if isinstance(model.spec, HubModel):
        return model.spec
    if isinstance(model.spec, ModelFile):
        beside = os.path.dirname(os.path.abspath(model.spec.path))
        for folder in (beside, os.path.dirname(beside)):
            if os.path.isfile(os.path.join(folder, config_file)):
                return HubModel(folder)
    raise UsageError(
        f"{inputs.name} needs the model's own preprocessing, and {model.name} has no {config_file}. "
        "Give the inputs as .npz files."
    )


class CallReader:
    """Reads at most ``most`` inputs. Texts go ``batch`` to a call, unless the model fixes that number."""

    def __init__(self, session: Session, model: Model, inputs: Inputs, most: int, batch: int) -> None:
        self._session, self._model, self._inputs, self._most, self._batch = session, model, inputs, most, batch
        self._names, self._folder = [spec.name for spec in model.inputs], session.workspace()
        self._failure = f"cannot use {inputs.name}"

    def _from_texts(self) -> list[str]:
        model, name = self._model, self._inputs.name
        if "input_ids" not in self._names:
            raise UsageError(
                f"{name} is taken as texts, and {model.name} has no input 'input_ids'. Give the inputs as .npz files."
            )
        dims = model.inputs[self._names.index("input_ids")].dims or ()
        rows, length = [dim if isinstance(dim, int) else None for dim in (*dims, "", "")][:2]
        batch = rows or self._batch
        texts = spread(self._inputs.texts(), max(self._most, 4 * batch))
        whole = texts[: len(texts) - len(texts) % (rows or 1)]
        hub = _with_preprocessor(model, self._inputs, "tokenizer_config.json")
        with reader(self._session, self._failure) as executor:
            return executor.run(preprocessing.from_texts, whole, hub, self._names, length, batch, self._folder)

    def _from_images(self, paths: Sequence[str]) -> list[str]:
        if "pixel_values" not in self._names:
            why = f"{self._model.name} has no input 'pixel_values' for images"
            raise UsageError(f"{self._inputs.name} holds no .npz file, and {why}.")
        hub = _with_preprocessor(self._model, self._inputs, "preprocessor_config.json")
        with reader(self._session, self._failure) as executor:
            return executor.run(preprocessing.from_images, paths, hub, self._names, self._most, self._folder)

    def _from_items(self) -> list[str]:
        executor = self._session.executor("", isolation=Isolation.THIS_PROCESS)
        try:
            return executor.run(preprocessing.from_items, self._inputs.items, self._names, self._folder)
        except BackendError as error:
            raise UsageError(f"{self._failure}: {error.message}") from None

    def files(self) -> dict[str, str]:
        """Each call's file, by what to call it in a message."""
        source = os.path.expanduser(self._inputs.source or "")
        if self._inputs.are_texts:
            paths = self._from_texts()
        elif not source:
            paths = self._from_items()
        elif function := function_named(source):
            with reader(self._session, self._failure) as executor:
                paths = executor.run(preprocessing.from_function, *function, self._names, self._most, self._folder)
        elif not os.path.exists(source):
            raise missing(source)
        elif not os.path.isdir(source):
            return {source: source}
        else:
            try:
                inside = sorted(entry.path for entry in os.scandir(source) if entry.is_file() and entry.name[0] != ".")
            except OSError as error:
                raise UsageError(f"{self._failure}: {error.strerror}") from None
            if archives := [path for path in inside if path.lower().endswith(".npz")]:
                return {path: path for path in spread(archives, self._most)}
            paths = self._from_images(inside)
        if not paths:
            raise UsageError(f"{self._inputs.name} gives no inputs.")
        return {f"item {number} of {self._inputs.name}": path for number, path in enumerate(paths)}
