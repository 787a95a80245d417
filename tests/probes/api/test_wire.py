"""Values keep their types on the way to a worker and back."""

import json

import pytest

from probes.api import wire
from probes.api.errors import BackendError
from probes.api.faults import Fault, VersionLimit
from probes.api.jobs import Reply
from probes.api.models import HubModel, Quantization, Target
from probes.api.outcome import Status


def sent(value):
    return wire.decode(json.loads(json.dumps(wire.encode(value))))


def test_types_survive():
    value = {1: [Target("b", "cpu", "int8", Quantization.STATIC), (HubModel("name", trust=True), None, float("inf"))]}
    assert repr(sent(value)) == repr(value)


def test_an_error_keeps_its_status_and_its_faults():
    faults = [Fault("version-too-new", limit=VersionLimit("ir", 11, 10))]
    error = sent(Reply(error=BackendError(Status.UNSUPPORTED, "load", "too new", faults))).error
    assert (error.status, error.faults, error.faults[0].limit.highest) == (Status.UNSUPPORTED, faults, 10)


@pytest.mark.parametrize("name", ["os:system", "probes.api.wire:import_module", "probes.api.wire:Enum"])
def test_a_cache_file_can_name_only_our_classes(name):
    with pytest.raises(ValueError, match="no class of optdoctor's"):
        wire.decode({"type": name, "args": []})
