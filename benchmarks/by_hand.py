"""The paths that an engineer would try, each with its backend's usual calls. It uses nothing of optdoctor.

``python by_hand.py MODEL PATH`` builds only that path, as the yardstick for the whole command's time.
"""

from __future__ import annotations

import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import samples


class Case(NamedTuple):
    hub: str
    kind: str
    #: Further flags for the command.
    flags: tuple[str, ...] = ()
    #: The repository of its ONNX file, if that is what is optimized.
    onnx: str = ""
    pictures: bool = False
    #: For a transformer: its name in ONNX Runtime's optimizer.
    architecture: str = "bert"


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "minilm": Case(MINILM, "AutoModel"),
    "minilm-onnx": Case(MINILM, "AutoModel", onnx="Xenova/all-MiniLM-L6-v2"),
    "resnet": Case("microsoft/resnet-50", "AutoModelForImageClassification", pictures=True, architecture=""),
    "t5": Case("google-t5/t5-small", "T5EncoderModel", ("--component", "encoder"), architecture="t5"),
    "distilgpt2": Case("distilbert/distilgpt2", "AutoModelForCausalLM", architecture="gpt2"),
    "dinov2": Case("facebook/dinov2-small", "AutoModel", pictures=True, architecture="vit"),
    "sst2": Case("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
}


class ByHand:
    """Each path gives a function from a call to a list of outputs."""

    def __init__(self, case: Case, folder: Path) -> None:
        import torch
        import transformers

        self.case, self.folder = case, folder
        model = getattr(transformers, case.kind).from_pretrained(case.hub).eval()
        model.config.use_cache = False
        self.calibration = self.calls(32)
        self.names = names = list(self.calibration[0])
        self.example = tuple(map(torch.tensor, self.calibration[0].values()))
        self.outputs = list(model(**dict(zip(names, self.example, strict=True))))[: 1 if case.onnx else None]
        kept = len(self.outputs)

        class Wrapper(torch.nn.Module):
            def forward(self, *tensors):
                return self.model(**dict(zip(names, tensors, strict=True))).to_tuple()[:kept]

        self.module = Wrapper().eval().requires_grad_(False)
        self.module.model = model.requires_grad_(False)

    def calls(self, number: int, unseen: bool = False) -> list[dict[str, np.ndarray]]:
        import transformers

        if self.case.pictures:
            processor = transformers.AutoImageProcessor.from_pretrained(self.case.hub)
            return [dict(processor(images=crop, return_tensors="np")) for crop in samples.crops(number, unseen)]
        tokenizer, texts = transformers.AutoTokenizer.from_pretrained(self.case.hub), samples.sentences(number, unseen)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batches = [dict(tokenizer(texts[at : at + 4], padding=True, return_tensors="np")) for at in range(0, number, 4)]
        drop = () if self.case.hub == MINILM else ("token_type_ids",)
        return [{name: values for name, values in call.items() if name not in drop} for call in batches]

    @cached_property
    def onnx(self) -> str:
        import torch

        path = self.folder / "by_hand.onnx"
        if self.case.onnx:
            path.write_bytes(onnx_file(self.case).read_bytes())
        else:
            axes = {name: {0: "batch"} if self.case.pictures else {0: "batch", 1: "tokens"} for name in self.names}
            torch.onnx.export(
                self.module,
                self.example,
                path,
                input_names=self.names,
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,
            )
        return str(path)

    def _graph(self, through_onnx: bool = False):
        import openvino

        if through_onnx or self.case.onnx:
            return openvino.Core().read_model(self.onnx)
        shapes = {"input": [list(self.example[0].shape)]} if self.case.pictures else {}
        return openvino.convert_model(self.module, example_input=self.example, **shapes)

    def _feeds(self, call):
        """An ONNX file has its own order of inputs, and a converted module has no names."""
        return call if self.case.onnx else [call[name] for name in self.names]

    def _on_openvino(self, model, **config):
        import openvino

        openvino.save_model(model, self.folder / "by_hand.xml", compress_to_fp16=False)
        request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
        return lambda call: list(request.infer(self._feeds(call)).values())

    def _on_onnxruntime(self, path):
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda call: session.run(None, call)

    def torch_eager(self):
        import torch

        return lambda call: [out.numpy() for out in self.module(*(torch.tensor(call[name]) for name in self.names))]

    def torch_bfloat16(self):
        import copy

        import torch

        module = copy.deepcopy(self.module).bfloat16()

        def run(call):
            tensors = [torch.tensor(call[name]) for name in self.names]
            return [
                out.float().numpy() for out in module(*(t.bfloat16() if t.is_floating_point() else t for t in tensors))
            ]

        return run

    def onnxruntime_float32(self):
        return self._on_onnxruntime(self.onnx)

    def onnxruntime_dynamic(self, **options):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        kind = QuantType.QUInt8 if self.case.pictures and not options else QuantType.QInt8
        quantize_dynamic(self.onnx, self.folder / "dynamic.onnx", weight_type=kind, **options)
        return self._on_onnxruntime(self.folder / "dynamic.onnx")

    def onnxruntime_dynamic_per_channel(self):
        return self.onnxruntime_dynamic(per_channel=True, op_types_to_quantize=["MatMul", "Gemm"])

    def onnxruntime_dynamic_per_channel_7_bits(self):
        return self.onnxruntime_dynamic(per_channel=True, reduce_range=True, op_types_to_quantize=["MatMul", "Gemm"])

    def onnxruntime_fused_dynamic(self):
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        if not self.case.architecture:
            return None
        fused, path = self.folder / "fused.onnx", self.folder / "dynamic.onnx"
        optimize_model(self.onnx, self.case.architecture, opt_level=0).save_model_to_file(str(fused))
        options = {"op_types_to_quantize": ["MatMul", "Attention"], "extra_options": {"DefaultTensorType": 1}}
        quantize_dynamic(fused, path, per_channel=True, **options)
        return self._on_onnxruntime(path)

    def onnxruntime_matmul_nbits(self):
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

        if not self.case.architecture:
            return None
        config = DefaultWeightOnlyQuantConfig(is_symmetric=True, accuracy_level=4, bits=8)
        quantizer = MatMulNBitsQuantizer(onnx.load(self.onnx), algo_config=config)
        quantizer.process()
        quantizer.model.save_model_to_file(str(self.folder / "nbits.onnx"))
        return self._on_onnxruntime(self.folder / "nbits.onnx")

    def openvino_untuned(self):
        """In bfloat16 on a CPU that has it."""
        return self._on_openvino(self._graph())

    def openvino_float32(self):
        return self._on_openvino(self._graph(), INFERENCE_PRECISION_HINT="f32")

    def nncf_int8(self, floats: int = 0, types: tuple[str, ...] = (), **options):
        import nncf

        model = self._graph()
        first = [op.get_friendly_name() for op in model.get_ordered_ops() if op.get_type_name() == "Convolution"]
        data = nncf.Dataset(self.calibration, self._feeds)
        kind = None if len(first) > 5 else nncf.ModelType.TRANSFORMER
        ignored = nncf.IgnoredScope(names=first[:floats], types=list(types), validate=False)
        return self._on_openvino(nncf.quantize(model, data, model_type=kind, ignored_scope=ignored, **options))

    def _with_alpha(self, alpha: float):
        from nncf.quantization import advanced_parameters as advanced

        options = advanced.AdvancedQuantizationParameters(
            overflow_fix=advanced.OverflowFix.DISABLE,
            smooth_quant_alphas=advanced.AdvancedSmoothQuantParameters(matmul=alpha),
        )
        return self.nncf_int8(types=("Gather",), advanced_parameters=options) if self.case.architecture else None

    def nncf_int8_alpha_95(self):
        return self._with_alpha(0.95)

    def nncf_int8_alpha_80(self):
        return self._with_alpha(0.8)

    def nncf_int8_alpha_65(self):
        return self._with_alpha(0.65)

    def nncf_int8_mixed_min_max(self):
        import nncf
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

        ranges = nncf.AdvancedQuantizationParameters(
            activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX
        )
        options = {"preset": nncf.QuantizationPreset.MIXED, "advanced_parameters": ranges}
        return None if self.case.architecture else self.nncf_int8(5, **options)

    def nncf_int8_five_convolutions_float(self):
        return None if self.case.architecture else self.nncf_int8(5)

    def openvino_int8_weights(self):
        import nncf

        return self._on_openvino(nncf.compress_weights(self._graph()))

    def openvino_int8_weights_ends_float(self):
        import nncf

        model = self._graph(through_onnx=True)
        head = [op.get_friendly_name() for op in model.get_ordered_ops() if op.get_type_name() == "MatMul"][-1:]
        ignored = nncf.IgnoredScope(names=head, types=["Gather"], validate=False)
        return self._on_openvino(nncf.compress_weights(model, ignored_scope=ignored))


PATHS = [name for name in vars(ByHand) if name.startswith(("torch_", "onnxruntime_", "nncf_", "openvino_"))]


def onnx_file(case: Case) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(case.onnx, allow_patterns=["*.json", "*.txt", "onnx/model.onnx"]), "onnx/model.onnx")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        getattr(ByHand(CASES[sys.argv[1]], Path(scratch)), sys.argv[2])()
