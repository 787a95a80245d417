"""Loss functions."""

import numpy as np

from probes.ops.record import Op, data, given, index
from probes.reference.arrays import along_rows
from probes.reference.layers import log_softmax, softplus
from probes.reference.sequences import ctc_loss

_LABELLED = {"x": data(4, 5), "labels": index(4, below=5)}
_PAIR = {"x": data(4, 5), "y": data(4, 5)}
_PROBABILITIES = {"x": data(4, 5), "y": data(4, 5, low=0.1, high=0.9)}


def _of_labels(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return x[along_rows(labels[:, None])]


def _margins(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    is_other = np.arange(x.shape[1]) != labels[:, None]
    return np.asarray((np.maximum(1 - _of_labels(x, labels) + x, 0) * is_other).mean())


OPS = [
    Op(
        "cross_entropy",
        _LABELLED,
        lambda x, labels: -_of_labels(log_softmax(x), labels).mean(),
        "F.cross_entropy(x, labels)",
        "SoftmaxCrossEntropyLoss(x, labels)",
    ),
    Op(
        "nll_loss",
        {**_LABELLED, "x": data(4, 5, high=0)},
        lambda x, labels: -_of_labels(x, labels).mean(),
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
    Op("l1_loss", _PAIR, lambda x, y: np.mean(abs(x - y)), "F.l1_loss(x, y)"),
    Op(
        "huber_loss",
        _PAIR,
        lambda x, y: np.where(abs(x - y) < 0.5, (x - y) ** 2 / 2, (abs(x - y) - 0.25) / 2).mean(),
        "F.huber_loss(x, y, delta=0.5)",
    ),
    # Autocast refuses this form on a GPU.
    Op(
        "bce_on_probabilities",
        {**_PROBABILITIES, "x": _PROBABILITIES["y"]},
        lambda x, y: -np.mean(y * np.log(x) + (1 - y) * np.log(1 - x)),
        "F.binary_cross_entropy(x, y)",
    ),
    Op("multi_margin_loss", _LABELLED, _margins, "F.multi_margin_loss(x, labels)"),
    Op(
        "multilabel_margin_loss",
        _LABELLED,
        _margins,
        "F.multilabel_margin_loss(x, F.pad(labels[:, None], (0, x.shape[1] - 1), value=-1))",
    ),
    Op(
        "triplet_margin_loss",
        {**_PAIR, "z": data(4, 5)},
        lambda x, y, z: np.maximum(np.linalg.norm(x - y, axis=1) - np.linalg.norm(x - z, axis=1) + 8, 0).mean(),
        "F.triplet_margin_loss(x, y, z, margin=8.0, eps=0.0)",
        takes_large_values=False,
    ),
    Op("kl_div", _PROBABILITIES, lambda x, y: y * (np.log(y) - x), "F.kl_div(x, y, reduction='none')"),
    # torch's gradient is right only through the log_softmax before it.
    Op(
        "ctc_loss",
        {"x": data(4, 1, 3, low=-3, high=-1), "labels": given([[1, 2]], "int64")},
        lambda x, labels: ctc_loss(log_softmax(x)[:, 0], labels[0]),
        "F.ctc_loss(x.log_softmax(-1), labels, [4], [2], reduction='sum')",
        free_axes=(),
    ),
]
