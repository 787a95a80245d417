"""torch: devices that lack an op, a dtype or autocast, and tensors on different devices."""

from doctor.diagnosis.logs.kind import INSTALL, USUAL, Kind, Named, Problem, Sighting
from doctor.diagnosis.logs.kinds.commands import PREFLIGHT


def _on_mps(sighting: Sighting) -> list[Named]:
    return [Named("torch", "mps", USUAL, sighting.values["op"])] if "op" in sighting.values else []


def _on_backend(sighting: Sighting) -> list[Named]:
    device = sighting.values["backend"].lower()
    return [Named("torch", device, USUAL, sighting.values["op"])] if device in ("cpu", "cuda", "mps", "xpu") else []


def _refused_on_mps(problem: Problem) -> dict[str, str]:
    """torch falls back only for an operator with no kernel at all, which it names with its namespace."""
    if any("::" in op or op.islower() for op in problem.all("op")):
        return {}
    fix = "Upgrade torch, or move that layer to the CPU. PYTORCH_ENABLE_MPS_FALLBACK does not cover this refusal."
    return {"fix": fix, "command": ""}


def _broadcast(problem: Problem) -> dict[str, str]:
    if problem.one("one").endswith("f16") and problem.one("other") == "1xf32":
        return {
            "title": "An MPS kernel mixes float16 and float32",
            "guess": "A float16 layer norm adds its float32 epsilon, as in torch 2.0.",
            "fix": "Upgrade torch. Until then, run the model or its layer norms in float32, or use the CPU.",
        }
    return {}


def _devices(problem: Problem) -> dict[str, str]:
    """Some messages give tensor types, such as ``torch.cuda.FloatTensor``."""
    names = [problem.one(name) for name in ("one", "other")]
    if not any(name.endswith(("Tensor", "Type")) for name in names):
        return {}
    one, other = (next((kind for kind in ("cuda", "mps", "xpu") if kind in name.lower()), "cpu") for name in names)
    return {"cause": f"The input is on {one} and the weights are on {other}, and torch does not move them by itself."}


_COULD_NOT_RUN = "Could not run '{op}' with arguments from the '{backend}' backend"

KINDS = [
    Kind(
        "mps-float64",
        "The Apple GPU (MPS) has no float64",
        "A float64 tensor was moved to MPS, or made there.",
        "Cast it to float32 before it moves:",
        (
            "Cannot convert a MPS Tensor to float64 dtype",
            "the MPS framework doesn't support float64",
            "Cannot convert a float64 Tensor to MPS",
        ),
        'x = x.to(torch.float32).to("mps")',
        "It comes from numpy, whose default dtype is float64.",
    ),
    Kind(
        "mps-dtype",
        "The Apple GPU (MPS) lacks {dtype|this dtype} here",
        "This torch and macOS have no MPS support for {dtype|the dtype} in {op|that op}.",
        "Cast to float32 or float16 (int32 for integers), or upgrade torch and macOS.",
        (
            "Trying to convert {dtype} to the MPS backend but it does not have support for that dtype",
            "{dtype} is not supported on MPS",
            "MPS {dtype} is only supported on MacOS",
            "MPS does not support {op} op with {dtype} input",
            "MPS: {op} op with {dtype} input is not supported",
            "MPS device does not support {op} for non-float inputs",
        ),
        when=lambda values: any(word in values.get("dtype", "int").lower() for word in ("float", "int", "complex")),
    ),
    Kind(
        "mps-missing-op",
        "torch has no MPS kernel for {op}",
        "The Apple GPU (MPS) backend of torch {torch|in this release} does not implement {op}.",
        "Upgrade torch, since each release adds MPS kernels. Until then, let the op run on the CPU, "
        "by setting this before torch is imported:",
        (
            "The operator '{op}' is not currently implemented for the MPS device",
            "The operator '{op}' is not current implemented for the MPS device",
            "The operator '{op}' is not currently supported on the MPS backend",
            "Could not run '{op}' with arguments from the 'MPS' backend",
            "Error: {op} is not supported on MPS",
        ),
        "export PYTORCH_ENABLE_MPS_FALLBACK=1",
        when=lambda values: "float" not in values["op"].lower(),
        cells=_on_mps,
        refine=_refused_on_mps,
    ),
    Kind(
        "mps-broadcast",
        "An MPS kernel gets two dtypes that it cannot broadcast",
        "The Apple GPU (MPS) got {one|one dtype} and {other|another} in one op, and does not convert between them.",
        "Cast both operands to one dtype, upgrade torch, or use the CPU.",
        (
            "input types 'tensor<{one}>' and 'tensor<{other}>' are not broadcast compatible",
            "op requires the same element type for all operands and results",
        ),
        PREFLIGHT.format("float16", "mps"),
        refine=_broadcast,
    ),
    Kind(
        "mps-limit",
        "The model passes a limit of the Apple GPU (MPS)",
        "MPS refuses this size, shape or option, which the CPU takes.",
        "Use a smaller batch or input, or run that layer on the CPU. A newer torch and macOS lift some limits.",
        (
            "Output channels > 65536 not supported at the MPS device",
            "MPS backend out of memory",
            "total bytes of NDArray > 2**32",
            "product of dimension sizes > 2**31",
            "Adaptive pool MPS: input sizes must be divisible by output sizes",
            "MPS supports tensors with dimensions <= 16",
            "MPS: Unsupported ... mode",
        ),
    ),
    Kind(
        "mps-needs-macos",
        "torch cannot use the Apple GPU (MPS) on this system",
        "It needs macOS {version} or later.",
        'Upgrade macOS, or use the device "cpu". An x86-64 Python under Rosetta may also report too old a macOS.',
        ("The MPS backend is supported on MacOS {version}+",),
        depth=INSTALL,
    ),
    Kind(
        "autocast-unsafe-loss",
        "Autocast refuses binary cross entropy",
        "Its gradient may not fit in float16, so torch does not run it under autocast.",
        "Drop the sigmoid before it, and use BCEWithLogitsLoss or binary_cross_entropy_with_logits.",
        ("torch.nn.BCELoss are unsafe to autocast",),
    ),
    Kind(
        "autocast-unsupported",
        "Autocast does not cover {device|this device or dtype}",
        "torch.autocast supports only some devices and dtypes, and this release lacks the one that was asked for.",
        "Upgrade torch, or turn mixed precision off and cast the model yourself. On the CPU, autocast to bfloat16.",
        (
            "User specified an unsupported autocast device_type '{device}'",
            "unsupported scalarType ... autocast",
            "User specified autocast device_type must be 'cuda' or 'cpu'",
            "In {device} autocast, but the target dtype is not supported",
            "Currently, AutocastCPU only support Bfloat16 as the autocast_cpu_dtype",
            "fp16 mixed precision requires a GPU",
            "FP16 Mixed precision training with AMP or APEX ... can only be used on",
        ),
    ),
    Kind(
        "quantized-backend",
        "A quantized op ran where torch has no kernel for it: {op}",
        "{op} got tensors of the {backend} backend. torch's quantized ops run on the CPU and take quantized tensors, "
        "and its float ops take none.",
        "Keep the model on the CPU. Put a QuantStub before the quantized layers, and a DeQuantStub before other ops.",
        (_COULD_NOT_RUN,),
        when=lambda values: "quantized" in f"{values['op']}{values['backend']}".lower(),
    ),
    Kind(
        "backend-lacks-op",
        "torch has no {backend} kernel for {op}",
        "{op} is not registered for {backend} tensors in this build.",
        "Move its inputs to a device, or a layout, that has the op, or install the build that has it.",
        (_COULD_NOT_RUN, "The operator '{op}' is not currently implemented for the {backend} device"),
        when=lambda values: "::" in values["op"],
        cells=_on_backend,
    ),
    Kind(
        "mixed-devices",
        "Tensors on different devices meet",
        "One op got tensors on {one|one device} and {other|another}, and torch does not move them by itself.",
        "Move the model and every input to one device. Tensors made inside forward need device=x.device.",
        (
            "Expected all tensors to be on the same device, but found at least two devices, {one} and {other}",
            "Expected all tensors to be on the same device, but got ... is on {one}, different from ... on {other}",
            "Expected all tensors to be on the same device",
            "Input type ({one}) and weight type ({other}) should be the same",
            "Expected object of device type {one} but got device type {other} for",
            "Tensor for argument ... is on {one} but expected on {other}",
            "Placeholder storage has not been allocated on MPS device",
            "indices should be either on cpu or on the same device as the indexed tensor",
            "input(device='{one}') and weight(device='{other}') must be on the same device",
            "tensors are not at the same device, found input tensor at {one} and ... tensor at {other}",
        ),
        "x = x.to(next(model.parameters()).device)",
        refine=_devices,
    ),
    Kind(
        "numpy-needs-cpu",
        "A tensor on {device} was handed to NumPy",
        "NumPy reads only the CPU's memory.",
        "Copy it to the CPU first:",
        ("can't convert {device} device type tensor to numpy",),
        "x.detach().cpu().numpy()",
        when=lambda values: values["device"] != "meta",
    ),
    Kind(
        "meta-tensor",
        "A tensor on the meta device has no values",
        "It has only a shape and a dtype, so it cannot be moved or read.",
        "Load the weights without device_map and low_cpu_mem_usage, or with load_state_dict(..., assign=True). "
        "Do not call .to() on a model that is offloaded.",
        (
            "Cannot copy out of meta tensor",
            "Tensor.item() cannot be called on meta tensors",
            "can't convert meta device type tensor to numpy",
        ),
        guess="Some weights were offloaded for lack of memory, or the checkpoint lacks them.",
    ),
    Kind(
        "no-gpu",
        "The code asks for CUDA, and no GPU can be used",
        "CUDA finds no device or no driver in this process.",
        'Check nvidia-smi, CUDA_VISIBLE_DEVICES and a container\'s --gpus. With no GPU, use the device "cpu" '
        'and torch.load(..., map_location="cpu"). This says which it is:',
        (
            "Found no NVIDIA driver on your system",
            "No CUDA GPUs are available",
            "no CUDA-capable device is detected",
            "Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False",
            "Torch is not able to use GPU",
            "User provided device_type of 'cuda', but CUDA is not available",
        ),
        "doctor --device cuda",
        depth=INSTALL,
    ),
]
