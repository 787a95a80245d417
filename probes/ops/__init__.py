"""Every op, by name. Each module here is a family and lists its records in ``OPS``."""

from __future__ import annotations

from importlib import import_module

from probes.ops.record import Op

_FAMILIES = (
    *("convolution", "linear_algebra", "normalization", "attention", "activation", "pooling", "resampling"),
    *("arithmetic", "logic", "reduction", "indexing", "layout", "fft", "loss", "quantized", "fused"),
)
FAMILIES: dict[str, list[Op]] = {family: import_module(f"{__name__}.{family}").OPS for family in _FAMILIES}
OPS: dict[str, Op] = {op.name: op for family in FAMILIES.values() for op in family}

#: What a convolutional or attention model cannot do without. These cells decide on a path.
ESSENTIAL = ("conv2d", "layer_norm", "linear", "matmul", "softmax", "gelu", "relu", "add")

#: What ``doctor`` runs unless told otherwise.
CORE = (
    *ESSENTIAL,
    *("depthwise_conv2d", "conv_transpose2d", "group_norm", "batch_norm", "attention", "embedding"),
    *("silu", "sigmoid", "mul", "mean", "concat", "where", "max_pool2d", "avg_pool2d", "avg_pool3d"),
    *("resize", "grid_sample", "rfft", "cdist", "nhwc_conv"),
)
