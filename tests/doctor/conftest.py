"""Small ONNX and torch models from text, and the model commands run on them."""

import json
import re

import numpy as np
import onnx
import onnx.parser
import pytest

from doctor.cli import main

CPU = ("--backend", "onnxruntime", "--device", "cpu")

TORCH_MODEL = [
    "import numpy as np, torch, torch.nn.functional as F",
    "class Net(torch.nn.Module):",
    "    def __init__(self):",
    "        super().__init__()",
    "        self.linear = torch.nn.Linear(8, 8)",
    "    def forward(self, {arguments}):",
    "{body}",
    "def build():",
    "    torch.manual_seed(0)",
    "    return Net().{mode}(), {example}",
]


class Said(dict):
    """A command's JSON document."""

    code = None

    @property
    def blamed(self):
        """The nodes, by kind of finding."""
        found = {}
        for finding in self["findings"]:
            found.setdefault(finding["id"], set()).update(finding["nodes"])
        return found

    def finding(self, kind):
        return {finding["id"]: finding for finding in self["findings"]}[kind]

    def lines(self, kind):
        """Those that the finding names in the ``forward`` of a ``torch_model``, whose first line is 1."""
        return [place["line"] - TORCH_MODEL.index("{body}") for place in self.finding(kind)["where"]]

    @property
    def statuses(self):
        return {path["id"]: path["status"] for path in self["paths"]}


@pytest.fixture
def run(capsys):
    """The command in this process, which spares each test the import of onnx."""

    def command(*arguments):
        code = main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        assert code in (0, 1), err
        said = Said(json.loads(out))
        said.code = code
        return said

    return command


@pytest.fixture
def refused(capsys):
    """The message of a command that must exit 2, in one or two lines."""

    def command(*arguments):
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert (code, out) == (2, ""), err
        assert len(err.splitlines()) <= 2
        return err

    return command


@pytest.fixture
def model(tmp_path):
    """``model(text, weight=array)`` saves a model in ONNX's text syntax. Each node is named after its first output."""

    def name_nodes(nodes):
        for node in nodes:
            node.name = node.output[0]
            for attribute in node.attribute:
                name_nodes(attribute.g.node)

    def save(text, opset=17, ir=8, name="model.onnx", **weights):
        domains = "".join(f', "{domain}": 1' for domain in sorted(set(re.findall(r"= ([a-z.]+)\.[A-Z]", text))))
        proto = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{domains}]>\n{text}')
        for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
            name_nodes(nodes)
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
        onnx.save(proto, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def torch_model(tmp_path):
    """``torch_model("x = x + 1", "return x")`` names a module with these lines as its ``forward``."""

    def write(*lines, arguments="x", example="torch.randn(2, 6, 8)", mode="eval"):
        body = "\n".join(f"        {line}" for line in lines)
        source = "\n".join(TORCH_MODEL).format(arguments=arguments, body=body, mode=mode, example=example)
        (tmp_path / "net.py").write_text(f"{source}\n")
        return f"{tmp_path / 'net.py'}:build"

    return write


@pytest.fixture
def npz(tmp_path):
    def save(name="inputs.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


@pytest.fixture
def check(run):
    return lambda path, *arguments: run("check", path, *CPU, *arguments)


@pytest.fixture
def repair(run, tmp_path):
    """Gives the report and the repaired file, which must be valid and keep the names of its inputs and outputs."""

    def command(path, *arguments):
        output = tmp_path / "repaired.onnx"
        before = path.read_bytes()
        said = run("repair", path, "-o", output, *arguments)
        assert said.code == 0, said["verdict"]
        assert path.read_bytes() == before
        onnx.checker.check_model(str(output), full_check=True)
        old, new = (onnx.load(file, load_external_data=False).graph for file in (path, output))
        assert [value.name for value in (*new.input, *new.output)] == [
            value.name for value in (*old.input, *old.output)
        ]
        return said, str(output)

    return command


@pytest.fixture(scope="session")
def snr():
    def decibels(expected, got):
        expected, got = np.asarray(expected, np.float64), np.asarray(got, np.float64)
        assert got.shape == expected.shape
        return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - got).sum(), 1e-300))

    return decibels


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape, dtype="float32": random.standard_normal(shape).astype(dtype)


@pytest.fixture
def small_pipeline():
    import diffusers
    import torch
    import transformers

    def write(folder):
        torch.manual_seed(0)
        blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
        sizes = {"block_out_channels": (32,), "layers_per_block": 1, "sample_size": 8}
        letters = [*"abcdefghijklmnopqrstuvwxyz"]
        tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
        text = transformers.CLIPTextConfig(
            vocab_size=len(tokens), hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
        )
        vocabulary = {token: number for number, token in enumerate(tokens)}
        pipeline = diffusers.StableDiffusionPipeline(
            diffusers.AutoencoderKL(**sizes),
            transformers.CLIPTextModel(text).eval(),
            transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12),
            diffusers.UNet2DConditionModel(cross_attention_dim=16, **sizes, **blocks),
            diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
            None,
            None,
            requires_safety_checker=False,
        )
        pipeline.save_pretrained(folder)
        return pipeline

    return write
