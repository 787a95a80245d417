"""Resizing, warping and the detection ops."""

from __future__ import annotations

from probes.dtypes import ALL, FLOATS
from probes.ops.record import Op, data, given, unit
from probes.reference import sampling

_IMAGE = {"x": data(1, 1, 3, 3)}
_BOXES = [[[0, 0, 2, 2], [0, 0.25, 2, 2.25], [3, 3, 4, 4], [1.5, 1.5, 3.5, 3.5]]]


def _linear(name: str, mode: str, shape: tuple[int, ...]) -> Op:
    scales = [1, 1] + [2] * (len(shape) - 2)
    return Op(
        name,
        {"x": data(*shape)},
        lambda x: sampling.resize(x, 2 * x.shape[-1], sampling.triangle),
        f"F.interpolate(x, scale_factor=2.0, mode='{mode}')",
        f"Resize(x, None, const({scales}, 'float32'), mode='linear')",
    )


OPS = [
    _linear("resize", "bilinear", (1, 1, 3, 3)),
    _linear("resize_linear1d", "linear", (1, 2, 5)),
    _linear("resize_trilinear", "trilinear", (1, 1, 2, 2, 2)),
    Op(
        "resize_nearest",
        _IMAGE,
        lambda x: x.repeat(2, 2).repeat(2, 3),
        "F.interpolate(x, scale_factor=2.0)",
        "Resize(x, None, const([1, 1, 2, 2], 'float32'),"
        " coordinate_transformation_mode='asymmetric', nearest_mode='floor')",
        (*FLOATS, "uint8"),
    ),
    Op(
        "resize_bicubic",
        _IMAGE,
        lambda x: sampling.resize(x, 6, sampling.cubic),
        "F.interpolate(x, (6, 6), mode='bicubic')",
        "Resize(x, None, None, [1, 1, 6, 6], mode='cubic')",
        free_axes=(-1,),
    ),
    Op(
        "resize_bicubic_antialias",
        {"x": data(1, 1, 8, 8)},
        lambda x: sampling.resize(x, 4, sampling.soft_cubic, antialias=True),
        "F.interpolate(x, (4, 4), mode='bicubic', antialias=True)",
        "Resize(x, None, None, [1, 1, 4, 4], mode='cubic', antialias=1, cubic_coeff_a=-0.5, exclude_outside=1)",
        opset=18,
        free_axes=(-1,),
    ),
    # torchvision's Resize uses this one.
    Op(
        "resize_antialias",
        {"x": data(1, 1, 8, 8)},
        lambda x: sampling.resize(x, 4, sampling.triangle, antialias=True),
        "F.interpolate(x, (4, 4), mode='bilinear', antialias=True)",
        "Resize(x, None, None, [1, 1, 4, 4], mode='linear', antialias=1, exclude_outside=1)",
        opset=18,
        free_axes=(-1,),
    ),
    Op(
        "grid_sample",
        {"x": data(1, 2, 3, 3), "grid": unit(1, 3, 3, 2)},
        sampling.grid_sample,
        "F.grid_sample(x, grid, align_corners=False)",
        "GridSample(x, grid)",
    ),
    Op(
        "affine_grid",
        {"theta": unit(1, 2, 3)},
        lambda theta: sampling.affine_grid(theta, 4),
        "F.affine_grid(theta, [1, 1, 4, 4], align_corners=False)",
        "AffineGrid(theta, [1, 1, 4, 4])",
        opset=20,
        free_axes=(),
    ),
    Op(
        "pixel_shuffle",
        {"x": data(1, 4, 2, 2)},
        lambda x: x.reshape(2, 2, 2, 2).transpose(2, 0, 3, 1).reshape(1, 1, 4, 4),
        "F.pixel_shuffle(x, 2)",
        "DepthToSpace(x, blocksize=2, mode='CRD')",
        ALL,
    ),
    Op(
        "pixel_unshuffle",
        {"x": data(1, 1, 4, 4)},
        lambda x: x.reshape(2, 2, 2, 2).transpose(1, 3, 0, 2).reshape(1, 4, 2, 2),
        "F.pixel_unshuffle(x, 2)",
        "SpaceToDepth(x, blocksize=2)",
        ALL,
    ),
    Op(
        "roi_align",
        {"x": data(1, 2, 4, 4), "boxes": given([[0.5, 0.5, 3, 3.5], [1, 0.75, 3.5, 2.75]])},
        lambda x, boxes: sampling.roi_align(x, boxes, 2),
        onnx="RoiAlign(x, boxes, [0, 0], output_height=2, output_width=2, sampling_ratio=1)",
    ),
    Op(
        "non_max_suppression",
        {"boxes": given(_BOXES), "scores": given([[[0.7, 0.9, 0.4, 0.6]]])},
        lambda boxes, scores: sampling.non_max_suppression(boxes[0], scores[0, 0], 0.5),
        onnx="NonMaxSuppression(boxes, scores, [4], const([0.5], 'float32'))",
        dtypes=("float32", "float16"),
        free_axes=(),
    ),
]
