"""Activation functions."""

import numpy as np

from probes.dtypes import FLOATS, SIGNED
from probes.ops.record import Form, Op, data, weight
from probes.reference.layers import gelu, gelu_tanh, sigmoid, softplus

_X = {"x": data(4, 6, low=-4, high=4)}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

OPS = [
    Op(
        "relu",
        _X,
        lambda x: np.maximum(x, 0),
        "F.relu(x)",
        "Relu(x)",
        (*FLOATS, *SIGNED),
        rewrite=Form("the maximum with zero", "x.clamp(min=0)", "Max(x, const(0))"),
    ),
    # The ONNX form is the one that exporters write below opset 20.
    Op("gelu", _X, gelu, "F.gelu(x)", "Mul(Mul(x, Add(Erf(Div(x, 1.4142135623730951)), 1.0)), 0.5)"),
    Op(
        "gelu_tanh",
        _X,
        gelu_tanh,
        "F.gelu(x, approximate='tanh')",
        "Gelu(x, approximate='tanh')",
        opset=20,
        rewrite=Form(
            "the formula with Tanh",
            onnx="Mul(Mul(x, 0.5), Add(Tanh(Mul(Add(x, Mul(Mul(Mul(x, x), x), 0.044715)), 0.7978845608028654)), 1.0))",
        ),
    ),
    Op("silu", _X, lambda x: x * sigmoid(x), "F.silu(x)", "Mul(x, Sigmoid(x))"),
    Op("sigmoid", _X, sigmoid, "torch.sigmoid(x)", "Sigmoid(x)"),
    Op("tanh", _X, np.tanh, "torch.tanh(x)", "Tanh(x)"),
    Op("leaky_relu", _X, lambda x: np.where(x > 0, x, x / 8), "F.leaky_relu(x, 0.125)", "LeakyRelu(x, alpha=0.125)"),
    Op(
        "prelu",
        {"x": data(1, 3, 2, 4), "w": weight(3)},
        lambda x, w: np.where(x > 0, x, x * w[:, None, None]),
        "F.prelu(x, w)",
        "PRelu(x, Unsqueeze(w, [1, 2]))",
    ),
    Op("elu", _X, lambda x: np.where(x > 0, x, np.expm1(x)), "F.elu(x)", "Elu(x)"),
    Op("selu", _X, lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)), "F.selu(x)", "Selu(x)"),
    Op("celu", _X, lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)), "F.celu(x, 2.0)", "Celu(x, alpha=2.0)"),
    Op("mish", _X, lambda x: x * np.tanh(softplus(x)), "F.mish(x)", "Mish(x)", opset=18),
    Op("softplus", _X, softplus, "F.softplus(x)", "Softplus(x)"),
    Op("softsign", _X, lambda x: x / (1 + np.abs(x)), "F.softsign(x)", "Softsign(x)"),
    Op("hardsigmoid", _X, lambda x: np.clip(x / 6 + 0.5, 0, 1), "F.hardsigmoid(x)", "HardSigmoid(x, alpha=1 / 6)"),
    Op("hardswish", _X, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), "F.hardswish(x)", "HardSwish(x)"),
    Op("log_sigmoid", _X, lambda x: -softplus(-x), "F.logsigmoid(x)", "Log(Sigmoid(x))", takes_large_values=False),
    Op(
        "glu",
        _X,
        lambda x: x[:, :3] * sigmoid(x[:, 3:]),
        "F.glu(x)",
        "Mul((h := Split(x, axis=1, outputs=2))[0], Sigmoid(h[1]))",
    ),
    Op("threshold", _X, lambda x: np.where(x > 1, x, 0), "F.threshold(x, 1.0, 0.0)", "ThresholdedRelu(x)"),
    Op("softshrink", _X, lambda x: x - np.clip(x, -0.5, 0.5), "F.softshrink(x)", "Shrink(x, bias=0.5)"),
]
