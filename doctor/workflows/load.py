"""``doctor.load``."""

import os

from doctor.evaluation import manifest
from doctor.wording import gist
from matrix.errors import UsageError
from probes.api.errors import message_of
from probes.backends import BACKENDS
from probes.runtime import in_process, loading
from probes.runtime.standalone import LoadedModel


def load(folder: str | os.PathLike[str]) -> LoadedModel:
    """Open a result of ``optimize`` in this process, with the settings that it was measured with.

    Call the result with numpy arrays by input name. It gives arrays by output name, in the model's order.
    Its ``predict`` takes texts, pairs, pictures or recordings, and gives an answer for each.
    A result in torch's format can run code as it loads, so load only folders that you trust.
    """
    path = os.path.expanduser(os.fspath(folder))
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
