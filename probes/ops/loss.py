"""Loss functions."""

import numpy as np

from probes.ops.record import Op, data, given, index
from probes.reference.layers import log_softmax, softplus
from probes.reference.sequences import ctc_loss

_LABELLED = {"x": data(4, 5), "labels": index(4, below=5)}
_PAIR = {"x": data(4, 5), "y": data(4, 5)}
_PROBABILITIES = {"x": data(4, 5), "y": data(4, 5, low=0.1, high=0.9)}

OPS = [
    Op(
        "cross_entropy",
        _LABELLED,
        lambda x, labels: -log_softmax(x)[range(4), labels].mean(),
        "F.cross_entropy(x, labels)",
        "SoftmaxCrossEntropyLoss(x, labels)",
    ),
    Op(
        "nll_loss",
        {**_LABELLED, "x": data(4, 5, high=0)},
        lambda x, labels: -x[range(4), labels].mean(),
        "F.nll_loss(x, labels)",
        "NegativeLogLikelihoodLoss(x, labels)",
    ),
    Op("mse_loss", _PAIR, lambda x, y: np.mean((x - y) ** 2), "F.mse_loss(x, y)"),
    Op(
        "smooth_l1_loss",
        _PAIR,
        lambda x, y: np.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5).mean(),
        "F.smooth_l1_loss(x, y)",
    ),
    Op(
        "binary_cross_entropy",
        _PROBABILITIES,
        lambda x, y: np.mean(softplus(x) - x * y),
        "F.binary_cross_entropy_with_logits(x, y)",
    ),
    Op("kl_div", _PROBABILITIES, lambda x, y: y * (np.log(y) - x), "F.kl_div(x, y, reduction='none')"),
    Op(
        "ctc_loss",
        {"x": data(4, 1, 3, low=-3, high=-1), "labels": given([[1, 2]], "int64")},
        lambda x, labels: ctc_loss(x[:, 0], labels[0]),
        "F.ctc_loss(x, labels, [4], [2], reduction='sum')",
    ),
]
