"""Whole models through the real converter: the replay must give what torch gives. And palettes against k-means."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

pytest.importorskip("coremltools")

from probes.api.recipes import BuildRequest
from probes.backends.coreml import converting, palettes, program, workarounds
from probes.backends.torch import live
from probes.backends.torch.adapter import from_example
from probes.runtime import fidelity, npz


class Many(nn.Module):
    """Every part gets the input, and gives outputs of its own."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.owned = parts, nn.ModuleList(part for part in parts if isinstance(part, nn.Module))

    def forward(self, x):
        return [part(x)[0] if isinstance(part, nn.RNNBase) else part(x) for part in self.parts]


@pytest.fixture
def converted(tmp_path):
    """Converts at the example's size, and replays at that size and with twice the rows. Gives the worst dB."""

    def convert(model, dtype="float32", **example):
        adapter, runs = from_example(model.eval(), (), example), []
        feeds = {name: tensor.numpy() for name, tensor in example.items()}
        npz.save(tmp_path / "call.npz", feeds)
        inputs = tuple(spec._replace(dims=("batch", *spec.dims[1:])) for spec in adapter.inputs)
        with live.registered(adapter) as spec:
            request = BuildRequest(spec, inputs, str(tmp_path), [str(tmp_path / "call.npz")])
            made = converting.convert(request, dtype, {"batch": 8}, 18)
        replay = program.Program(made.path)
        for call in (feeds, {name: np.concatenate([values] * 2) for name, values in feeds.items()}):
            with torch.no_grad():
                true = {name: value.numpy() for name, value in adapter.module.named(*adapter.tensors(call)).items()}
            runs.append((call, true, dict(zip(made.outputs, replay.run(list(call.values())), strict=True))))
        return fidelity.measure(runs), made.changes

    torch.manual_seed(0)
    return convert


def test_layers_for_pictures(converted):
    model = Many(
        *(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2))),
        *(nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")),
        *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        *(nn.AdaptiveAvgPool2d(2), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
        *(nn.PReLU(4), nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.Upsample(scale_factor=2), nn.LocalResponseNorm(3)),
        *(nn.Upsample((11, 5), mode="bilinear"), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
        *(nn.Upsample((11, 5), mode="bicubic"), nn.ZeroPad2d((1, 2, 0, 3))),
        lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1)[..., :2].tanh(), align_corners=False),
    )
    found, _ = converted(model, x=torch.randn(2, 4, 8, 8))
    assert found.snr_db > 100, found


def test_layers_for_sequences(converted):
    model = Many(
        nn.LSTM(8, 6, batch_first=True, bidirectional=True),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        *(nn.GRU(8, 6, batch_first=True), nn.Conv1d(5, 3, 2), nn.LayerNorm((5, 8)), nn.GELU("tanh"), nn.Hardswish()),
        *(nn.ELU(), nn.LeakyReLU(), nn.Mish(), nn.ReLU6(), nn.SiLU(), nn.LogSoftmax(1), nn.Hardtanh(), nn.LogSigmoid()),
        lambda x: (x.topk(3), x.argmax(1), x.cumsum(1), x.flip(2), x[:, 1::2, -1], x.tril(), x.var(2)),
        lambda x: (torch.einsum("bij,bkj->bik", x, x), x.gather(2, x.argsort(2)), x.chunk(2, 2), F.normalize(x)),
        lambda x: (x.masked_fill(x > 0, 3), x.repeat(1, 2, 1), torch.stack([x, -x], 2), x.expm1(), x.abs().log1p()),
        lambda x: (x.isinf().float(), x.isfinite().float()),
    )
    found, _ = converted(model, x=torch.randn(2, 5, 8))
    assert found.snr_db > 90, found


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_bert_in_float16_with_padding_and_the_converter_is_left_as_it_was(converted, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, attn_implementation=attention, **sizes))
    before, ids = dict(workarounds.translations()), torch.arange(12).reshape(2, 6)
    found, used = converted(model, "float16", input_ids=ids, attention_mask=(ids < 9).long())
    assert found.snr_db > 55, found
    assert any("new_ones" in what for what in used) and workarounds.translations() == before


def test_large_angles_and_masks_survive_float16(converted):
    class Embedded(nn.Module):
        def forward(self, x):
            angles = x[:, None] * torch.exp(-0.6 * torch.arange(16.0))
            hidden = (angles < 1).float() * torch.finfo(torch.float32).min
            return angles.sin(), (angles.cos() + hidden).softmax(1)

    found, used = converted(Embedded(), "float16", x=torch.tensor([999.0, 321.0]))
    assert found.snr_db > 60 and len(used) == 2, found


def test_weights_that_the_converter_computed_get_their_palettes(converted, tmp_path):
    model = Many(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)), nn.LSTM(16, 8, batch_first=True))
    converted(model, "float16", x=torch.randn(2, 3, 16))
    path = str(tmp_path / converting.FILE_NAME)
    recipe = dict(zip(program.opened(path).weights, (2, 3, 6), strict=True))
    (tmp_path / "out").mkdir()
    saved, digests = palettes.write(path, recipe, str(tmp_path / "out"))
    assert set(palettes.read_back(saved)) == {(digests[name], bits) for name, bits in recipe.items()}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("bits", [1, 4, 6])
def test_a_palette_is_as_good_as_exact_k_means(bits, dtype):
    from coremltools._deps import kmeans1d

    values = np.random.default_rng(0).standard_t(2, 70_000).astype("float16").astype(dtype)
    points, counts = np.unique(values.astype(float), return_counts=True)
    best = kmeans1d.cluster(points, 2**bits, weights=counts)
    least = (counts * (points - np.array(best.centroids)[best.clusters]) ** 2).sum()
    weight = palettes.Weight(values)
    palette = weight.palette(bits)
    assert np.square(weight.looked_up(palette, palette.astype(float)) - values).sum() < 1.01 * least


def test_a_weight_with_few_values_keeps_them():
    values = np.tile(np.float16([0, -0.0, 1.5]), (40, 1))
    palette = palettes.Weight(values).palette(4)
    assert len(palette) == 16 and np.array_equal(palettes.Weight(values).looked_up(palette, palette), values)
