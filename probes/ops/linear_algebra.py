"""Matrix products, distances and decompositions."""

from dataclasses import replace

import numpy as np

from probes.dtypes import ALL, FLOAT8, FLOATS, WIDE_INTS
from probes.ops.record import Form, Op, data, given, unit, weight
from probes.reference.arrays import matrix_exp, upper_factor

_PRODUCTS = (*FLOATS, *WIDE_INTS)
#: Symmetric, positive definite and well conditioned, so that every decomposition is stable.
_SQUARE = {"x": given([[4.1, 1.2, -0.6], [1.2, 3.3, 0.7], [-0.6, 0.7, 2.2]])}
_SYSTEM = {**_SQUARE, "y": data(3, 2)}
_FACTOR = {"x": given([[2.1, 0, 0], [0.6, 1.7, 0], [-0.3, 0.5, 1.4]])}
_TALL = {"x": given([[2.1, 0.3], [0.6, 1.7], [-0.4, 0.9], [1.1, -0.8]]), "y": data(4, 3)}
_ROWS = {"x": data(3, 4), "y": data(3, 4)}


def _symmetric(x: np.ndarray) -> np.ndarray:
    """numpy reads one triangle, and torch's gradient is shared between the two."""
    return (x + x.T) / 2


OPS = [
    Op(
        "matmul",
        {"x": data(4, 6), "w": weight(6, 5)},
        np.matmul,
        "torch.matmul(x, w)",
        "MatMul(x, w)",
        _PRODUCTS,
        quantize=True,
        torch_int8="QF.linear(x, w.t().contiguous(), scale=scale, zero_point=zero)",
    ),
    Op(
        "linear",
        {"x": data(3, 6), "w": weight(5, 6), "b": weight(5)},
        lambda x, w, b: x @ w.T + b,
        "F.linear(x, w, b)",
        "Gemm(x, w, b, transB=1)",
        _PRODUCTS,
        quantize=True,
        torch_int8="QF.linear(x, w, b, scale=scale, zero_point=zero)",
        rewrite=Form("a MatMul and an Add", onnx="Add(MatMul(x, Transpose(w)), b)"),
    ),
    Op(
        "bmm",
        {"x": data(2, 3, 4), "y": data(2, 4, 3)},
        np.matmul,
        "torch.bmm(x, y)",
        "MatMul(x, y)",
        _PRODUCTS,
        quantize=True,
    ),
    # CUDA takes the sizes only in sixteens, and the second matrix by columns.
    Op(
        "scaled_mm",
        {"x": data(16, 16), "w": weight(16, 16)},
        lambda x, w: x @ w.T,
        "torch._scaled_mm(x, w.t(), *torch.ones(2, device=x.device), out_dtype=torch.bfloat16)",
        dtypes=FLOAT8,
    ),
    Op(
        "baddbmm",
        {"b": data(2, 3, 3), "x": data(2, 3, 4), "y": data(2, 4, 3)},
        lambda b, x, y: b + 0.5 * x @ y,
        "torch.baddbmm(b, x, y, alpha=0.5)",
        "Add(b, Mul(MatMul(x, y), 0.5))",
    ),
    Op(
        "einsum",
        {"x": data(2, 3, 4), "y": data(2, 3, 4)},
        lambda x, y: np.einsum("bid,bjd->bij", x, y),
        "torch.einsum('bid,bjd->bij', x, y)",
        "Einsum(x, y, equation='bid,bjd->bij')",
        _PRODUCTS,
    ),
    Op("dot", {"x": data(8, low=0.5), "y": data(8, low=0.5)}, np.dot, "torch.dot(x, y)", "MatMul(x, y)", _PRODUCTS),
    Op("outer", {"x": data(4), "y": data(3)}, np.outer, "torch.outer(x, y)", "Mul(Unsqueeze(x, [1]), y)", _PRODUCTS),
    Op(
        "bilinear",
        {**_ROWS, "w": weight(2, 4, 4)},
        lambda x, y, w: np.einsum("ni,oij,nj->no", x, w, y),
        "F.bilinear(x, y, w)",
    ),
    Op("cross", {"x": data(4, 3), "y": data(4, 3)}, np.cross, "torch.linalg.cross(x, y)", dtypes=_PRODUCTS),
    Op(
        "cdist",
        {"x": data(4, 3), "y": data(5, 3)},
        lambda x, y: np.linalg.norm(x[:, None] - y, axis=-1),
        "torch.cdist(x, y)",
        "ReduceL2(Sub(Unsqueeze(x, [1]), y), axes=[2], keepdims=0)",
        rewrite=Form("the root of summed squared differences", "(x.unsqueeze(1) - y).square().sum(-1).sqrt()"),
    ),
    Op(
        "pdist",
        {"x": data(4, 3)},
        lambda x: np.linalg.norm(x[:, None] - x, axis=-1)[np.triu_indices(len(x), 1)],
        "F.pdist(x)",
    ),
    Op(
        "cosine_similarity",
        _ROWS,
        lambda x, y: (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1),
        "F.cosine_similarity(x, y)",
    ),
    Op("triu", {"x": data(4, 4)}, np.triu, "torch.triu(x)", "Trilu(x)", ALL),
    Op("tril", {"x": data(4, 4)}, np.tril, "torch.tril(x)", "Trilu(x, upper=0)", ALL),
    Op("diagonal", {"x": data(4, 4)}, np.diagonal, "torch.diagonal(x)", dtypes=ALL),
    Op("trace", _SQUARE, np.trace, "torch.trace(x)", dtypes=_PRODUCTS),
]
_DECOMPOSITIONS = [
    Op("det", _SQUARE, np.linalg.det, "torch.linalg.det(x)", "Det(x)"),
    Op("inv", _SQUARE, np.linalg.inv, "torch.linalg.inv(x)", "ms.Inverse(x)"),
    Op("pinv", _SQUARE, np.linalg.pinv, "torch.linalg.pinv(x)"),
    Op("solve", _SYSTEM, np.linalg.solve, "torch.linalg.solve(x, y)"),
    Op(
        "solve_triangular",
        _SYSTEM,
        lambda x, y: np.linalg.solve(np.triu(x), y),
        "torch.linalg.solve_triangular(x, y, upper=True)",
    ),
    Op("lstsq", _TALL, lambda x, y: np.linalg.lstsq(x, y, rcond=None)[0], "torch.linalg.lstsq(x, y)[0]"),
    Op("lu", _SQUARE, upper_factor, "torch.linalg.lu(x)[2]"),
    Op("lu_solve", _SYSTEM, np.linalg.solve, "torch.linalg.lu_solve(*torch.linalg.lu_factor(x), y)"),
    Op("slogdet", _SQUARE, lambda x: np.linalg.slogdet(x)[1], "torch.linalg.slogdet(x)[1]"),
    Op("logdet", _SQUARE, lambda x: np.log(np.linalg.det(x)), "torch.logdet(x)"),
    Op(
        "cholesky_solve",
        {**_SYSTEM, **_FACTOR},
        lambda x, y: np.linalg.solve(np.tril(x) @ np.tril(x).T, y),
        "torch.cholesky_solve(y, x.tril())",
    ),
    Op(
        "cholesky_inverse",
        _FACTOR,
        lambda x: np.linalg.inv(np.tril(x) @ np.tril(x).T),
        "torch.cholesky_inverse(x.tril())",
    ),
    Op("cholesky", _SQUARE, lambda x: np.linalg.cholesky(_symmetric(x)), "torch.linalg.cholesky(x)"),
    # The signs of the factors are free, so these compare what is unique.
    Op("qr", _SQUARE, lambda x: np.abs(np.linalg.qr(x)[1]), "torch.linalg.qr(x)[1].abs()"),
    Op("svd", _SQUARE, lambda x: np.linalg.svd(x)[1], "torch.linalg.svd(x)[1]"),
    Op("eigh", _SQUARE, lambda x: np.linalg.eigvalsh(_symmetric(x)), "torch.linalg.eigh(x)[0]"),
    Op("eigvalsh", _SQUARE, lambda x: np.linalg.eigvalsh(_symmetric(x)), "torch.linalg.eigvalsh(x)"),
    Op("eig", _SQUARE, lambda x: np.sort(np.linalg.eigvals(x).real), "torch.linalg.eig(x)[0].real.sort()[0]"),
    Op("svdvals", _SQUARE, lambda x: np.linalg.svd(x)[1], "torch.linalg.svdvals(x)"),
    Op("matrix_norm", _SQUARE, lambda x: np.linalg.norm(x, "nuc"), "torch.linalg.matrix_norm(x, 'nuc')"),
    Op("cond", _SQUARE, np.linalg.cond, "torch.linalg.cond(x)"),
    Op("matrix_rank", _SQUARE, np.linalg.matrix_rank, "torch.linalg.matrix_rank(x)"),
    Op("matrix_power", _SQUARE, lambda x: np.linalg.matrix_power(x, -2), "torch.linalg.matrix_power(x, -2)"),
    Op("matrix_exp", {"x": unit(3, 3)}, matrix_exp, "torch.linalg.matrix_exp(x)"),
]
# Repeated to another size, their matrices would be singular.
OPS += [replace(op, free_axes=()) for op in _DECOMPOSITIONS]
