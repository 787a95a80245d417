"""Convolutions."""

from __future__ import annotations

from probes.ops.record import Op, data, weight
from probes.reference.windows import conv, conv_transpose, fold, unfold

_RESULT = "scale=scale, zero_point=zero"


def _conv(name: str, x: tuple[int, ...], w: tuple[int, ...], pad: int = 0, groups: int = 1, dilation: int = 1) -> Op:
    rank = len(x) - 2
    call = f"conv{rank}d(x, w, b, padding={pad}, groups={groups}, dilation={dilation}"
    return Op(
        name,
        {"x": data(*x), "w": weight(*w), "b": weight(w[0])},
        lambda x, w, b: conv(x, w, b, groups, pad=pad, dilation=dilation),
        torch=f"F.{call})",
        onnx=f"Conv(x, w, b, pads={[pad] * 2 * rank}, group={groups}, dilations={[dilation] * rank})",
        quantize=True,
        torch_int8=f"QF.{call}, {_RESULT})",
    )


def _transposed(rank: int) -> Op:
    return Op(
        f"conv_transpose{rank}d",
        {"x": data(1, 2, *[2] * rank), "w": weight(2, 1 if rank == 3 else 2, *[2 if rank == 3 else 3] * rank)},
        lambda x, w: conv_transpose(x, w, stride=2),
        torch=f"F.conv_transpose{rank}d(x, w, stride=2)",
        onnx=f"ConvTranspose(x, w, strides={[2] * rank})",
    )


OPS = [
    _conv("conv2d", (1, 2, 4, 4), (3, 2, 3, 3), pad=1),
    _conv("conv1d", (1, 2, 8), (3, 2, 3), pad=1),
    _conv("conv3d", (1, 2, 3, 3, 3), (2, 2, 2, 2, 2)),
    _conv("depthwise_conv2d", (1, 3, 4, 4), (3, 1, 3, 3), pad=1, groups=3),
    _conv("grouped_conv2d", (1, 4, 4, 4), (4, 2, 3, 3), groups=2),
    _conv("dilated_conv2d", (1, 2, 5, 5), (2, 2, 2, 2), dilation=2),
    _transposed(2),
    _transposed(1),
    _transposed(3),
    Op("unfold", {"x": data(1, 2, 3, 3)}, lambda x: unfold(x, 2), "F.unfold(x, 2)"),
    Op(
        "fold",
        {"x": data(1, 8, 4)},
        lambda x: fold(x, 3, 2),
        "F.fold(x, (3, 3), 2)",
        "Col2Im(x, [3, 3], [2, 2])",
        opset=18,
    ),
]
