"""Normalization layers, and softmax."""

import numpy as np

from probes.ops.record import Form, Op, data, weight
from probes.reference import layers

_ROWS = {"x": data(2, 3, 8)}
_IMAGE = {"x": data(1, 4, 3, 3), "w": weight(4), "b": weight(4)}
_CENTRED = "Sub(x, ReduceMean(x, axes=[-1]))"

OPS = [
    Op(
        "layer_norm",
        {**_ROWS, "w": weight(8), "b": weight(8)},
        lambda x, w, b: layers.standardize(x) * w + b,
        "F.layer_norm(x, [len(w)], w, b)",
        "LayerNormalization(x, w, b)",
        rewrite=Form(
            "mean and variance spelled out",
            "(x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, False, True) + 1e-5) * w + b",
            f"Add(Mul(Div(c := {_CENTRED}, Sqrt(Add(ReduceMean(Mul(c, c), axes=[-1]), 1e-5))), w), b)",
        ),
    ),
    # The ONNX form is the one that exporters write below opset 21.
    Op(
        "group_norm",
        _IMAGE,
        lambda x, w, b: layers.group_norm(x, w, b, 2),
        "F.group_norm(x, 2, w, b)",
        "Add(Mul(Reshape(InstanceNormalization(Reshape(x, [1, 2, -1]), [1.0, 1.0], [0.0, 0.0]), [1, 4, 3, 3]),"
        " Unsqueeze(w, [1, 2])), Unsqueeze(b, [1, 2]))",
        free_axes=(),
    ),
    Op(
        "batch_norm",
        {**_IMAGE, "mean": weight(4), "var": weight(4, low=0.5, high=2)},
        layers.batch_norm,
        "F.batch_norm(x, mean, var, w, b)",
        "BatchNormalization(x, w, b, mean, var)",
        gradients=("x", "w", "b"),
    ),
    Op(
        "instance_norm",
        _IMAGE,
        lambda x, w, b: layers.group_norm(x, w, b, 4),
        "F.instance_norm(x, weight=w, bias=b)",
        "InstanceNormalization(x, w, b)",
    ),
    Op(
        "rms_norm",
        {**_ROWS, "w": weight(8)},
        layers.rms_norm,
        "F.rms_norm(x, [len(w)], w, 1e-5)",
        "RMSNormalization(x, w)",
        opset=23,
        rewrite=Form(
            "the mean square spelled out",
            "x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * w",
            "Mul(Div(x, Sqrt(Add(ReduceMean(Mul(x, x), axes=[-1]), 1e-5))), w)",
        ),
    ),
    Op(
        "local_response_norm",
        {"x": data(1, 4, 3, 3)},
        lambda x: layers.local_response_norm(x, 0.75),
        "F.local_response_norm(x, 3, alpha=0.75)",
        "LRN(x, size=3, alpha=0.75)",
    ),
    Op(
        "normalize",
        _ROWS,
        lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
        "F.normalize(x, dim=-1)",
        "LpNormalization(x)",
        rewrite=Form("a division by ReduceL2", onnx="Div(x, ReduceL2(x, axes=[-1]))"),
    ),
    Op("softmax", _ROWS, layers.softmax, "F.softmax(x, -1)", "Softmax(x)"),
    Op("log_softmax", _ROWS, layers.log_softmax, "F.log_softmax(x, -1)", "LogSoftmax(x)"),
]
