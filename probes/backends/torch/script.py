"""A torch cell as a script."""

from __future__ import annotations

import os

from probes.case import WEIGHT_LEVELS, Case, quantization_step
from probes.modes import AUTOCAST, COMPILE, TRAINING
from probes.ops.record import Origin
from probes.script_parts import around, literal

IMPORTS = "import torch\nimport torch.nn.functional as F\n"
_AUTOCAST = """import warnings
warnings.filterwarnings("error", "(?s).*Disabling")  # where torch has no such autocast, it would go on without
with torch.autocast("{device}", torch.{dtype}):
    result = {expression}"""
_COMPILE = """import torch._dynamo
def op({names}):
    return {expression}
try:
    result = torch.compile(op, fullgraph=True)({names})
except torch._dynamo.exc.TorchDynamoException:
    torch._dynamo.reset()
    result, ran_as = torch.compile(op)({names}), 'eager'"""
_GRADIENTS = """leaves = [leaf.requires_grad_() for leaf in [{leaves}]]
{call}
weights = {{{weights}}}
total = sum((outputs[position] * outputs[position].new_tensor(weights[position])).sum() for position in weights)
gradients = torch.autograd.grad(total, leaves, allow_unused=True)
outputs += [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(leaves, gradients)]"""


def _loading_lines(origin: Origin) -> list[str]:
    """They define ``own``, the names in a user's file of probes, where there may be no optdoctor."""
    head = [
        "import importlib, runpy, sys, types",
        'sys.modules["doctor"] = types.SimpleNamespace(Op=lambda *_, **__: 0)',
    ]
    if origin.module:
        return [*head, f"own = vars(importlib.import_module({origin.module!r}))"]
    folder = os.path.dirname(origin.where.file) or "."
    return [*head, f"sys.path.insert(0, {folder!r})", f"own = runpy.run_path({origin.where.file!r})"]


def tensor_lines(case: Case, device: str = "cpu", floats: str | None = None) -> str:
    wanted = case.tensor_dtypes(floats)
    lines = [f'{name} = torch.tensor(inputs["{name}"]).to("{device}", torch.{wanted[name]})' for name in case.inputs]
    if case.is_strided:
        lines += [f"{name} = torch.stack([{name}, torch.zeros_like({name})], -1)[..., 0]" for name in case.feeds]
    if (origin := case.op.origin) and origin.is_needed:
        taken = [f"{name} = own[{name!r}]" for name in origin.names]
        lines = [*_loading_lines(origin), *taken, *lines]
    return "".join(f"{line}\n" for line in lines)


def module_lines(case: Case, floats: str | None = None) -> str:
    """Defines ``module`` and ``examples``."""
    fed = ", ".join(case.feeds)
    return (
        f"{IMPORTS}\n{tensor_lines(case, floats=floats)}\n"
        f"class Op(torch.nn.Module):\n    def forward(self, {fed}):\n        return {case.torch}\n\n"
        f'examples = ({fed},)\nif hasattr(torch.jit, "trace"):\n'
        "    module = torch.jit.trace(Op().eval(), examples, check_trace=False)\n"
        "else:\n    module = torch.export.export(Op().eval(), examples).run_decompositions({})\n"
    )


def _quantizing_lines(case: Case) -> str:
    lines = [
        "import torch.ao.nn.quantized.functional as QF",
        f"scale, zero = {quantization_step(case.expected[0])}, 128",
    ]
    for name, values in case.inputs.items():
        if name in case.feeds:
            lines.append(f"{name} = torch.quantize_per_tensor({name}, {quantization_step(values)}, 128, torch.quint8)")
        elif values.ndim > 1:
            step = quantization_step(values, WEIGHT_LEVELS)
            lines.append(f"{name} = torch.quantize_per_tensor({name}, {step}, 0, torch.qint8)")
    return "\n".join([*lines, f"result = {case.op.torch_int8}.dequantize()"])


def _call_lines(case: Case, device: str) -> str:
    if case.quantized:
        return _quantizing_lines(case)
    if case.mode == AUTOCAST:
        return _AUTOCAST.format(device=device, dtype=case.dtype, expression=case.torch)
    if case.mode == COMPILE:
        return _COMPILE.format(names=", ".join(case.inputs), expression=case.torch)
    return f"result = {case.torch}"


def script(case: Case, device: str) -> str:
    call = f"{_call_lines(case, device)}\noutputs = [result] if torch.is_tensor(result) else list(result)"
    if case.mode in TRAINING and case.differentiated:
        weights = ", ".join(f"{position}: {literal(values)}" for position, values in case.cotangents.items())
        call = _GRADIENTS.format(leaves=", ".join(case.differentiated), call=call, weights=weights)
    results = (
        "outputs = [(one.cpu().double() if one.is_floating_point() else one.cpu()).detach().numpy() for one in outputs]"
    )
    return around(f"{IMPORTS}\n{tensor_lines(case, device)}{call}\n{results}", case, device, case.inputs)
