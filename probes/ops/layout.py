"""Ops that move values and compute nothing."""

import numpy as np

from probes.dtypes import ALL, NUMBERS
from probes.ops.record import Op, data

_X = {"x": data(2, 3, 4)}
_PAIR = {"x": data(2, 3), "y": data(2, 3)}


def _pad(name: str, numpy_mode: str, torch_mode: str, opset: int = 17) -> Op:
    return Op(
        name,
        {"x": data(1, 1, 3, 3)},
        lambda x: np.pad(x, [(0, 0), (0, 0), (2, 1), (1, 2)], numpy_mode),  # type: ignore[call-overload]
        f"F.pad(x, (1, 2, 2, 1), '{torch_mode}')",
        f"Pad(x, [0, 0, 2, 1, 0, 0, 1, 2], mode='{numpy_mode}')",
        NUMBERS,
        opset,
    )


OPS = [
    Op("concat", _PAIR, lambda x, y: np.concatenate([x, y], 1), "torch.cat([x, y], 1)", "Concat(x, y, axis=1)", ALL),
    Op(
        "stack",
        _PAIR,
        lambda x, y: np.stack([x, y]),
        "torch.stack([x, y])",
        "Concat(Unsqueeze(x, [0]), Unsqueeze(y, [0]), axis=0)",
        ALL,
    ),
    Op(
        "split",
        _X,
        lambda x: tuple(np.split(x, [1], 2)),
        "x.split([1, 3], 2)",
        "Split(x, [1, 3], axis=2, outputs=2)",
        ALL,
        free_axes=(0,),
    ),
    Op(
        "slice",
        _X,
        lambda x: x[:, 1:, ::2],
        "x[:, 1:, ::2]",
        "Slice(x, [1, 0], [3, 4], [1, 2], [1, 2])",
        ALL,
        free_axes=(0,),
    ),
    Op("reshape", _X, lambda x: x.reshape(4, 6), "x.reshape(4, 6)", "Reshape(x, [4, 6])", ALL),
    Op("flatten", _X, lambda x: x.reshape(2, 12), onnx="Flatten(x)", dtypes=ALL),
    Op(
        "transpose",
        _X,
        lambda x: x.transpose(2, 0, 1),
        "x.permute(2, 0, 1).contiguous()",
        "Transpose(x, perm=[2, 0, 1])",
        ALL,
    ),
    Op("squeeze", {"x": data(3, 1, 4)}, lambda x: x[:, 0], "x.squeeze(1)", "Squeeze(x, [1])", ALL),
    Op("unsqueeze", _X, lambda x: x[:, None], "x.unsqueeze(1)", "Unsqueeze(x, [1])", ALL),
    Op(
        "expand",
        {"x": data(3, 1)},
        lambda x: np.broadcast_to(x, (3, 4)),
        "x.expand(3, 4).contiguous()",
        "Expand(x, [3, 4])",
        ALL,
    ),
    Op("tile", {"x": data(2, 3)}, lambda x: np.tile(x, (2, 2)), "x.repeat(2, 2)", "Tile(x, [2, 2])", ALL),
    Op("repeat_interleave", {"x": data(2, 3)}, lambda x: x.repeat(2, 1), "x.repeat_interleave(2, 1)", dtypes=ALL),
    Op("flip", _X, lambda x: x[..., ::-1], "x.flip(2)", "Slice(x, [-1], [-5], [2], [-1])", ALL, free_axes=(0,)),
    Op(
        "roll",
        _X,
        lambda x: np.roll(x, 1, 2),
        "x.roll(1, 2)",
        "Concat(Slice(x, [3], [4], [2]), Slice(x, [0], [3], [2]), axis=2)",
        ALL,
        free_axes=(0,),
    ),
    _pad("pad", "constant", "constant"),
    _pad("pad_reflect", "reflect", "reflect"),
    _pad("pad_replicate", "edge", "replicate"),
    _pad("pad_circular", "wrap", "circular", opset=19),
]
