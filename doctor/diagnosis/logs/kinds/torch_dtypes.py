"""torch: kernels that a dtype lacks, dtypes that do not match, and what float16 cannot hold."""

import re

from doctor.diagnosis.logs.kind import DENIED, SYMPTOM, Kind, Named, Problem, Sighting, Values
from doctor.diagnosis.logs.kinds.commands import PREFLIGHT
from doctor.wording import listed, place
from probes import dtypes

_TORCH_NAMES = {"char": "int8", "signed": "int8", "short": "int16", "unsigned": "uint8", "": "float32"}
#: The last two are names that only CUDA's kernels have.
_DEVICE = r"cuda|mps|xpu|cublas|cudnn|upsample_\w+_(out_frame|nhwc)|conv_depthwise3d"
_FFT = ("MKL FFT doesn't support tensors of type: {scalar}", "Error: Unsupported dtype {scalar}")
_REFUSALS = (
    "\"{op}\" not implemented for '{scalar}'",
    "{op}: Low precision dtypes not supported. Got {scalar}",
    "{op}({scalar}{[ ... expected a tensor with 2 or more dimensions of float",
    *_FFT,
)


def dtype_of(name: str) -> str:
    """``c10::Half``, ``torch.cuda.HalfTensor`` and ``Half`` are all float16."""
    plain = re.sub(r".*[:.]|Tensor$|Type$|^(CPU|CUDA|MPS)", "", name).lower()
    return _TORCH_NAMES.get(plain) or dtypes.canonical(plain)


def _device(values: Values) -> str:
    """A kernel's name tells its device. Those that tell none are the CPU's, with few exceptions."""
    found = re.search(_DEVICE, f"{values.get('op')} {values['scalar']}".lower())
    return "cpu" if not found else found[0] if found[0] in ("mps", "xpu") else "cuda"


def _is_half(values: Values) -> bool:
    return dtype_of(values["scalar"]) in dtypes.HALVES


def _cells(sighting: Sighting) -> list[Named]:
    values = sighting.values
    return [Named("torch", _device(values), dtype_of(values["scalar"]), values.get("op", "rfft"))]


def _refused(problem: Problem) -> dict[str, str]:
    cells = [cell for sighting in problem.sightings for cell in _cells(sighting)]
    names, where = listed(cell.dtype for cell in cells), listed(place(cell.device) for cell in cells)
    return {
        "title": f"torch has no {names} kernel on {where} for {{op|the FFT}}",
        "cause": f"A tensor in {names} ({{scalar}}) reached {{op|the FFT}} on {where}, "
        f"and torch {problem.one('torch') or 'in this release'} has no such kernel there.",
    }


def _half_on_cpu(problem: Problem) -> dict[str, str]:
    fields = {**_refused(problem), "command": PREFLIGHT.format(dtype_of(problem.one("scalar")), "cpu")}
    if problem.near(r"torch[./]?onnx|optimum[./]?exporters|export_?to_?onnx|onnx_?export|export_?model"):
        fields["cause"] += " The ONNX export runs the model on the CPU, in the model's own dtype."
        fields["fix"] = (
            "Export in float32 (model.float()) and convert afterwards, export on a GPU, "
            "or convert from torch to OpenVINO directly."
        )
    return fields


def _mixed(problem: Problem) -> dict[str, str]:
    pairs = [[dtype_of(seen.values[name]) for name in ("one", "other")] for seen in problem.sightings if seen.values]
    if not pairs:
        return {}
    one, other = pairs[0]
    cause = f"One op got both {one} and {other}, and torch does not convert between them there."
    if problem.near("inputtype|mat1|m1andm2"):
        cause = f"The input is {one}, and the layer's weights are {other}. torch does not convert between them."
    fields = {"title": f"Tensors of different dtypes meet: {'; '.join(dict.fromkeys(map(listed, pairs)))}"}
    fields["cause"] = cause
    if "float64" in (one, other):
        fields["guess"] = "The float64 comes from numpy, whose default it is."
        fields["fix"] = "Cast the input to the dtype of the weights. Autocast leaves float64 as it is."
    if {"int64", "int32", "uint8"} & {one, other}:
        fields["fix"] = "Cast to the dtype that the op expects: .long() for class labels, .float() for data."
        fields["command"] = ""
    return fields


def _are_dtypes(values: Values) -> bool:
    found = [dtype_of(values[name]) for name in ("one", "other") if name in values]
    return all(name in dtypes.ALL or name.startswith(("float8", "complex")) for name in found) and (
        len(set(found)) == len(found)
    )


def _black(problem: Problem) -> dict[str, str]:
    if not problem.near("sdxl|diffus|vae"):
        return {}
    return {
        "guess": "The VAE overflows in float16 while it decodes, as SDXL's does.",
        "fix": "Run the VAE in float32 (pipe.vae.to(torch.float32), or --no-half-vae) or bfloat16, "
        "or use a VAE made for float16, such as sdxl-vae-fp16-fix. This names the layers that overflow:",
    }


KINDS = [
    Kind(
        "cpu-half-kernel",
        "",
        "",
        "Use float32 on the CPU (model.float()), or move the model and its inputs to a GPU. "
        "doctor.preflight lists every op that fails.",
        _REFUSALS,
        when=lambda values: _is_half(values) and _device(values) == "cpu",
        cells=_cells,
        explains=("half-pipeline-on-cpu",),
        refine=_half_on_cpu,
    ),
    Kind(
        "half-pipeline-on-cpu",
        "A float16 pipeline is on the CPU",
        "It was loaded with torch_dtype=torch.float16, and is not on a GPU.",
        "Load it in float32 for the CPU, or move it to a GPU.",
        (
            "Pipelines loaded with ... float16` cannot run with `cpu`",
            "Cannot use `pipeline.to('cpu')` with a pipeline loaded with",
        ),
    ),
    Kind(
        "dtype-kernel",
        "",
        "",
        "Cast the op's input to a dtype that it takes, and the result back: float32 for data, int64 for indices "
        "and class labels.",
        _REFUSALS,
        cells=_cells,
        refine=_refused,
    ),
    Kind(
        "needs-wider-dtype",
        "{op|This step} takes no 16-bit floats",
        "It has no float16 or bfloat16 form.",
        "Cast its input with .float(), and the result back. For numpy, call tensor.float().numpy().",
        (
            "{op}() input tensor must be either float or double dtype",
            "Got unsupported ScalarType BFloat16",
            "Expected both inputs to be Half, Float or Double tensors but got BFloat16",
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision",
        ),
    ),
    Kind(
        "gpu-lacks-bfloat16",
        "The GPU is too old for bfloat16",
        "bfloat16 needs compute capability 8.0 (Ampere) or later, and {gpu|this GPU} has {capability|less}.",
        "Ask for float16 (dtype=torch.float16, --dtype half) or float32. float16 can overflow; this checks for that:",
        (
            "Bfloat16 is only supported on GPUs with compute capability ... has compute capability {capability}",
            "Bfloat16 is only supported on GPUs with compute capability",
            "Current CUDA Device does not support bfloat16",
            "Your setup doesn't support bf16/gpu",
            "bf16 mixed precision requires PyTorch >= 1.10 and a supported device",
            "Feature '.bf16' requires .target sm_80 or higher",
            "does not support bfloat16 compilation natively",
            "CUBLAS_STATUS_NOT_SUPPORTED when calling ... CUDA_R_16BF",
            "bf16 is only supported on A100+ GPUs",
        ),
        PREFLIGHT.format("float16", "cuda"),
        "The checkpoint's config asks for bfloat16 by default.",
    ),
    Kind(
        "mixed-dtypes",
        "Tensors of different dtypes meet",
        "One op got an input and weights of different dtypes, and torch does not convert between them there.",
        "Cast the input to the dtype of the weights, or run the call under torch.autocast:",
        (
            "expected mat1 and mat2 to have the same dtype, but got: {one} != {other}",
            "expected m1 and m2 to have the same dtype, but got: {one} != {other}",
            "must have the same dtype, but got {one} and {other}",
            "mat1 and mat2 must have the same dtype",
            "Input type ({one}) and weight type ({other}) should be the same",
            "Input type ({one}) and bias type ({other}) should be the same",
            "expected scalar type {other} but found {one}",
            "Expected object of scalar type {other} but got scalar type {one}",
            "expected backend ... and dtype {other} but got backend ... and dtype {one}",
            "expected self and mat2 to have the same dtype, but got: {one} != {other}",
            "Found dtype {one} but expected {other}",
            "Expected query, key, and value to have the same dtype",
            "Index put requires the source and destination dtypes match, got {one} for the destination and {other} for",
            "mixed dtype (CPU): expect",
            "input must have the type {other}, got type {one}",
            "RNN input dtype ({one}) does not match weight dtype ({other})",
            "to have the same type as tensor for argument ... but type {one} does not equal {other} (while",
            "Expected attn_mask dtype to be bool or ... attn_mask.dtype: {one} and query.dtype: {other} instead",
            "invalid dtype for bias - should match query's dtype",
        ),
        "x = x.to(next(model.parameters()).dtype)",
        when=_are_dtypes,
        refine=_mixed,
    ),
    Kind(
        "index-dtype",
        "Indices or class labels are in the wrong dtype",
        "They must be int64, and are {one|in another dtype}.",
        "Cast them with .long(). When a batch is cast to the model's dtype, leave its ids and labels out.",
        (
            "to have one of the following scalar types: Long, Int; but got {one} instead",
            "to have scalar type Long; but got {one} instead",
            "expected target dtype to be Long or Byte, but got {one}",
            "tensors used as indices must be long",
            "Expected dtype int64 for index",
            "Expected dtype int32/int64 for index",
        ),
    ),
    Kind(
        "attention-needs-half",
        "FlashAttention got float32",
        "It has kernels only for float16 and bfloat16.",
        "Load the model in one of those, or run it under autocast, or use torch's own attention:",
        ("FlashAttention only support fp16 and bf16 data type", "FlashAttention only supports fp16, bf16"),
        'from_pretrained(..., attn_implementation="sdpa")',
    ),
    Kind(
        "float16-gradients",
        "Mixed-precision training was given float16 weights",
        "The gradient scaler needs float32 weights. Autocast makes the float16 copies itself.",
        "Load the model in float32, or cast the trainable parameters to it, and keep mixed precision on.",
        ("Attempting to unscale FP16 gradients",),
    ),
    Kind(
        "float16-constant",
        "A constant does not fit in float16",
        "float16 holds nothing beyond 65504.",
        "Take the constant from the dtype: torch.finfo(x.dtype).min.",
        tuple(f"value cannot be converted to type {space}::Half without overflow" for space in ("at", "c10")),
        guess="It is an attention mask's fill value, such as -1e9.",
    ),
    Kind(
        "float16-black-image",
        "The images are black, as NaN makes them",
        "NaN or infinity in a model's output turns into black pixels.",
        "Run that part in float32 or bfloat16. This names the layers that overflow:",
        (
            *(f"RuntimeWarning: invalid value encountered in {step}" for step in ("cast", "clip")),
            *(f"{noun} black" for noun in ("image is", "images are", "picture is", "pictures are")),
            *(f"black {noun}" for noun in ("image", "images", "output", "outputs")),
        ),
        PREFLIGHT.format("float16", "cuda"),
        "A value passed 65504, the most that float16 holds.",
        unless=DENIED,
        near=("diffus|sdxl|vae|comfy|black", r"image_processor|255\)|float16|fp16|halfprec"),
        depth=SYMPTOM,
        explains=("float16-nan",),
        refine=_black,
    ),
    Kind(
        "nan-output",
        "The model gave NaN or infinity",
        "Values that are not finite reached {part|a step that refuses them}.",
        "Run the model, or that part, in bfloat16 or float32. This names the layers that overflow:",
        (
            "A tensor with all NaNs was produced in {part}",
            "A tensor with NaNs was produced in {part}",
            "Quantization: Failed due to NaN loss",
            "probability tensor contains either `inf`, `nan` or element < 0",
        ),
        PREFLIGHT.format("float16", "cuda"),
        "It runs in float16, and a value passed 65504, the most that float16 holds.",
        depth=SYMPTOM,
        explains=("float16-nan",),
    ),
    Kind(
        "float16-nan",
        "A float16 run gave NaN or infinity",
        "The log shows values that are not finite beside a mention of float16.",
        "Use bfloat16, or keep the layers that overflow in float32. This names them:",
        (
            *(f"loss{between}nan" for between in (": ", " = ", " is ", " becomes ")),
            "tensor([nan, nan",
            "[[nan, nan",
            "grad_norm': nan",
            "returned nan values in its",
            "Current loss scale already at minimum",
            *(f"{verb} NaN" for verb in ("output is", "outputs are", "logits are", "returns", "produces", "are all")),
        ),
        PREFLIGHT.format("float16", "cuda"),
        "A value passed 65504, the most that float16 holds.",
        unless=DENIED,
        near=("float|fp|half", r"(?<!b)float16(?![:=]false)|fp16(?![:=]false)|\.half\(|halfprecision"),
        depth=SYMPTOM,
    ),
]
