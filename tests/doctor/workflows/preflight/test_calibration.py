"""`check_calibration`, on each kind of model and of data."""

import itertools
import random
import types
import weakref

import nncf
import numpy as np
import onnx
import openvino
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import doctor
from doctor.diagnosis.data import findings_of_calls
from probes.api.models import TensorSpec


class Net(nn.Module):
    def __init__(self, divisor=None):
        super().__init__()
        self.first, self.second, self.divisor = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), divisor

    def forward(self, image):
        return self.second(self.first(image / self.divisor if self.divisor else image).relu())

    def resize(self, x):
        return x[..., :8, :8]

    def _change_layout(self, x):
        return x.permute(0, 3, 1, 2)


def picture():
    return torch.rand(1, 3, 8, 8)


def in_form(form, model, folder):
    if form == "torch":
        return model
    path = folder / "model.onnx"
    torch.onnx.export(model, (picture(),), path, input_names=["image"], dynamo=False)
    if form == "xml":
        openvino.save_model(openvino.Core().read_model(path), path.with_suffix(".xml"))
    return {"onnx": onnx.load, "openvino": openvino.Core().read_model, "path": str}.get(
        form, lambda _: path.with_suffix(".xml")
    )(path)


@pytest.fixture(params=["torch", "onnx", "openvino", "path", "xml"])
def form(request):
    return request.param


def items_of(result):
    return {finding.id: [int(item.split()[1]) for item in finding.evidence] for finding in result.findings}


def test_good_data_raises_nothing(form, tmp_path):
    model = in_form(form, Net(), tmp_path)
    loader = DataLoader(TensorDataset(torch.randn(5, 3, 8, 8), torch.arange(5)))
    for data in ([picture(), picture() * 0, picture()], nncf.Dataset(loader, lambda item: {"image": item[0]})):
        result = doctor.check_calibration(model, data)
        assert (result.ok, result.findings) == (True, [])


def test_each_bad_item_is_named_by_its_index(form, tmp_path):
    faults = {
        "transform-raises": lambda x: x.reshape(7),
        "transform-returns-none": lambda x: None,
        "data-not-finite": lambda x: x.index_fill(1, torch.tensor(0), torch.inf),
        "data-layout": lambda x: x.permute(0, 2, 3, 1),
        "data-batch-axis": lambda x: x[0],
        "data-shape": lambda x: x[:, :2],
        "data-dtype": lambda x: x.double(),
        "data-input-name": lambda x: {"pixels": x},
        "data-label": lambda x: (x, 3),
        "data-scale": lambda x: x * 255,
    }
    steps = [step for fault in faults.values() for step in (torch.clone, fault)]
    result = doctor.check_calibration(in_form(form, Net(), tmp_path), steps * 2, lambda step: step(picture()))
    assert items_of(result) == {kind: [2 * at + 1, 2 * at + 21] for at, kind in enumerate(faults)}
    assert "items 1 and 21" in str(result)


@pytest.mark.parametrize("form", ["torch", "openvino"])
@pytest.mark.parametrize(
    ("item", "kinds"),
    [
        (lambda: picture() * torch.nan, {"data-not-finite"}),
        (lambda: picture() * 0, {"data-constant"}),
        (lambda: torch.linspace(0, 1, 192).reshape(1, 3, 8, 8), {"data-constant"}),
        (lambda: (picture() * 255).byte(), {"data-dtype", "data-scale"}),
        (lambda: picture() / 255, {"data-scale"}),
        (lambda: (picture() * 255 - 0.485) / 0.229, {"data-scale"}),
        (
            lambda: [(picture()[0] * 255).byte().permute(1, 2, 0), torch.tensor(1)],
            {"data-label", "data-layout", "data-dtype", "data-scale"},
        ),
        (lambda: {"image": picture(), "labels": 1}, {"data-label"}),
    ],
)
def test_faults_of_all_the_data(form, item, kinds, tmp_path):
    result = doctor.check_calibration(in_form(form, Net(), tmp_path), [item() for _ in range(3)])
    assert not result.ok
    assert set(items_of(result)) == kinds


def test_a_model_that_takes_bytes(form, tmp_path):
    data = [picture() * 255, picture() * 255]
    assert doctor.check_calibration(in_form(form, Net(divisor=255.0), tmp_path), data).ok


def test_a_range_that_is_named():
    data = [picture() * 255, picture()]
    assert items_of(doctor.check_calibration(Net(), data, value_range=(0, 255))) == {"data-scale": [1]}


@pytest.mark.parametrize("form", ["torch", "onnx"])
def test_text_with_masks_and_a_token_out_of_range(form, tmp_path):
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(300, 8)

        def forward(self, ids, keep):
            return self.table(ids) * keep[..., None]

    model, names = Text(), ["ids", "keep"]
    data = [{"ids": torch.randint(250, (1, size)), "keep": torch.ones(1, size).long()} for size in (20, 30, 20, 20)]
    if form == "onnx":
        axes = dict.fromkeys(names, {1: "length"})  # noqa: RUF024
        torch.onnx.export(
            model, tuple(data[0].values()), tmp_path / "m.onnx", input_names=names, dynamic_axes=axes, dynamo=False
        )
        model = onnx.load(tmp_path / "m.onnx")
    assert doctor.check_calibration(model, data).findings == []
    data[1]["keep"], data[2]["ids"][0, 3] = data[0]["keep"], 300
    assert items_of(doctor.check_calibration(model, data)) == {"data-shape": [1], "data-index": [2]}


def test_an_item_with_another_rank_than_the_rest():
    data = [torch.rand(1, 8), torch.rand(8), torch.rand(2, 8)]
    assert items_of(doctor.check_calibration(nn.Linear(8, 2), data)) == {"data-shape": [1]}


def test_empty_data_and_an_item_that_cannot_be_read():
    class Files:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return picture() if index % 2 == 0 else open(f"absent-{index}.png")

    assert items_of(doctor.check_calibration(Net(), [])) == {"data-empty": []}
    for data in (Files(), DataLoader(Files(), batch_size=None)):
        assert items_of(doctor.check_calibration(Net(), data)) == {"data-unreadable": [1, 3]}


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


@pytest.mark.parametrize(
    "wrap", [lambda source: source, nncf.Dataset, Stream, lambda source: DataLoader(Stream(source))]
)
def test_an_iterator_is_reported_and_not_read(wrap):
    source = iter([picture(), picture()])
    result = doctor.check_calibration(Net(), wrap(source))
    assert (result.ok, set(items_of(result))) == (False, {"data-one-shot"})
    assert "not checked" in result.findings[0].cause
    assert len(list(source)) == 2


def test_endless_data_that_starts_again_is_read_one_item_at_a_time():
    class Endless:
        def __iter__(self):
            self.last = lambda: None
            return self

        def __next__(self):
            assert self.last() is None
            item = picture()
            self.last = weakref.ref(item)
            return item

    result = doctor.check_calibration(Net(), Endless(), lambda x: x, subset_size=20)
    assert result.findings == []
    assert "first 20 items" in str(result)


def test_the_data_and_its_order_stay():
    def destructive(item):
        item.pop("label")
        item["image"] /= 255
        return {"image": torch.from_numpy(item["image"])}

    data = [{"image": picture().numpy() * 255, "label": 1} for _ in range(2)]
    assert doctor.check_calibration(Net(), data, destructive).ok
    assert all(item["image"].max() > 200 and "label" in item for item in data)
    generator = torch.Generator()
    before = generator.get_state()
    assert doctor.check_calibration(Net(), DataLoader(torch.rand(4, 3, 8, 8), shuffle=True, generator=generator)).ok
    assert generator.get_state().equal(before)


class Tiled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return self.model(image)


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


@pytest.mark.parametrize(
    ("wrap", "path"), [(Tiled, "model"), (Slotted, "inner"), (lambda net: Tiled(Tiled(net)), "model.model")]
)
def test_all_that_a_wrapper_lacks_and_the_items_behind_it(wrap, path):
    wrapper = wrap(Net())

    def later(x):
        return wrapper._change_layout(x)

    data = [torch.rand(1, 9, 9, 3), torch.rand(1, 9, 9, 3) * torch.nan]
    lacks, items = doctor.check_calibration(wrapper, data, lambda x: wrapper.resize(later(x))).findings
    assert set(lacks.nodes) == {"resize", "_change_layout"}
    assert f"it is wrapper.{path}, of class Net" in lacks.cause
    assert items.evidence == ["item 1"]
    assert not hasattr(wrapper, "resize")


def test_what_nothing_has_hides_no_other_attribute_and_the_fix_works():
    wrapper = Tiled(Net())

    def transform(x):
        x = x * wrapper.gain
        return wrapper.resize(x if getattr(wrapper, "planar", True) else wrapper._change_layout(x))

    result = doctor.check_calibration(wrapper, [picture(), picture()], transform)
    (finding,) = result.findings
    assert finding.nodes == ["gain", "resize", "_change_layout"]
    assert "Nothing that it wraps has gain" in finding.cause
    assert "2 items could not be checked" in str(result)
    exec(f"{finding.command}\nwrapper.gain = 1", {"wrapper": wrapper})
    assert doctor.check_calibration(wrapper, [picture(), picture()], transform).ok


def test_an_attribute_that_an_item_lacks_is_the_items_fault():
    data = [picture(), picture().numpy()]
    assert items_of(doctor.check_calibration(Net(), data, lambda x: x.float())) == {"transform-raises": [1]}


@pytest.mark.parametrize("where", ["", "second"])
def test_a_replaced_forward_is_confirmed_against_a_control(where):
    model, data = Net(), [picture(), picture()]
    module = model.get_submodule(where)
    module.forward = original = module.forward
    assert doctor.check_calibration(model, data).findings == []
    module.forward = lambda x: original(x)
    (finding,) = doctor.check_calibration(model, data).findings
    assert (finding.id, finding.severity) == ("autocast-statistics", "error")
    assert " of 4 quantizers" in finding.cause
    exec(finding.command, {"model": model})
    assert doctor.check_calibration(model, data).ok


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("absent.onnx", []), "no such file"),
        ((3, []), "got a int"),
        ((Net(), "folder"), "iterable of items"),
        ((Net(), [], "resize"), "must be a function"),
    ],
)
def test_bad_usage(arguments, words):
    with pytest.raises(doctor.UsageError, match=words):
        doctor.check_calibration(*arguments)


def test_the_ordinary_inputs_of_optimize_raise_nothing():
    random = np.random.default_rng(0)

    def call():
        return {
            "input_ids": random.integers(0, 250, (2, 32)),
            "attention_mask": np.ones((2, 32), np.int64),
            "token_type_ids": np.zeros((2, 32), np.int64),
            "causal": np.triu(np.full((1, 8, 8), -np.inf, np.float32), 1),
            "timestep": np.full(2, 250, np.float32),
            "sample": random.normal(0, 14.6, (2, 4, 8, 8)).astype(np.float32),
            "pixel_values": random.normal(0, 1, (2, 3, 8, 8)).astype(np.float16),
            "raw": random.integers(0, 256, (1, 8, 8, 3), np.uint8),
        }

    ports = [TensorSpec(name, values.dtype.name, values.shape) for name, values in call().items()]
    assert findings_of_calls((call() for _ in range(3)), ports) == []
    spoilt = {**call(), "sample": np.full((2, 4, 8, 8), np.nan, np.float32)}
    (finding,) = findings_of_calls(itertools.chain([call()], [spoilt]), ports)
    assert (finding.severity, finding.evidence, finding.nodes) == ("error", ["item 1"], ["sample"])


def test_the_generators_of_a_dataset_and_a_transform_are_left_as_they_were():
    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.own, self.old = torch.Generator(), np.random.RandomState(0)
            self.gone = weakref.proxy(Net())

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(3, 8, 8, generator=self.own) * self.old.rand()

    def states():
        return data.own.get_state().tolist(), data.old.get_state()[2], new.bit_generator.state, plain.getstate()

    data, new, plain = Noisy(), np.random.default_rng(0), random.Random(0)
    before, loader = states(), DataLoader(torch.utils.data.Subset(data, range(4)), 2)
    assert doctor.check_calibration(Net(), loader, lambda x: x * new.random() + plain.random()).ok
    assert states() == before


def test_an_item_that_is_an_object_is_checked_and_left_as_it_was(chain):
    values = [torch.rand(2, 8), torch.rand(2, 8), torch.full((2, 8), torch.inf)]
    items = [types.SimpleNamespace(x=x.clone()) for x in values]
    items[0].itself = items[0]
    for model, transform in (
        (chain(a=lambda item: item.x.div_(2)), None),
        (nn.Linear(8, 8), lambda one: one.x.div_(2)),
    ):
        (finding,) = doctor.check_calibration(model, items, transform).findings
        assert (finding.id, list(finding.evidence)) == ("data-not-finite", ["item 2"])
        assert all(item.x.equal(x) for item, x in zip(items, values, strict=True))


@pytest.mark.parametrize(
    ("odd", "kind"),
    [(torch.rand(0, 8), "data-empty"), (torch.full((2, 8), torch.nan, dtype=torch.complex64), "data-not-finite")],
)
def test_an_item_with_no_real_values_is_judged_too(odd, kind):
    (finding,) = doctor.check_calibration(nn.Identity(), [torch.rand(2, 8), odd, torch.rand(2, 8)]).findings
    assert (finding.id, list(finding.evidence)) == (kind, ["item 1"])


def test_a_range_takes_only_numbers():
    with pytest.raises(doctor.UsageError, match="value_range"):
        doctor.check_calibration(Net(), [], value_range=("0", 1))


def test_a_wrapped_model_that_is_a_class_attribute_is_found():
    class Shared:
        inner = Net()

    wrapper = Shared()
    (finding,) = doctor.check_calibration(wrapper, [picture(), picture()], lambda x: wrapper.resize(x)).findings
    assert "it is wrapper.inner, of class Net" in finding.cause
