"""Items from the files in a folder. Subfolders, or text files beside recordings, give their labels."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePosixPath

from doctor import files
from doctor.models.items.sampling import Item, Items, draw
from doctor.wording import count
from matrix.errors import UsageError

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


def files_in(folder: str) -> list[PurePosixPath]:
    """From the folder down, without what systems and editors leave there."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    found, seen = [], set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(root) not in seen  # a link may lead back up
        seen.add(os.path.realpath(root))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith((".", "__MACOSX", "@eaDir")))
        inside = os.path.relpath(root, folder).split(os.sep)
        found += [PurePosixPath(*inside, name) for name in names if is_new and not name.startswith(".")]
    return sorted(found)


def _classes(paths: Sequence[PurePosixPath]) -> list[str | None]:
    """The folders at the first level that has several, other than a dataset's splits. ``train`` may be a class."""
    for level in range(max(len(path.parts) for path in paths) - 1):
        found = [path.parts[level] if level < len(path.parts) - 1 else None for path in paths]
        names = {name.lower() for name in found if name}
        if len(names) > 1 and not names <= _SPLITS:
            return found
    return [None] * len(paths)


def _transcripts(folder: str, recordings: Sequence[str], every_file: Sequence[PurePosixPath]) -> list[str | None]:
    """From ``NAME.txt``, or from a line that begins with NAME in a ``.trans.txt`` beside it."""
    listings = {path.parent: path for path in every_file if path.name.endswith(".trans.txt")}
    present = set(every_file)

    @lru_cache
    def listed_in(listing: PurePosixPath) -> dict[str, str]:
        return dict(line.partition(" ")[::2] for line in files.read_text(os.path.join(folder, listing)).splitlines())

    def transcript(path: PurePosixPath) -> str | None:
        if (own := path.with_suffix(".txt")) in present:
            return files.read_text(os.path.join(folder, own)).strip()
        return listed_in(listings[path.parent]).get(path.stem) if path.parent in listings else None

    return [transcript(PurePosixPath(name)) for name in recordings]


def from_folder(
    folder: str,
    every_file: Sequence[PurePosixPath],
    used: Sequence[PurePosixPath],
    takes_transcripts: bool,
    most: int,
    most_labelled: int,
) -> Items:
    """``used`` are those of its files that the model takes."""
    classes = [None] * len(used) if takes_transcripts else _classes(used)
    has_classes = any(classes)
    has_transcripts = takes_transcripts and any(path.suffix == ".txt" for path in every_file)
    items = map(Item, map(str, used), classes)
    found = draw(items, most_labelled if has_classes or has_transcripts else most)
    names, labels = [str(item.value) for item in found.drawn], [item.label for item in found.drawn]
    labels = _transcripts(folder, names, every_file) if has_transcripts else labels
    origin = f"from the names of {count(len(found.every_label), 'subfolder')}" if has_classes else ""
    others = [path for path in set(every_file) - set(used) if not (has_transcripts and path.suffix == ".txt")]
    return found._replace(
        drawn=[Item(os.path.join(folder, *name.split("/")), label) for name, label in zip(names, labels, strict=True)],
        found_in="from the text files beside them" if has_transcripts and any(labels) else origin,
        left_out=count(len(others), "other file") if others else "",
    )
