"""Offer a live model to the converters, which take a source."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from probes import dtypes
from probes.backends.torch import sources
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.rehearsal import Cast
from probes.backends.torch.subject import Subject
from probes.models import calls
from probes.stages import stage


class _AsItIs(Subject):
    """It is fed in its own dtype and on its own device, where any other is fed float32 on the CPU."""

    def tensors(
        self, feeds: Mapping[str, np.ndarray], device: str = "cpu", dtype: str = "float32"
    ) -> tuple[torch.Tensor, ...]:
        return tuple(torch.tensor(feeds[port.name]).to(like) for port, like in zip(self.inputs, self.example))


@contextmanager
def lent(model: Any, example: Any, dtype: str, device: str, call: str) -> Iterator[tuple[dict[str, Any], Subject]]:
    """Gives the source, in evaluation mode. The example is written to the file ``call``."""
    with Cast(model, example, dtype, device, force=True, evaluating=True).running() as (plain, tensors):
        ports = [port._replace(dtype=dtypes.canonical(tensor.dtype)) for port, tensor in zip(plain.inputs, tensors)]
        calls.save(call, dict(zip(plain.module.names, map(to_numpy, tensors))))
        source = {"format": "torch", "kind": "live", "target": uuid.uuid4().hex}
        sources.LIVE[source["target"]] = _AsItIs(plain.module.model, ports, plain.module.call, tensors)
        try:
            yield source, sources.load(source)
        finally:
            del sources.LIVE[source["target"]]
            sources.forget()


def run(source: dict[str, Any], inputs: Sequence[str], output: str, **_: Any) -> dict[str, Any]:
    """What ``probes.models.trial.run`` gives, without another copy of the model."""
    subject = sources.load(source)
    for number, path in enumerate(inputs):
        with stage("run"):
            outputs = subject.module.named(*subject.tensors(calls.load(path)))
        calls.save(f"{output}.{number}.npz", {name: to_numpy(tensor) for name, tensor in outputs.items()})
    return {"failed": {}}
