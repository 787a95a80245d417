"""`doctor optimize` and `doctor.optimize` on torch models, hub folders and pipelines."""

import dataclasses
import itertools
import json
import runpy
import textwrap

import numpy as np
import pytest
import torch

import doctor as library

WORDS = ["one", "two", "three", "four", "five"]
TEXTS = [" ".join(words) for size in (2, 3) for words in itertools.permutations(WORDS, size)][::2]


@pytest.fixture
def factory(tmp_path):
    def write(forward, example="torch.randn(2, 5, 16)"):
        source = f"""
            import numpy as np, torch
            class Net(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.linear = torch.nn.Linear(16, 16)
                def forward(self, x):
                    return {forward}
            def build():
                return Net(), {example}
        """
        (tmp_path / "net.py").write_text(textwrap.dedent(source))
        torch.manual_seed(0)
        return f"{tmp_path}/net.py:build", runpy.run_path(str(tmp_path / "net.py"))["build"]()[0].requires_grad_(False)

    return write


def test_every_axis_that_the_model_takes_stays_dynamic(run, factory, tmp_path, snr, normal):
    name, net = factory("self.linear(x).softmax(1)")
    said = run("optimize", name, "-o", tmp_path / "out", "--dtype", "fp32")
    assert {said.statuses[f"{backend}/cpu/float32"] for backend in ("torch", "onnxruntime", "openvino")} == {"ok"}
    x = normal(3, 11, 16)
    assert snr(net(torch.tensor(x)), library.load(tmp_path / "out")(x=x)["output"]) > 80


def test_an_axis_that_exports_freeze_is_given_up_and_said_to_be(run, factory, tmp_path):
    name, _ = factory("torch.stack([self.linear(row) for row in x.unbind(1)], 1) / np.sqrt(int(x.shape[1]))")
    said = run("optimize", name, "-o", tmp_path / "out", "--backend", "onnxruntime")
    assert "Only the batch is dynamic" in " ".join(said["notes"])
    assert library.load(tmp_path / "out")(x=np.ones((7, 5, 16)))["output"].shape == (7, 5, 16)


def test_a_cell_rules_out_a_dtype(run, factory, tmp_path):
    name, _ = factory("torch.cdist(self.linear(x), x)")
    said = run("optimize", name, "-o", tmp_path / "out", "--backend", "torch", "--goal", "size", "--dry-run")
    assert "torch/cpu/float16/cdist" in {path["id"]: path for path in said["paths"]}["torch/cpu/float16"]["reason"]


def test_a_model_that_branches_on_its_data_is_kept_as_code(run, factory, tmp_path, normal, snr):
    name, net = factory("self.linear(x) if np.sum(x.numpy()) > 0 else -x")
    (tmp_path / "data").mkdir()
    for number in range(10):  # one branch's inputs all fall in the half that is kept for calibration
        np.savez(tmp_path / "data" / f"{number}.npz", x=normal(2, 5, 16) + (-1) ** number)
    said = run("optimize", name, "-o", tmp_path / "out", "--inputs", tmp_path / "data", "--dtype", "fp32")
    assert said["chosen"]["id"] == "torch/cpu/float32"
    assert said.statuses["onnxruntime/cpu/float32"] == "wrong"
    (tmp_path / "net.py").unlink()
    for x in (normal(2, 5, 16) + 1, normal(2, 5, 16) - 1):
        assert snr(net(torch.tensor(x)), library.load(tmp_path / "out")(x=x)["output"]) > 100


def test_a_trace_that_is_wrong_at_other_sizes_is_not_used_in_fewer_bits(run, factory, tmp_path, normal, snr):
    name, net = factory("self.linear(x).sum(1) / float(x.shape[1]) ** 0.5")
    run("optimize", name, "-o", tmp_path / "out", "--backend", "torch", "--dtype", "bf16")
    x = normal(2, 40, 16)
    assert snr(net(torch.tensor(x)), library.load(tmp_path / "out")(x=x)["output"]) > 30


def test_an_unrolled_loop_over_the_batch_is_seen(run, factory, tmp_path):
    name, _ = factory("torch.cat([self.linear(part) for part in x.split(16)])")
    assert run("optimize", name, "-o", tmp_path / "out", "--backend", "torch,ort", "--dtype", "fp32").code == 0
    assert len(library.load(tmp_path / "out")(x=np.ones((40, 5, 16)))["output"]) == 40


def test_a_live_module_with_a_dataclass_a_constant_weight_norm_and_work_in_place(tmp_path):
    Pair = dataclasses.make_dataclass("Pair", ["low", "high"])

    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.utils.weight_norm(torch.nn.Linear(4, 4))

        def forward(self, x, gain):
            return Pair(self.linear(x.sub_(1)), gain * x) if gain else 0.5

    items = [(torch.full((2, 4), float(number)), 2.0) for number in range(3)]
    assert library.optimize(Local(), items, output=tmp_path / "out", backend="ort", dtype="fp32")
    assert items[0][0].sum() == 0
    assert library.load(tmp_path / "out")(x=np.full((1, 4), 5))["high"].tolist() == [[8] * 4]
    with pytest.raises(library.UsageError, match="no tensor"):
        library.optimize(Local(), (torch.ones(2, 4), 0.0), output=tmp_path / "out", backend="ort", dtype="fp32")


def test_a_live_module_is_optimized_and_left_as_it_was(tmp_path, snr):
    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 64))

        def forward(self, x, unused):
            return {"logits": self.layers(x) * 9, "same": x + 1}

    model = Local()
    items = [(torch.randn(2, 64), torch.ones(1)) for _ in range(32)]
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    options = {"backend": ["torch", "onnxruntime"], "dtype": torch.float16, "goal": "size"}
    report = library.optimize(model, iter(items), output=tmp_path / "out", **options)
    assert report.ok and report.chosen.dtype == "float16"
    assert {path.backend for path in report.paths if path.snr_db and path.snr_db > 30} == {"torch", "onnxruntime"}
    assert model.training and next(model.parameters()).dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    x = torch.randn(5, 64)
    outputs = library.load(tmp_path / "out")(x=x.numpy(), unused=np.ones(1))
    assert list(outputs) == ["logits", "same"]
    assert snr(model.eval()(x, None)["logits"].detach(), outputs["logits"]) > 40
    with pytest.raises(library.UsageError, match="item 1 of the inputs"):
        library.optimize(model, [items[0], (torch.ones(2, 3), torch.ones(1))], output=tmp_path / "out")


def test_a_decoder_on_texts_takes_other_lengths_and_left_padding(run, tmp_path, snr):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=10, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "gpt")
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "gpt")
    (tmp_path / "texts.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-16"))
    arguments = "--inputs", tmp_path / "texts.txt", "--backend", "openvino", "--dtype", "fp32"
    said = run("optimize", tmp_path / "gpt", "-o", tmp_path / "out", *arguments)
    assert any(note.startswith("Read 40 texts") and "took 32" in note for note in said["notes"])
    feeds = {"input_ids": np.arange(27).reshape(3, 9) % 10, "attention_mask": np.triu(np.ones((3, 9), "int64"))}
    true = model(**{name: torch.tensor(values) for name, values in feeds.items()}).logits.detach().numpy()
    real = feeds["attention_mask"] > 0
    assert snr(true[real], library.load(tmp_path / "out")(**feeds)["logits"][real]) > 60


def test_a_pipeline_is_optimized_by_component_and_makes_pictures(run, small_pipeline, tmp_path, normal, snr):
    pipeline = small_pipeline(tmp_path / "pipe")
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS[:3]))
    out = tmp_path / "out"
    arguments = "--inputs", tmp_path / "prompts.txt", "--backend", "onnxruntime", "--dtype", "float32", "--budget", 1
    said = run("optimize", tmp_path / "pipe", "-o", out, *arguments)
    assert list(said["components"]) == json.loads((out / "manifest.json").read_text())["components"]
    assert {name: path["verified_calls"] for name, path in said["components"].items()} == {
        "unet": 12,
        "text_encoder": 4,
        "vae": 3,
    }
    sample, states = normal(3, 4, 16, 16), normal(3, 12, 16)
    true = pipeline.unet(torch.tensor(sample), 321, torch.tensor(states)).sample.detach()
    assert (
        snr(true, library.load(out / "unet")(sample=sample, timestep=321, encoder_hidden_states=states)["sample_out"])
        > 60
    )
    true = pipeline.vae.decode(torch.tensor(sample)).sample.detach()
    assert snr(true, library.load(out / "vae")(latents=sample)["sample"]) > 60
    (own,) = pipeline("six", generator=torch.Generator().manual_seed(7), num_inference_steps=9, output_type="np").images
    (found,) = library.load(out).generate("six", seed=7, num_inference_steps=9, output_type="np")
    assert snr(own - 0.5, found - 0.5) > 60
    assert len(said["pipeline"]["pictures"]) == 3
    assert str(tmp_path) not in "".join(path.read_text("utf-8") for path in out.glob("pipeline/**/*.json"))
