"""`doctor check` on torch models: from a function, an exported program, and Hugging Face folders."""

import json
import textwrap

import pytest
import torch

TORCH = ("--backend", "torch")


@pytest.fixture
def factory(tmp_path):
    """``factory(a="x + 1")`` names a model that applies one submodule for each expression in turn."""

    def write(**steps):
        source = f"""
            import torch
            class Step(torch.nn.Module):
                def __init__(self, text):
                    super().__init__()
                    self.text = text
                def forward(self, x):
                    return eval(self.text)
            def build():
                model = torch.nn.Sequential()
                for name, text in {steps}.items():
                    model.add_module(name, Step(text))
                return model, torch.linspace(0.5, 2, 32).reshape(4, 8)
        """
        (tmp_path / "net.py").write_text(textwrap.dedent(source))
        return f"{tmp_path}/net.py:build"

    return write


def test_every_path_of_a_healthy_model(run, factory):
    said = run("check", factory(act="torch.tanh(x)", scale="x * 2"))
    assert (said.code, said["findings"]) == (0, [])
    assert {said.statuses[f"{name}/cpu/float32"] for name in ("torch", "onnxruntime", "openvino")} == {"ok"}
    assert said.statuses["coreml/cpu/float16"] in ("unverified", "ok", "emulated")


def test_every_op_without_a_kernel_and_every_overflow_is_named_with_its_module(run, factory):
    model = factory(
        fine="x + 1",
        far="torch.cdist(x, x)",
        big="x * 3e5 / 3e5",
        middle="x.quantile(0.5, 1)",
        again="(x + 20).exp().log()",
    )
    said = run("check", model, *TORCH, "--dtype", "fp16")
    modules = {kind: {node.split()[0] for node in nodes} for kind, nodes in said.blamed.items()}
    assert said.code == 1
    assert modules["no-kernel"] == {"far", "middle"}
    assert modules["float16-overflow"] == {"big", "again"}


def test_an_overflow_that_a_later_op_hides_is_named(run, factory):
    said = run("check", factory(big="(x * 300).square()", squash="x.tanh()"), *TORCH, "--dtype", "fp16")
    assert said.blamed == {"float16-overflow": {"big (pow)"}}


@pytest.mark.parametrize("backend", ["openvino", "coreml"])
def test_every_op_that_a_converter_lacks_is_named(run, factory, backend):
    model = factory(fine="x + 1", one="torch.special.bessel_j0(x)", two="torch.special.airy_ai(x)")
    said = run("check", model, "--backend", backend, "--dtype", "fp32")
    assert said.code == 1
    assert said.blamed["converter-lacks-op"] == {"one (aten::special_bessel_j0)", "two (aten::special_airy_ai)"}


def test_half_on_the_2023_stack(run, factory, stack):
    model = factory(fine="x + 1", product="x @ x.t()", soft="x.softmax(-1)")
    said = run("check", model, *TORCH, "--dtype", "fp16", "--python", stack("2023"))
    assert said.blamed == {"no-kernel": {"product (mm)", "soft (_softmax)"}}


def test_an_exported_program_needs_trust(run, refused, tmp_path):
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.ones(3, 4),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "m.pt2")
    assert "--trust" in refused("check", tmp_path / "m.pt2")
    said = run("check", tmp_path / "m.pt2", "--trust", "--backend", "onnxruntime", "--dtype", "fp32")
    assert said.code == 0
    assert "6x4" in said["notes"][0]


def test_a_function_that_fails_exits_2_with_its_error(refused, tmp_path):
    (tmp_path / "net.py").write_text("def build():\n    return 1 / 0\n")
    assert "ZeroDivisionError" in refused("check", f"{tmp_path}/net.py:build")


def small_bert(folder):
    import transformers

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three", "cafe"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)


def test_a_transformers_folder_on_texts_saved_by_windows(run, tmp_path):
    small_bert(tmp_path / "bert")
    (tmp_path / "texts.txt").write_bytes("one two three\r\n\r\ncafé\r\n".encode("utf-16"))
    said = run(
        "check", tmp_path / "bert", "--inputs", tmp_path / "texts.txt", "--backend", "onnxruntime", "--dtype", "fp32"
    )
    assert said.code == 0
    assert "input_ids 2x5" in said["notes"][0]
    assert said["chosen"]["snr_db"] > 80


@pytest.mark.parametrize(("family", "trained_at"), [("ViT", 32), ("Dinov2", 64)])
def test_an_image_model_on_a_folder_of_mixed_images(run, tmp_path, family, trained_at):
    import transformers
    from PIL import Image

    config = getattr(transformers, f"{family}Config")(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=trained_at
    )
    getattr(transformers, f"{family}ForImageClassification")(config).save_pretrained(tmp_path / "vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps(processor))
    (tmp_path / "images").mkdir()
    Image.new("L", (20, 50)).save(tmp_path / "images" / "grey.png")
    Image.new("RGBA", (64, 64), "red").save(tmp_path / "images" / "clear.png")
    (tmp_path / "images" / "notes.txt").write_text("not a picture")
    said = run("check", tmp_path / "vit", "--inputs", tmp_path / "images", *TORCH, "--dtype", "fp32")
    assert said.code == 0
    assert "2 calls" in said["notes"][0]


def test_a_diffusers_folder_is_checked_a_component_at_a_time(run, tmp_path):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    diffusers.UNet2DModel(8, block_out_channels=(32,), **blocks).save_pretrained(tmp_path / "unet")
    diffusers.AutoencoderKL(block_out_channels=(32,)).save_pretrained(tmp_path / "vae")
    index = {
        "unet": ["diffusers", "UNet2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "DDIMScheduler"],
    }
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    said = run("check", tmp_path, *TORCH, "--dtype", "fp32")
    assert said.statuses == {"unet:torch/cpu/float32": "ok", "vae:torch/cpu/float32": "ok"}


def test_a_hub_models_own_code_needs_trust(refused, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Odd"], "auto_map": {"AutoModel": "odd.Odd"}}))
    (tmp_path / "odd.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust" in refused("check", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_the_checkpoint_lacks_is_not_made_up(run, refused, tmp_path):
    small_bert(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "architectures": ["BertForMaskedLM"]}))
    said = run("check", tmp_path, *TORCH, "--dtype", "fp32")
    assert (said.code, said["task"]) == (0, "feature-extraction")
    assert "Loaded as BertModel, for feature-extraction." in said["notes"]
    assert "lacks weights" in refused("check", tmp_path, "--task", "text-classification")


def test_float32_weights_are_not_rounded_to_the_dtype_in_the_config(run, tmp_path):
    small_bert(tmp_path / "bert")
    target = ("--backend", "onnxruntime", "--device", "cpu", "--dtype", "fp32")
    run("optimize", tmp_path / "bert", *target, "-o", tmp_path / "out")
    config = json.loads((tmp_path / "bert" / "config.json").read_text())
    (tmp_path / "bert" / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    assert run("check", tmp_path / "out", "--against", tmp_path / "bert")["paths"][0]["snr_db"] > 100


def test_a_sparse_example_is_refused_by_name(refused, torch_model):
    assert "sparse" in refused("check", torch_model("return x @ torch.ones(3, 2)", example="torch.eye(3).to_sparse()"))


def test_an_overflow_fails_core_ml_too(run, torch_model):
    said = run(
        "check", torch_model("return (x * 400).square().sum(-1).sqrt()"), "--backend", "coreml", "--dtype", "fp16"
    )
    assert (said.code, said.statuses["coreml/cpu/float16"]) == (1, "wrong")
    assert said.finding("float16-overflow")["nodes"]


def test_a_dry_run_promises_nothing_that_the_run_refuses(run, torch_model, tmp_path):
    said = run(
        "optimize", torch_model("return x.log()"), "--backend", "onnxruntime", "--dry-run", "-o", tmp_path / "out"
    )
    assert (said.code, said["paths"]) == (1, [])
