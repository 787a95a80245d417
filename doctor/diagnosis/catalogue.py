"""What each kind of fault means, and what to do about it. A kind is one entry."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.report import Finding, Severity
from probes.api.faults import FaultKind

LOADS_ON_CPU = "The model loads on the CPU (checked). If that is meant, ask only for it."


class Entry(NamedTuple):
    """The words for one kind of fault. Each table says which ``{fields}`` they may use."""

    title: str
    cause: str
    fix: str
    #: ``doctor repair`` can often mend it, with these further flags.
    repair: str | None = None
    command: str = ""
    severity: Severity = Severity.ERROR
    #: The finding's id, if it is not the kind's own.
    id: str = ""

    def finding(self, kind: str, words: Mapping[str, str], examples: Sequence[str] = ()) -> Finding:
        title, cause, fix = (text.format_map(words) for text in (self.title, self.cause, self.fix))
        cause = "\n".join(filter(None, (cause.strip(), *examples)))
        return Finding(self.id or kind, self.severity, title, cause, fix, self.command)


#: For graphs and whole models, the gravest first. The fields are {target}, {ops} and {nodes}.
GRAPH_FAULTS: dict[FaultKind, Entry] = {
    "keeps-state": Entry(
        "The model keeps state between calls",
        "An export keeps the state of one moment, so no backend is to blame for other results.",
        "Make the state an input and an output of forward, or reset it at the start of each call.",
    ),
    "random": Entry(
        "The model is random",
        "Results are compared with it only as closely as it agrees with itself, and a smaller error can hide in that.",
        "Unless that is meant, pass training=self.training to dropout, or make the noise an input.",
    ),
    "training-mode": Entry(
        "The model was left in training mode",
        "It was checked and exported in evaluation mode, so it differs from its export as it stands.",
        "Call model.eval() before you use it, or compare with it.",
    ),
    "frozen-branch": Entry(
        "A traced export forgets a branch",
        "",
        "Write it without the condition, as with torch.where. Until then, no trace of it is safe.",
    ),
    "frozen-value": Entry(
        "A traced export makes a constant of a value",
        "",
        "Keep it in a tensor: x.shape[0] for len(x), and no int(), float(), item(), tolist() or numpy(). "
        "Until then, no trace of it is safe.",
    ),
    "unproven-sizes": Entry(
        "The export is proven only up to some size",
        "",
        "A folder from `doctor optimize` refuses larger inputs. If you need them, give one with --inputs.",
    ),
    "dropped-output": Entry(
        "An output is no tensor, so no export has it",
        "",
        "Return it as a tensor, or compute it from the other outputs.",
    ),
    "dropped-input": Entry(
        "The export does not take every input",
        "",
        "If it is to vary, pass it as a tensor and use it as one.",
        severity=Severity.INFO,
    ),
    "missing-weights": Entry(
        "A file with the model's weights is missing or cut off",
        "The model keeps weights in another file, which must travel with it.",
        "Copy that file beside the model under that name, or export the model again.",
    ),
    "version-too-new": Entry(
        "The model is too new for {target}", "", "Upgrade the runtime, or lower the model's version.", ""
    ),
    "op-too-new": Entry(
        "{ops} is in a newer opset than {target} knows",
        "In the opsets that the runtime takes, the op is absent or means something else.",
        "Upgrade the runtime, export at a lower opset, or have the op spelled out.",
        "",
    ),
    "invalid-types": Entry(
        "The types of {nodes} are invalid or stale",
        "A float16 converter usually leaves this behind.",
        "Mend the types.",
        "",
    ),
    "stale-shapes": Entry(
        "The shapes noted for {nodes} are stale",
        "The graph was edited, and its annotations were not.",
        "Drop the annotations.",
        "",
    ),
    "invalid-node": Entry("{target} rejects {ops}", "", "Export the model again, or correct the node."),
    "invalid-graph": Entry(
        "The graph is broken at {nodes}", "", "Export the model again: a tool that edited it left it incomplete."
    ),
    "no-kernel": Entry(
        "{target} has no kernel for {ops}", "", "Run it in another dtype, or formulate it otherwise.", ""
    ),
    "other-provider-op": Entry(
        "{target} cannot run {ops}, which was fused for another provider",
        "ONNX Runtime's optimizers write such ops for CUDA.",
        "Run the model on that provider, use the unoptimized model, or rewrite the ops as standard ones.",
        "",
    ),
    "custom-op": Entry(
        "{ops} is a custom op, and its library is not loaded",
        "Its code does not come with the model.",
        "Get its ONNX Runtime library from the model's author, and name it with --custom-ops. In your own code, load "
        "it with SessionOptions.register_custom_ops_library. OpenVINO needs its own extension (Core.add_extension).",
    ),
    "converter-lacks-op": Entry(
        "The converter for {target} lacks {ops}",
        "It has no translation for that.",
        "Express the op through others, move it out of the model, or take another path.",
    ),
    "conversion-fails": Entry(
        "The model does not convert for {target}", "", "Take another path, or another release of the converter."
    ),
    "optimizer-bug": Entry(
        "{target} breaks the model with its {ops}",
        "The model is valid: with that switched off it gives the right results (checked).",
        "`doctor optimize` switches it off in its result. Or have the graph changed so that it does not apply.",
        "",
    ),
    "shape-mismatch": Entry(
        "The shapes at {nodes} do not fit, at any input size",
        "A weight has the wrong shape, or the graph was edited wrongly.",
        "Export the model again, or correct the weight.",
    ),
    "frozen-size": Entry(
        "A size is frozen in {nodes}",
        "The model declares dynamic axes and does not run at every size: a size became a constant at export.",
        "Export again with sizes taken from tensors (x.shape[0], not len(x) or int(...)), "
        "or keep to one size and name it with --shape.",
    ),
    "run-failure": Entry(
        "{ops} fails when {target} runs it", "", "Check the inputs. If they are right, export the model again."
    ),
    "crash": Entry("{target} crashes on {ops}", "", "Upgrade the runtime, or run the node in another dtype.", ""),
    "model-fails": Entry("{target} fails on the model as a whole", "", "Take another path."),
    "float16-overflow": Entry(
        "float16 overflows in {nodes}",
        "It holds nothing above 65504. A CPU may hide that by computing in float32; a GPU gives infinity or NaN.",
        "Keep those regions in float32.",
        "--dtype float16",
    ),
    "float16-rounding": Entry(
        "Rounding to float16 harms {nodes}", "", "Keep those nodes in float32.", "--dtype float16"
    ),
    "rounded-scales": Entry(
        "A float16 converter rounded the scales of {nodes}",
        "The model runs, and may resize to one less than was meant: with 1/3, 6 becomes 1.",
        "Restore the scales.",
        "",
    ),
    "inaccurate": Entry("{target} changes the model's results", "", "Take another path, or a wider dtype."),
    "differs-from-original": Entry(
        "The model differs from its original",
        "",
        "Convert it again. If it is quantized, calibrate it on real inputs, or keep that place in float.",
        id="inaccurate",
    ),
    "wrong-in-a-corner": Entry(
        "{target} gives other results on a kind of input that yours do not have",
        "",
        "A folder from `doctor optimize` refuses such inputs. If you need them, give one with --inputs.",
        severity=Severity.INFO,
    ),
    "nothing-compared": Entry(
        "Nothing shows that the results are right",
        "",
        "With --inputs, give calls on which every output has values, and none is random.",
    ),
    "not-finite": Entry(
        "The model gives NaN or infinity", "It starts at these nodes.", "Check the inputs, and what these nodes get."
    ),
    "not-examined": Entry(
        "One of the checks could not be made", "", "Compare the result with your model on inputs of your own."
    ),
    "tuning-bug": Entry(
        "{target} breaks the model when it compiles it for a fixed size",
        "That is a setting of optdoctor's, for speed. Without it the results are right (checked).",
        "The result does without it. Do not reshape this model to a fixed size yourself.",
        severity=Severity.INFO,
    ),
    "route-not-tried": Entry(
        "A route that might do better was not tried", "", "Install that, and run the command again."
    ),
    "cpu-fallback": Entry(
        "{target} quietly runs {nodes} on the CPU",
        "The provider has no kernel for them, so their tensors are copied to the CPU and back on every run.",
        "Use a dtype or an opset that the provider has kernels for, or accept the copies.",
    ),
}
_REFUSED_LOSS = Entry(
    "binary_cross_entropy fails under autocast on CUDA",
    "",
    "Drop the sigmoid and use BCEWithLogitsLoss, or compute the loss in float32 outside autocast.",
)
#: For a pass of a torch model. The fields are {target}, {ops}, {nodes}, {dtype}, {fallbacks} and {tensors}.
MODULE_FAULTS: dict[FaultKind, Entry] = {
    "device-mismatch": Entry(
        "Tensors on different devices meet in {nodes}",
        "{tensors}",
        "Move the inputs and every weight to one device. Register other tensors as buffers, or make them "
        "with device=x.device.",
    ),
    "other-device": Entry(
        "The code names a device that the machine does not have",
        "",
        "Choose the device at run time, or take it from a tensor, as with device=x.device.",
        id="device-unavailable",
    ),
    "needs-cpu": Entry(
        "{ops} works only with tensors on the CPU",
        "",
        "Call .cpu() on what it gets. torch's quantized modules must stay on the CPU as a whole.",
    ),
    "not-for-numpy": Entry("NumPy cannot take a tensor that is on the device", "", "Call .cpu() on it first."),
    "dtype-mismatch": Entry(
        "Tensors of different dtypes meet in {nodes}",
        "{tensors}",
        "Convert the inputs and every weight to one dtype. Register other tensors as buffers, or make them "
        "with dtype=x.dtype.",
    ),
    "dtype-promoted": Entry(
        "The inputs and the weights differ in dtype in {nodes}",
        "{tensors} torch raises nothing here, and may compute in the wider dtype.",
        "Convert the inputs and every weight to one dtype.",
        severity=Severity.WARNING,
        id="dtype-mismatch",
    ),
    "no-kernel": Entry(
        "{target} has no kernel for {ops} in {dtype}",
        "",
        "Each runs {fallbacks} (checked). Run the whole model so, or only these ops:",
        command="with doctor.fallbacks():\n    output = model(*inputs)",
    ),
    "float16-overflow": Entry(
        "float16 overflows in {nodes}",
        "It holds nothing above 65504.",
        "Keep those modules in float32, in which their values fit (checked), or use bfloat16, which has its range.",
    ),
    "not-finite": Entry(
        "The model gives NaN or infinity in {dtype}",
        "",
        "Check the inputs, and what this op gets. In float16 an epsilon under 6e-8 is zero.",
    ),
    "given-not-finite": Entry(
        "NaN or infinity comes with the inputs or the weights",
        "No op of torch's that was watched made it.",
        "Look for it in the data, its preprocessing and the checkpoint.",
        id="not-finite",
    ),
    "epsilon-vanishes": Entry(
        "{ops} turns float16 weights into NaN",
        "Its epsilon and the squares of small gradients round to zero in float16, so it divides by zero.",
        "Keep the trained weights in float32, where that step is finite (checked), and compute under autocast.",
    ),
    "gradients-underflow": Entry(
        "The gradients underflow to zero in float16",
        "It holds nothing under 6e-8, so the model learns nothing.",
        "Compute that in float32, which holds them (checked), or in bfloat16, or scale the loss with a GradScaler.",
    ),
    "scaler-with-float16": Entry(
        "A GradScaler is used with float16 weights",
        "It refuses to unscale float16 gradients.",
        "Keep the trained weights in float32, and compute under autocast.",
    ),
    "scaler-with-bfloat16": Entry(
        "A GradScaler is used with bfloat16 weights",
        "bfloat16 has float32's range and needs none, and CUDA has no kernel to unscale its gradients.",
        "Leave the scaler out.",
        severity=Severity.WARNING,
    ),
    "autocast-refuses": _REFUSED_LOSS,
    "autocast-refuses-elsewhere": _REFUSED_LOSS._replace(
        cause="It runs under the CPU's autocast.", severity=Severity.WARNING, id="autocast-refuses"
    ),
    "loses-accuracy": Entry(
        "The model loses its accuracy in {dtype}",
        "",
        "Keep that module in float32, or use a wider dtype.",
        id="inaccurate",
    ),
    "not-examined": Entry(
        "{ops} could not be tried", "", "`doctor run` watches its real steps.", severity=Severity.WARNING
    ),
    "no-gradient": Entry(
        "The model cannot be trained", "", "Return tensors that were neither detached nor computed under no_grad."
    ),
    "run-failure": Entry(
        "The model fails in {ops}",
        "No other dtype or device gets round that, so nothing after it was checked.",
        "Check the example inputs: a tensor, a tuple of arguments or a dict of keywords.",
    ),
}
#: For items of data. The field is {items}. A fault may bring the code that follows the fix.
DATA_FAULTS = {
    "data-unreadable": Entry(
        "The data raises when it is asked for {items}", "", "Mend those items, or leave them out."
    ),
    "transform-raises": Entry(
        "The transform raises on {items}", "", "Make the transform handle those items, or leave them out."
    ),
    "transform-returns-none": Entry(
        "The model would get None for {items}",
        "NNCF may raise nothing, and calibrate on nothing.",
        "Return the model's inputs on every path through the transform.",
    ),
    "data-label": Entry("A label is left in {items}", "", "Have the transform return the input alone:"),
    "data-input-name": Entry("The input names are wrong in {items}", "", "Have the transform use the model's names:"),
    "data-type": Entry("The model cannot take the type of {items}", "", "Convert it in the transform:"),
    "data-dtype": Entry("The dtype is wrong in {items}", "", "Convert it in the transform:"),
    "data-device": Entry("The device is wrong in {items}", "", "Move it in the transform:"),
    "data-layout": Entry("The layout is wrong in {items}", "", "Move the channel axis in the transform:"),
    "data-batch-axis": Entry("The shape lacks the batch axis in {items}", "", "Add it in the transform:"),
    "data-shape": Entry("The shape is wrong in {items}", "", "Resize or reshape it in the transform."),
    "data-index": Entry(
        "An index is out of range in {items}", "", "Use the tokenizer or the vocabulary that belongs to the model."
    ),
    "data-rejected": Entry(
        "The model fails on {items}", "", "Check their shape, dtype and device against an input that works."
    ),
    "data-empty": Entry(
        "There are no values in {items}",
        "",
        "Leave those items out, or mend the slice or the filter that empties them.",
    ),
    "data-not-finite": Entry(
        "There is NaN or infinity in {items}",
        "One such value spoils the range of every layer after it, and a quantizer raises nothing.",
        "Leave those items out, or mend the step that makes them, such as a division by zero.",
    ),
    "data-constant": Entry(
        "The data is constant in {items}",
        "Ranges that are measured on it fit no real input.",
        "Give real samples, and check that the transform uses its item.",
        severity=Severity.WARNING,
    ),
    "data-scale": Entry(
        "The data seems to be on the wrong scale in {items}",
        "",
        "Unless the model does take this scale, preprocess the data as in training:",
        severity=Severity.WARNING,
    ),
}

#: For a whole program. The fields are those of ``MODULE_FAULTS``, and {device} and {works_as}.
PROGRAM_FAULTS: dict[FaultKind, Entry] = {
    **MODULE_FAULTS,
    "device-unavailable": Entry(
        "The program asks for {device}, which torch cannot use here",
        "",
        "It runs on the CPU (checked). Choose the device at run time, or run `doctor` to see why there is no {device}.",
    ),
    "device-mismatch": MODULE_FAULTS["device-mismatch"]._replace(
        fix="Move the operands to {works_as} (checked). Register tensors as buffers, or make them with device=x.device."
    ),
    "dtype-mismatch": MODULE_FAULTS["dtype-mismatch"]._replace(
        fix="Convert each operand that is not {works_as} to that (checked)."
    ),
    "no-kernel": MODULE_FAULTS["no-kernel"]._replace(
        fix="Each runs {fallbacks} (checked). Run the whole model so, or only these ops, with `doctor run --fix` or:"
    ),
    "constant-too-large": Entry(
        "A constant does not fit {dtype} in {ops}",
        "",
        "Use the dtype's own limit, such as torch.finfo(x.dtype).min for a mask (checked).",
        id="float16-overflow",
    ),
    "not-for-numpy": Entry("NumPy cannot take this tensor", "", "Call {works_as} on it first (checked)."),
    "float16-overflow": MODULE_FAULTS["float16-overflow"]._replace(
        fix="Compute that in float32, in which its values fit (checked), or in bfloat16, which has its range."
    ),
    "not-finite": Entry(
        "NaN or infinity starts at {ops}",
        "It reaches a loss, a gradient, a weight or a result.",
        "Keep what it gets within its domain, as with a clamp, an epsilon, or a mask that leaves something.",
    ),
    "clipped-while-scaled": Entry(
        "Gradients are clipped before they are unscaled",
        "",
        "Call scaler.unscale_(optimizer) before you clip.",
    ),
    "provider-lost": Entry(
        "A session that asks for {device} runs on the CPU",
        "ONNX Runtime only warns.",
        f"{LOADS_ON_CPU} `doctor` says why there is no {{device}}.",
    ),
    "slow-dtype": Entry(
        "{dtype} is many times slower than float32 on this CPU",
        "",
        "Use float32 here (timed).",
        severity=Severity.INFO,
    ),
}
