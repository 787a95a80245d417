"""torch: kernels that a dtype lacks, dtypes that do not match, and what float16 cannot hold."""

import re

from doctor.diagnosis.logs.kind import Named, Rules
from doctor.diagnosis.logs.rules.commands import PREFLIGHT
from doctor.diagnosis.logs.sightings import Problem, Sighting, Values
from doctor.wording import listed, place
from probes import dtypes

_TORCH_NAMES = {"char": "int8", "signed": "int8", "short": "int16", "unsigned": "uint8", "": "float32"}
#: The last two are names that only CUDA's kernels have.
_DEVICE = r"cuda|mps|xpu|cublas|cudnn|upsample_\w+_(out_frame|nhwc)|conv_depthwise3d"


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


RULES = {
    "cpu-half-kernel": Rules(
        when=lambda values: _is_half(values) and _device(values) == "cpu", cells=_cells, refine=_half_on_cpu
    ),
    "dtype-kernel": Rules(cells=_cells, refine=_refused),
    "mixed-dtypes": Rules(when=_are_dtypes, refine=_mixed),
}
