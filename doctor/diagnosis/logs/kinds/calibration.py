"""NNCF: statistics that were not collected, and calibration data that does not fit."""

import builtins
import re

from doctor.diagnosis.logs.kind import INSTALL, Kind, Problem
from doctor.diagnosis.logs.kinds.commands import CALIBRATION
from doctor.wording import listed

_NNCF = "nncf|quantiz"
#: Classes of items and of settings, which wrap no model.
_PLAIN = re.compile(
    r"(NoneType|ndarray|Tensor|Image(File)?|DataFrame|Series|Batch(Encoding|Feature)|[Nn]amespace|Path)$"
)


def _launcher(problem: Problem) -> dict[str, str]:
    if "accelerate" in problem.clues:
        return {
            "guess": "accelerate's mixed precision replaced forward on the model instance, which hides the model "
            "from NNCF's tracing. float16 itself is not the cause."
        }
    if problem.near("forthenode"):
        return {
            "guess": "The calibration data is empty or used up, or never reaches that node.",
            "fix": "Give a list of real samples, or leave the node out with ignored_scope. "
            "If forward was replaced on a torch model, undo that with `del model.forward`.",
            "command": CALIBRATION,
        }
    return {}


def _attributes(problem: Problem) -> dict[str, str]:
    names = listed(problem.all("name"))
    return {
        "title": f"{{owner}} lacks {names}, which calibration uses",
        "cause": f"The calibration transform uses {names} of an object of the class {{owner}}, which has no such "
        "attribute. It shows late, because the quantizer calls the transform.",
    }


KINDS = [
    Kind(
        "statistics-not-collected",
        "NNCF collected no statistics",
        "No calibration data passed through the layers that NNCF watches.",
        "Remove the replaced forward before NNCF sees the model, and calibrate in float32:",
        (
            "StatisticsNotCollectedError",
            "Statistics were not collected for the node",
            "No statistics collected for the layer",
        ),
        f"model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)\n# or: del model.forward\n{CALIBRATION}",
        "forward was replaced on the model instance, as accelerate does for mixed precision, which hides the model "
        "from NNCF's tracing. An empty data loader gives the same error.",
        refine=_launcher,
    ),
    Kind(
        "calibration-empty",
        "The calibration dataset is empty",
        "The quantizer got no sample from it.",
        "Give a list, or another source that can be read twice, and check that it has items:",
        (
            "Calibration dataset must not be empty",
            "Please provide calibration dataset with at least one sample",
            "ValueError: No data is collected",
            "Histogram has not been collected",
        ),
        CALIBRATION,
        "It is a generator that an earlier pass used up, or a path or filter matched nothing.",
        explains=("statistics-not-collected",),
    ),
    Kind(
        "wrapper-attributes",
        "",
        "",
        "Give the transform the inner model, or have the wrapper forward every attribute to it. "
        "This tries the transform before any quantizing:",
        ("'{owner}' object has no attribute '{name}'",),
        CALIBRATION,
        "{owner} is a wrapper, and the model inside it has what the transform needs.",
        near=(_NNCF, r"transform_?f(n|unc)|intransform|calibrat|nncf.?data"),
        when=lambda values: not _PLAIN.search(values["owner"]) and values["owner"] not in dir(builtins),
        refine=_attributes,
    ),
    Kind(
        "calibration-items",
        "The calibration items do not fit the model's inputs",
        "OpenVINO got inputs of another number, name or shape than the model has.",
        "Have the transform return only the inputs, with a batch axis and in the model's layout:",
        (
            "vector::_M_range_check",
            "Can't set the input tensor with index",
            "Can't set input tensor with name",
            "TensorSpec for tensor name ... was not found",
            "Incompatible inputs of type",
            "The input blob size is not equal to the network input size",
        ),
        CALIBRATION,
        "The items are (input, label) pairs, or lack the batch axis.",
        near=("nncf",),
    ),
    Kind(
        "calibration-not-finite",
        "The quantized model has scales that the CPU plugin refuses",
        "oneDNN cannot build a kernel from the quantizer's ranges.",
        "Look for infinity and NaN in the calibration data, and quantize again:",
        ("could not append an elementwise post-op",),
        CALIBRATION,
        "A calibration sample holds infinity.",
    ),
    Kind(
        "ignored-scope",
        "NNCF's ignored scope names nodes that the model lacks",
        "The names, types or patterns match nothing in this graph.",
        "Take the names from the converted model, or pass IgnoredScope(..., validate=False).",
        ("Ignored nodes with name ... not found in the NNCFGraph", "No matches for ignored patterns"),
    ),
    Kind(
        "nncf-extension",
        "NNCF cannot compile its quantization kernels for torch",
        "It builds them on first use, with a C++ compiler and ninja, and for a GPU with the CUDA toolkit.",
        "Install those, with the toolkit in torch's CUDA version and CUDA_HOME set, or quantize on the CPU.",
        ("NNCF could not compile GPU quantization extensions", "Could not compile CPU quantization extensions"),
        depth=INSTALL,
    ),
    Kind(
        "bias-correction",
        "NNCF's bias correction cannot read a layer's bias",
        "The node's bias is not a constant where NNCF looks for one.",
        "Upgrade NNCF, or turn that step off:",
        ("Could not find the bias value of the node",),
        "advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True)",
    ),
]
