"""Read --inputs, whatever its kind, into calls."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from doctor.models import arrays
from doctor.models.calls import Call, Calls, with_targets
from doctor.models.encoding import encoded
from doctor.models.inputs import ARRAY_ENDINGS, Inputs
from doctor.models.items import folders, rows
from doctor.models.items.columns import Wanted
from doctor.models.items.sampling import Item, Items, draw
from doctor.models.model import Model, reader
from doctor.models.processing import processing_of, reading_of
from doctor.models.spec import function_named, missing
from doctor.wording import count, some
from matrix.errors import UsageError
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.tasks import PICTURE, RECORDING, TEXT, Processing
from probes.runtime import npz, preprocessing
from probes.tasks import RANKING, SPEECH, task_named

_ENDINGS = {
    PICTURE: (
        *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".ico", ".pcx"),
    ),
    RECORDING: (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".au"),
    TEXT: rows.TABLE_ENDINGS,
}


class Amount(NamedTuple):
    """How many inputs a command takes, unless the user says."""

    most: int = 4
    #: The texts in a call.
    batch: int = 2
    #: With labels, more may be worth their time.
    most_labelled: int = 0


class CallReader:
    """``needs_processing`` says that the model's task is of use even if its inputs are arrays."""

    def __init__(self, session: Session, model: Model, inputs: Inputs, amount: Amount, needs_processing: bool) -> None:
        self._session, self._model, self._inputs, self._batch = session, model, inputs, amount.batch
        self._reading, self._needs_processing = reading_of(model), needs_processing
        are_texts = self._reading and self._reading.kind == TEXT and inputs.are_rows
        self._most = inputs.most or max(amount.most, 4 * amount.batch if are_texts else 0)
        self._most_labelled = inputs.most or max(self._most, amount.most_labelled)

    def processing(self, has_items: bool = False) -> Processing:
        """Without items nothing depends on it, so a model whose processor does not load is still judged."""
        task, preprocess = self._inputs.task, self._inputs.preprocess
        if not (has_items or self._needs_processing or task or preprocess):
            return Processing()
        try:
            return processing_of(self._session, self._model, task, preprocess, has_items)
        except UsageError as error:
            if has_items or preprocess or (task and not self._model.task):
                raise
            return Processing(problem=str(error).rstrip("."))

    def _wanted(self, processing: Processing) -> Wanted:
        return self._inputs.wanted(
            role="text" if processing.reads == TEXT else "file",
            takes_pairs=processing.reads == TEXT and bool(task_named(processing.task).pairs),
            ranks=processing.task == RANKING,
            takes_transcripts=processing.task == SPEECH,
        )

    def _encoded(self, items: Items, processing: Processing) -> Calls:
        name, is_capped = self._inputs.name, not self._inputs.most
        return encoded(self._session, self._model, items, processing, name, self._batch, is_capped)

    def _takes_no(self, what: str) -> UsageError:
        takes = "; ".join(f"{spec.name} {spec.describe()}" for spec in self._model.inputs if not spec.optional)
        return UsageError(f"{self._inputs.name} {what}, and {self._model.name} takes {takes}. Give it .npz files.")

    def _from_rows(self) -> Calls:
        path, kind = self._inputs.path, self._reading.kind if self._reading else ""
        if kind in (PICTURE, RECORDING) and path.lower().endswith(_ENDINGS[kind]):
            return self._encoded(draw([Item(path)], 1), self.processing(has_items=True))
        if path:
            rows.refuse_other_kinds(path)
        is_listing = kind in (PICTURE, RECORDING) and (
            not path or self._inputs.columns or rows.names_files(path, _ENDINGS[kind])
        )
        if not (kind == TEXT or is_listing):
            raise self._takes_no("is taken as texts, which need an input 'input_ids'")
        processing = self.processing(has_items=True)
        return self._encoded(self._inputs.rows(self._wanted(processing), self._most, self._most_labelled), processing)

    def _of_arrays(self, calls: list[Call], notes: Sequence[str] = ()) -> Calls:
        if self._inputs.columns:
            raise UsageError(f"--columns is for a table, and {self._inputs.name} holds arrays.")
        labels = {one.label for call in calls for one in call.annotations if isinstance(one.label, str)}
        self._needs_processing |= bool(labels)
        return Calls(calls, self.processing(), notes=notes, every_label=sorted(labels))

    def _from_array_files(self, every_file: Sequence[PurePosixPath], used: Sequence[PurePosixPath]) -> Calls:
        items = folders.from_folder(self._inputs.path, every_file, used, False, self._most, self._most_labelled)
        each = max(self._most // len(items.drawn), 1)
        calls = [
            one for path, label in sorted(items.drawn) for one in arrays.from_file(str(path), self._model, each, label)
        ]
        notes = [f"Read {count(items.total, 'file')} with labels, {items.found_in}."] if items.found_in else []
        found = self._of_arrays(calls, notes)
        return found._replace(every_label=items.every_label or found.every_label)

    def _from_folder(self) -> Calls:
        folder, kind = self._inputs.path, self._reading.kind if self._reading else ""
        every_file = folders.files_in(folder)

        def ending_in(endings: tuple[str, ...]) -> list[PurePosixPath]:
            return [path for path in every_file if path.suffix.lower() in endings]

        own, array_files = ending_in(_ENDINGS.get(kind, ())), ending_in(ARRAY_ENDINGS)
        at_the_top = [path for path in array_files if len(path.parts) == 1 and path.suffix.lower() == ".npz"]
        if at_the_top or (array_files and not own):
            return self._from_array_files(every_file, at_the_top or array_files)
        if own and kind == TEXT:
            raise UsageError(f"{folder} is a folder. Name one table in it, such as {os.path.join(folder, own[0])}.")
        if kind == TEXT or not own:
            found = some(sorted({path.suffix.lower() or path.name for path in every_file}))
            media = "" if kind == TEXT else f" and no {kind or 'picture that this model could take'}"
            raise self._takes_no(f"holds no .npz or .npy file{media} ({f'it has {found}' if found else 'it is empty'})")
        processing = self.processing(has_items=True)
        wanted, amounts = self._wanted(processing), (self._most, self._most_labelled)
        listings = [path for path in ending_in(rows.TABLE_ENDINGS) if str(path.with_suffix("")).lower() == "metadata"]
        if listings:
            return self._encoded(rows.from_file(os.path.join(folder, listings[0]), wanted, *amounts), processing)
        return self._encoded(
            folders.from_folder(folder, every_file, own, wanted.takes_transcripts, *amounts), processing
        )

    def _from_code(self, function: tuple[str, str] | None) -> Calls:
        names, folder = [spec.name for spec in self._model.inputs], self._session.workspace()
        failure = f"cannot use {self._inputs.name}"
        if function:
            with reader(self._session, failure) as executor:
                paths = executor.run(preprocessing.from_function, *function, names, self._most, folder)
        else:
            executor = self._session.executor("", isolation=Isolation.THIS_PROCESS)
            try:
                paths = executor.run(preprocessing.from_calls, self._inputs.items, names, folder)
            except BackendError as error:
                raise UsageError(f"{failure}: {error.message}") from None
        named = {f"item {number} of {self._inputs.name}": path for number, path in enumerate(paths)}
        return self._of_arrays([arrays.annotated(npz.load(path), name, self._model) for name, path in named.items()])

    def _read(self) -> Calls:
        path = self._inputs.path
        if self._inputs.are_rows:
            return self._from_rows()
        if not path or function_named(path):
            return self._from_code(function_named(path))
        if not os.path.exists(path):
            raise missing(path)
        return (
            self._from_folder()
            if os.path.isdir(path)
            else self._of_arrays(arrays.from_file(path, self._model, self._most))
        )

    def read(self) -> Calls:
        if not (found := self._read()).calls:
            raise UsageError(f"{self._inputs.name} gives no inputs.")
        return with_targets(found)
