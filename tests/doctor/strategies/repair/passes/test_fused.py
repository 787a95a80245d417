"""The rewrites of ONNX Runtime's fused ops, against torch or against that runtime's own CPU kernel."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from doctor.models.graphs.editor import GraphEditor
from doctor.models.graphs.model import OnnxModel
from doctor.strategies.repair.passes import kernels
from probes.api.faults import Fault
from probes.reference.fused import FUSED

F = torch.nn.functional


def outputs(model, feeds):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)


@pytest.fixture(params=[13, 18])
def agrees(request, tmp_path, snr):
    """Both the rewrite and the numpy reference must give ``expected``, or else what the fused kernel gives."""

    def compare(op_type, inputs, results=("y",), expected=None, **attributes):
        feeds = {f"in{position}": value for position, value in enumerate(inputs) if value is not None}
        names = [f"in{position}" * (value is not None) for position, value in enumerate(inputs)]
        node = helper.make_node(op_type, names, results, "fused", domain="com.microsoft", **attributes)
        ports = [
            helper.make_tensor_value_info(k, numpy_helper.from_array(v).data_type, v.shape) for k, v in feeds.items()
        ]
        graph = helper.make_graph(
            [node], "g", ports, [helper.make_tensor_value_info(name, 1, None) for name in results if name]
        )
        opsets = [helper.make_opsetid("", request.param), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "fused.onnx")
        expected = expected or outputs(tmp_path / "fused.onnx", feeds)
        editor = GraphEditor(OnnxModel(str(tmp_path / "fused.onnx")))
        kernels.apply(editor, [Fault("other-provider-op", node="fused")])
        editor.save(str(tmp_path / "plain.onnx"), "plain.data")
        assert {node.domain for node in onnx.load(tmp_path / "plain.onnx").graph.node} == {""}
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        by_numpy = [value for name, value in zip(results, FUSED[op_type](*inputs, **given), strict=False) if name]
        for got in (outputs(tmp_path / "plain.onnx", feeds), by_numpy):
            assert min(snr(one, other) for one, other in zip(expected, got, strict=True)) > 100

    return compare


def planar(array):
    return torch.tensor(array).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("attributes", "pads"),
    [
        ({"strides": [2, 1], "dilations": [1, 2], "group": 2, "pads": [1, 0, 2, 1]}, (0, 1, 1, 2)),
        ({"auto_pad": "SAME_UPPER", "group": 2}, (0, 1, 1, 1)),
    ],
)
def test_nhwc_conv(agrees, normal, attributes, pads):
    x, w, b = normal(2, 7, 6, 4), normal(6, 3, 2, 2), normal(6)
    strides, dilations = attributes.get("strides", 1), attributes.get("dilations", 1)
    y = F.conv2d(F.pad(planar(x), pads), planar(w), torch.tensor(b), strides, 0, dilations, 2)
    agrees("NhwcConv", [x, w, b], expected=[y.permute(0, 2, 3, 1)], **attributes)


@pytest.mark.parametrize("last", [0, 1])
def test_group_norm(agrees, normal, last):
    x, gamma, beta = normal(2, 6, 6, 6), normal(6), normal(6)
    y = F.silu(F.group_norm(planar(x) if last else torch.tensor(x), 3, torch.tensor(gamma), torch.tensor(beta), 0.1))
    expected = [y.permute(0, 2, 3, 1) if last else y]
    agrees("GroupNorm", [x, gamma, beta], expected=expected, groups=3, epsilon=0.1, activation=1, channels_last=last)


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (2, 1, 1, 4), (2, 4)])
def test_skip_group_norm(agrees, normal, shape):
    x, gamma, beta, skip, bias = normal(2, 3, 5, 4), normal(4), normal(4), normal(*shape), normal(4)
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    y = F.group_norm(planar(total), 2, torch.tensor(gamma), torch.tensor(beta)).permute(0, 2, 3, 1)
    agrees("SkipGroupNorm", [x, gamma, beta, skip, bias], ("y", "sum"), [y, total], groups=2, activation=0)


def test_bias_split_gelu(agrees, normal):
    x, bias = normal(2, 3, 8), normal(8)
    left, right = torch.tensor(x + bias).chunk(2, -1)
    agrees("BiasSplitGelu", [x, bias], expected=[left * F.gelu(right)])


def test_skip_layer_norm(agrees, normal):
    x, skip = normal(2, 3, 8), normal(3, 8)
    agrees("SkipLayerNormalization", [x, skip, normal(8), normal(8), normal(8)], ("y", "", "", "sum"))
    agrees("SkipLayerNormalization", [x, skip, normal(8)], epsilon=0.5)


def test_packed_attention(agrees, normal):
    qkv, query, bias = normal(2, 5, 2, 3, 4), normal(2, 3, 8), normal(24)
    q, k, v = torch.tensor(qkv + bias.reshape(3, 2, 4).swapaxes(0, 1)).permute(3, 0, 2, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25).transpose(1, 2).flatten(2)
    agrees("MultiHeadAttention", [qkv, None, None, bias], expected=[y], num_heads=2, scale=0.25, unidirectional=1)
    kv = normal(2, 5, 2, 2, 4)
    heads = torch.tensor(query).reshape(2, 3, 2, 4).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, *torch.tensor(kv).permute(3, 0, 2, 1, 4)).transpose(1, 2).flatten(2)
    agrees("MultiHeadAttention", [query, kv], expected=[y], num_heads=2)


@pytest.mark.parametrize("mask", [[4, 2], [[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]], np.tri(3, 5, 1)[None].repeat(2, 0)])
def test_attention_with_masks_and_biases(agrees, normal, mask):
    inputs = [normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12), normal(28), np.int32(mask), normal(1, 2, 3, 5)]
    agrees("MultiHeadAttention", inputs, num_heads=2, mask_filter_value=-3.0)


def test_attention_with_a_cache(agrees, normal):
    new, past = [normal(2, 2, 8) for _ in range(3)], [normal(2, 2, 3, 4) for _ in range(2)]
    agrees(
        "MultiHeadAttention", [*new, None, None, None, *past], ("y", "keys", "values"), num_heads=2, unidirectional=1
    )
    agrees("MultiHeadAttention", [new[0], *past, normal(24)], num_heads=2)


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    """A small UNet as ONNX Runtime's optimizer fuses it, in both precisions, with inputs and torch's result."""
    from diffusers import UNet2DConditionModel
    from diffusers.models.attention_processor import AttnProcessor
    from onnxruntime.transformers.optimizer import optimize_model

    folder = tmp_path_factory.mktemp("unet")
    torch.manual_seed(0)
    net = UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ).eval()
    net.set_attn_processor(AttnProcessor())
    feeds = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([500.0]), "states": torch.randn(2, 7, 32)}
    torch.onnx.export(
        net, tuple(feeds.values()), folder / "plain.onnx", input_names=list(feeds), opset_version=17, dynamo=False
    )
    fused = optimize_model(str(folder / "plain.onnx"), model_type="unet", opt_level=0)
    fused.save_model_to_file(str(folder / "float32.onnx"))
    fused.convert_float_to_float16(keep_io_types=False)
    fused.save_model_to_file(str(folder / "float16.onnx"))
    return folder, {name: tensor.numpy() for name, tensor in feeds.items()}, net(*feeds.values()).sample.detach()


@pytest.mark.parametrize(("dtype", "least"), [("float32", 100), ("float16", 40)])
def test_a_fused_unet_runs_on_the_cpu_and_matches_torch(unet, check, repair, snr, dtype, least):
    folder, feeds, expected = unet
    source = folder / f"{dtype}.onnx"
    fused = {node.name for node in onnx.load(source).graph.node if node.domain and "LayerNorm" not in node.op_type}
    # The float16 converter also rounds the scales of each Resize.
    resizes = {node.name for node in onnx.load(source).graph.node if node.op_type == "Resize"}
    assert check(source).blamed == {
        "other-provider-op": fused,
        **({"invalid-types": resizes} if dtype == "float16" else {}),
    }
    _, path = repair(source)
    assert snr(expected, outputs(path, {name: value.astype(dtype) for name, value in feeds.items()})[0]) > least
