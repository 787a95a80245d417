"""From a library's own word for an op (a kernel, an aten name, an ONNX node) to optdoctor's."""

import re

from matrix.catalog import Catalog

#: Parts of kernels' names that say how or where, and not what.
_FILLER = re.compile(
    r"^(slow|native|special|linalg|fft(?=_[a-z])|thnn|mkldnn|cudnn)_"
    r"|_(cpu|cuda|mps|xpu|impl|kernel|out|frame|vml|lastdim|template|scalar|tensor|forward|channels|last|with|indices)\b"
)
_SAME = {
    "matmul": "addmm mm addmv addmv_impl gemm",
    "conv2d": "conv convolution conv_depthwise2d unfolded2d_copy",
    "conv3d": "compute_columns3d",
    "dilated_conv2d": "conv_dilated",
    "softmax": "host_softmax",
    "attention": "scaled_dot_product_attention",
    "resize": "upsample_bilinear2d interpolate",
    "resize_linear1d": "upsample_linear1d compute_indices_weights_linear",
    "resize_trilinear": "upsample_trilinear3d",
    "resize_nearest": "upsample_nearest2d upsample_nearest",
    "resize_bicubic": "upsample_bicubic2d compute_indices_weights_cubic",
    "resize_bicubic_antialias": "upsample_bicubic2d_aa compute_indices_weights_aa compute_index_ranges_weights",
    "resize_antialias": "upsample_bilinear2d_aa",
    "pinv": "pinverse",
    "grid_sample": "grid_sampler grid_sampler_2d grid_sampler2d",
    "pad_reflect": "reflection_pad2d",
    "pad_replicate": "replication_pad2d",
    "rfft": "r2c",
    "irfft": "c2r",
    "fft": "c2c",
    "inv": "inverse inv_ex",
    "matmul_integer": "int_mm",
    "qr": "geqrf",
    "lu": "lu_factor",
    "eig": "eigvals",
    "concat": "cat concatenate",
    "bce_on_probabilities": "bce_loss",
    "solve_triangular": "triangular_solve",
    "triu": "triu_tril",
    "clamp": "clamp_min clamp_max",
    "mse_loss": "mse",
    "unfold": "im2col",
    "fold": "col2im",
    "non_max_suppression": "nms",
}
#: Names that several records share, or that none spells, each with the one that a user most likely means.
_TYPED = {"Mod": "fmod", "norm": "l2_norm", "vector_norm": "l2_norm", "max": "amax", "min": "amin"}
_TYPED["binary_cross_entropy"] = "bce_on_probabilities"
_TYPED.update(dict.fromkeys(("ReLU6", "relu6", "hardtanh", "clip"), "clamp"))
_ALIASES = {alias: op for op, aliases in _SAME.items() for alias in aliases.split()}


def _of_node(node: str, catalog: Catalog) -> str | None:
    """The first op that is this node and nothing else."""
    return next(
        (op for op, entry in catalog.ops.items() if [n.rpartition(".")[2] for n in entry["nodes"]] == [node]), None
    )


def op_for_kernel(name: str, catalog: Catalog) -> str | None:
    name = re.sub(r"-\d+$", "", name)  # OpenVINO adds the opset
    if op := _of_node(name.rpartition(".")[2].rpartition(":")[2], catalog):
        return op
    plain = re.sub(r"^(linalg|aten|com\.microsoft)\.", "", name).rpartition(":")[2].partition(".")[0]
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", plain).lower().strip("_<>()")
    while not (op := _ALIASES.get(plain, plain if plain in catalog.ops else None)) and _FILLER.search(plain):
        plain = _FILLER.sub("", plain, count=1)
    return op


def op_for_user_name(name: str, catalog: Catalog) -> str | None:
    """For a name that a user typed: our own, an ONNX node's, or a torch function's with or without its module."""
    own, function = name.lower(), re.split(r"\.|::", name)[-1]
    if own in catalog.ops and (name == own or name in catalog.ops[own]["nodes"]):
        return own
    is_torchs = re.match(r"(torch|nn|F|aten)\b", name)
    if op := _TYPED.get(function) or (None if is_torchs else _of_node(function, catalog)):  # Gather is not gather
        return op
    plain = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", function).lower()  # as for a module, such as LayerNorm
    in_torch = (op for op, entry in catalog.ops.items() if entry.get("torch_name") == plain)
    known = (one for one in (own, plain, _TYPED.get(plain), _ALIASES.get(plain)) if one in catalog.ops)
    return next(known, None) or next(in_torch, None)
