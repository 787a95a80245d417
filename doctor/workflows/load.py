"""``doctor.load``."""

import os
from typing import Any

from doctor.evaluation import manifest
from doctor.wording import gist
from matrix.errors import UsageError
from probes.api.errors import message_of
from probes.backends import BACKENDS
from probes.runtime import in_process, loading
from probes.runtime.standalone import LoadedModel


def _pipeline(path: str) -> Any:
    try:
        from probes.runtime.standalone_pipeline import LoadedPipeline

        with in_process.quietly():
            return LoadedPipeline(path, _model)
    except UsageError:
        raise
    except Exception as error:  # diffusers has kinds of its own
        raise UsageError(f"{path} does not load as a pipeline: {gist(message_of(error), 400)}") from error


def load(folder: str | os.PathLike[str]) -> Any:
    """Open a result of ``optimize`` in this process, with the settings that it was measured with.

    Call the result with numpy arrays by input name. It gives arrays by output name, in the model's order.
    Its ``predict`` takes texts, pairs, pictures or recordings, and gives an answer for each.
    A generative model's ``generate`` gives texts, and a pipeline's gives pictures.
    A pipeline, or a result in torch's format, can run code as it loads, so load only folders that you trust.
    """
    path = os.path.expanduser(os.fspath(folder))
    if (stored := manifest.read(path)).makes_pictures:
        manifest.ensure_whole(path, stored)
        return _pipeline(path)
    return _model(path)


def _model(path: str) -> LoadedModel:
    backend = BACKENDS[manifest.whole_model(path).config.runtime]
    try:
        with in_process.quietly(), loading.hidden(backend.hidden_at_import):
            runner_class = backend.runner_class()
    except ModuleNotFoundError as error:
        raise UsageError(f"{path} runs on {backend.title}: {error}. Install {backend.distributions[0]}.") from error
    try:
        return LoadedModel(path, runner_class)
    except Exception as error:  # each runtime has kinds of its own
        raise UsageError(f"{path} does not load on {backend.title}: {gist(message_of(error), 400)}") from error
