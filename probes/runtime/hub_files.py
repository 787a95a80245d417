"""The files of a model on the Hugging Face hub, or in a folder of that layout."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from probes.api import jobs
from probes.api.errors import BackendError, refusal
from probes.api.models import HUB_FILES, HubModel
from probes.api.outcome import Status

_NOT_HERE = "it is no file or folder here, and the Hugging Face hub"
_POLL_SECONDS = 1.0


class OutOfReach(BackendError):
    """The file is not in the cache, and the hub cannot be asked for it."""


def _download(name: str, revision: str, file: str) -> str | None:
    hub = import_module("huggingface_hub")
    try:
        return hub.hf_hub_download(name, file, revision=revision or None)
    except hub.utils.GatedRepoError as error:
        raise refusal(
            "it is gated. Accept its terms on its page of the hub, and log in with `hf auth login` or HF_TOKEN"
        ) from error
    except hub.utils.RevisionNotFoundError as error:
        raise refusal(f"it has no branch, tag or commit '{revision}'") from error
    except hub.utils.LocalEntryNotFoundError as error:
        # A mirror may answer that a file is not there without the hub's own words for it.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        raise OutOfReach(Status.UNSUPPORTED, "build", f"{_NOT_HERE} is out of reach or refuses it") from error
    except hub.utils.EntryNotFoundError:
        return None
    except hub.utils.HfHubHTTPError as error:
        raise refusal(f"{_NOT_HERE} has no such model, or keeps it private. Log in if it is yours") from error


@lru_cache(maxsize=None)
def _index(name: str, revision: str) -> str:
    """The file that says what the model is. The one that is cached is asked for first, as the hub may be away."""
    cached = import_module("huggingface_hub").try_to_load_from_cache
    for file in sorted(HUB_FILES, key=lambda file: not isinstance(cached(name, file, revision=revision or None), str)):
        if path := _download(name, revision, file):
            return path
    what = f"no such model at '{revision}'" if revision else "no such model"
    raise refusal(f"{_NOT_HERE} has {what}, or it has no config.json and no model_index.json")


def commit_of(model: HubModel) -> str:
    """Empty for a folder."""
    return "" if os.path.isdir(model.name) else Path(_index(model.name, model.revision)).parent.name


def fetch(model: HubModel, file: str) -> str | None:
    """Where the file is on this disk. None if the model has none of that name."""
    if os.path.isdir(model.name):
        return path if os.path.isfile(path := os.path.join(model.name, file)) else None
    index = Path(_index(model.name, model.revision))
    if (index.parent / file).is_file():
        return str(index.parent / file)
    cached = import_module("huggingface_hub").try_to_load_from_cache(model.name, file, revision=index.parent.name)
    return None if cached is not None or file in HUB_FILES else _download(model.name, model.revision, file)


def read_json(model: HubModel, file: str) -> Any:
    """None if the model has no such file."""
    if (path := fetch(model, file)) is None:
        return None
    with open(path, "rb") as opened:
        return json.load(opened)


def forget_places(path: str) -> None:
    """Take out of a saved config the places on this machine that it was loaded from."""
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        config = {key: value for key, value in json.load(file).items() if not key.endswith(("_path", "_file", "_dir"))}
        file.seek(0)
        file.truncate(file.write(json.dumps(config, indent=1).encode()))


def _cached_bytes(name: str) -> int:
    cache, total = import_module("huggingface_hub").constants.HF_HUB_CACHE, 0
    for path in Path(cache, f"models--{name.replace('/', '--')}", "blobs").glob("*"):
        with suppress(OSError):  # it was renamed as its download ended
            total += path.stat().st_size
    return total


@contextmanager
def _watching_download(name: str) -> Iterator[None]:
    """While bytes arrive, the job is not hung."""
    ended, before = threading.Event(), _cached_bytes(name)

    def watch() -> None:
        seen = before
        while not ended.wait(_POLL_SECONDS):
            if (now := _cached_bytes(name)) > seen:
                jobs.report_progress(f"downloading {name}: {(now - before) / 1e6:,.1f} MB")
                seen = now

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def pretrained(kind: Any, model: HubModel, **options: Any) -> Any:
    """``kind.from_pretrained``, for a class of transformers or diffusers."""
    if os.path.isdir(model.name):
        return kind.from_pretrained(model.name, **options)
    with _watching_download(model.name):
        return kind.from_pretrained(model.name, revision=model.revision or None, **options)
