"""The advice, where the two test models disagree."""

import pytest

from doctor.evaluation.ranking import exceptions
from doctor.report import Path
from probes.api.outcome import Status


def timed(backend, transformer, convolutional):
    times = {"workloads_ms": {"transformer": transformer, "convolutional": convolutional}}
    return Path(backend, "cpu", "float32", Status.OK, milliseconds=transformer + convolutional, measured=times)


@pytest.mark.parametrize(
    ("rival", "said"), [(4.8, []), (4.0, ["for convolutional nets, OpenVINO on the CPU in float32"])]
)
def test_a_path_that_is_clearly_faster_on_one_kind_of_model_is_named(rival, said):
    winner = timed("onnxruntime", 5.0, 5.0)
    assert exceptions([winner, timed("openvino", 8.0, rival)], winner) == said
