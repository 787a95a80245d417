"""The ops that quantized models are made of."""

import numpy as np

from probes.ops.record import Op, data, given, weight
from probes.reference import arrays
from probes.reference.windows import conv

_BYTES = ("int8", "uint8")
_SINGLE = ("float32", "float16")
_MATRICES = {"x": data(17, 8, low=-8, high=8), "w": weight(8, 8, low=0, high=8)}
_IMAGE = {"x": data(1, 2, 4, 4, low=0, high=8), "w": weight(2, 2, 3, 3, low=0, high=4)}
#: Quantizing these loses nothing, so a runtime that skips that step is right as well.
_ON_GRID = [step / 64 for step in (-128, 127, 3, -40, 77, 0, -9, 101)]
_GRID = "const(0.125, 'float32'), const(0)"
_COARSE = "const(0.25, 'float32'), const(0)"

OPS = [
    Op(
        "quantize_linear",
        {"x": data(4, 6)},
        lambda x: arrays.quantize(x, 1 / 32),
        "torch.quantize_per_tensor(x, 1 / 32, 128, torch.quint8).int_repr()",
        "QuantizeLinear(x, 1 / 32, const(128, 'uint8'))",
        ("float32",),
        steps=1,
    ),
    Op(
        "dequantize_linear",
        {"x": data(4, 6, low=-60, high=60)},
        lambda x: (x - 3) / 8,
        "torch._make_per_tensor_quantized_tensor(x, 0.125, 3).dequantize()",
        "DequantizeLinear(x, const(0.125, 'float32'), const(3))",
        _BYTES,
    ),
    Op(
        "fake_quantize",
        {"x": data(4, 6)},
        lambda x: np.round(x * 4) / 4,
        "torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -128, 127)",
        gradients=(),  # it passes them straight through, which no finite difference shows
        takes_large_values=False,
    ),
    Op(
        "dynamic_quantize_linear",
        {"x": data(4, 6)},
        arrays.dynamic_quantize,
        onnx="DynamicQuantizeLinear(x, outputs=3)",
        dtypes=("float32",),
        steps=1,
    ),
    # CUDA's integer product needs more than 16 rows, and the other sizes in eights.
    Op("matmul_integer", _MATRICES, np.matmul, "torch._int_mm(x, w)", "MatMulInteger(x, w)", _BYTES),
    Op("conv_integer", _IMAGE, conv, onnx="ConvInteger(x, w)", dtypes=_BYTES),
    Op(
        "qlinear_conv",
        _IMAGE,
        lambda x, w: np.round(conv(x, w) / 16).astype(np.int64),
        onnx=f"QLinearConv(x, {_GRID}, w, {_GRID}, {_COARSE})",
        dtypes=_BYTES,
        steps=1,
    ),
    Op(
        "qlinear_matmul",
        {**_MATRICES, "x": data(4, 8, low=0, high=8)},
        lambda x, w: np.round(x @ w / 16).astype(np.int64),
        onnx=f"QLinearMatMul(x, {_GRID}, w, {_GRID}, {_COARSE})",
        dtypes=_BYTES,
        steps=1,
    ),
    Op(
        "qlinear_add",
        {"x": data(4, 6, low=0, high=30), "y": data(4, 6, low=0, high=30)},
        lambda x, y: (x + y) // 2,
        onnx=f"ms.QLinearAdd(x, {_GRID}, y, {_GRID}, {_COARSE})",
        dtypes=_BYTES,
        steps=1,
    ),
    Op(
        "dynamic_quantize_matmul",
        {"x": given([_ON_GRID]), "w": weight(8, 4, low=-60, high=60, dtype="int8")},
        lambda x, w: x @ w / 64,
        onnx="ms.DynamicQuantizeMatMul(x, w, [1 / 64])",
        dtypes=("float32",),
    ),
    Op(
        "matmul_4bit",
        {
            "x": data(2, 16),
            "w": weight(4, 1, 8, low=0, high=255, dtype="uint8"),
            "scales": weight(4, low=0.1, high=0.3),
        },
        lambda x, w, scales: x @ arrays.unpack_4bit(w).T * scales,
        onnx="ms.MatMulNBits(x, w, scales, K=16, N=4, bits=4, block_size=16)",
        dtypes=_SINGLE,
    ),
]
