"""The ways to optimize a model. A way is one entry in ``WAYS``, tried on each of its backend's devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from doctor.wording import count, listed

#: Node names by group: see ``probes.models.layers``.
Layers = Mapping[str, list[str]]


class Step(NamedTuple):
    """One try at a way. Each later one gives up some speed for fidelity."""

    summary: str = ""
    options: Mapping[str, Any] = {}


def _keeping_more(layers: Layers) -> Iterator[Step]:
    convolutions, keep = layers["convolutions"], [*layers["tables"], *layers["heads"]]
    names = [name for name, group in (("the embeddings", "tables"), ("the head", "heads")) if layers[group]]
    # Beside many convolutions or feed-forward blocks, a small head is not worth a try of its own.
    alone = layers["vocabularies"] or (len(convolutions) < 2 and not layers["narrowing"])
    kept = [([], []), *[(names, keep)] * bool(alone)]
    for number in sorted({-(-len(convolutions) // part) for part in (12, 5, 2)} - {0}):
        kept.append(([*names, f"the first {count(number, 'convolution')}"], [*keep, *convolutions[:number]]))
    if layers["narrowing"]:
        kept.append(([*kept[-1][0], "the feed-forward outputs"], [*kept[-1][1], *layers["narrowing"]]))
    what, nodes = kept[-1]
    products = [name for name in layers["products"] if name not in nodes]
    for number in sorted({len(products) // 3, 2 * len(products) // 3} - {0}):
        kept.append(([*what, f"the last {count(number, 'other product')}"], [*nodes, *products[-number:]]))
    seen = [set(layers["all"])]
    for what, nodes in kept:
        if set(nodes) not in seen:
            seen.append(set(nodes))
            yield Step(f"{listed(what)} kept in float" if what else "", {"keep": nodes})


class Way(NamedTuple):
    backend: str
    dtype: str
    variant: str = ""
    #: The job in ``probes.backends`` that makes it from the model in float32, and that job's options.
    job: str = ""
    options: Mapping[str, Any] = {}
    #: Further options when the goal is size.
    for_size: Mapping[str, Any] = {}
    #: Its steps, from the groups of layers that ``describe`` beside its job gives.
    steps: Callable[[Layers], Iterator[Step]] | None = None
    #: It rounds activations too. Its fidelity then depends on the data, and its products may saturate.
    activations: bool = False
    #: The devices that it is for. Empty means all.
    devices: tuple[str, ...] = ()
    #: It is converted from torch in its own dtype, and not made from a model in float32.
    direct: bool = False
    #: The only ``sys.platform`` on which its result runs.
    platform: str = ""


#: Stands for the repair that converts an ONNX model to float16 where that is safe.
SAFE_FLOAT16 = "repair"

#: Those that keep the precision come first: the others are made from them, and must beat them.
WAYS = (
    Way("torch", "float32"),
    Way("onnxruntime", "float32"),
    Way("openvino", "float32"),
    Way("torch", "bfloat16", direct=True),
    Way("torch", "float16", direct=True),
    Way("coreml", "float16", direct=True, platform="darwin"),
    Way("onnxruntime", "float16", job=SAFE_FLOAT16),
    Way("openvino", "bfloat16"),
    Way("openvino", "float16", job="openvino.models:store", options={"half": True}),
    Way("openvino", "int8", "weights", "nncf.models:compress", steps=_keeping_more),
    Way(
        "onnxruntime",
        "int8",
        "dynamic",
        "onnxruntime.quantizing:quantize",
        for_size={"tables": True},
        steps=_keeping_more,
        activations=True,
        devices=("cpu",),
    ),
    Way("nncf", "int8", job="nncf.models:quantize", steps=_keeping_more, activations=True),
)
