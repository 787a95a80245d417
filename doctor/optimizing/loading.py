"""``doctor.load``."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from doctor.optimizing import manifest
from doctor.wording import gist
from matrix.errors import UsageError
from probes import guest
from probes.backends import BACKENDS, loading
from probes.models.folder import open_folder
from probes.stages import message_of


def load(folder: str | os.PathLike[str]) -> Callable[..., dict[str, Any]]:
    """Open a result of ``optimize`` in this process, with the settings that it was measured with.

    Call the result with numpy arrays by input name. It gives arrays by output name, in the model's order.
    A result in torch's format can run code as it loads, so load only folders that you trust.
    """
    path = os.path.expanduser(os.fspath(folder))
    found = manifest.read(path)
    if "components" in found:
        raise UsageError(f"{path} holds a pipeline. Load one of its folders: {', '.join(found['components'])}.")
    manifest.ensure_whole(path, found)
    spec = BACKENDS[found["runtime"]]
    try:
        with guest.quietly(), loading.hidden(spec.hidden_at_import):
            open_runner = spec.part("standalone").open_runner
    except ModuleNotFoundError as error:
        raise UsageError(f"{path} runs on {spec.title}: {error}. Install {spec.distributions[0]}.") from error
    try:
        return open_folder(path, open_runner)
    except Exception as error:  # each runtime has kinds of its own
        raise UsageError(f"{path} does not load on {spec.title}: {gist(message_of(error), 400)}") from error
