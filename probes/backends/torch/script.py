"""A torch cell as a script."""

from __future__ import annotations

from probes.case import WEIGHT_LEVELS, Case, quantization_step
from probes.script_parts import around

IMPORTS = "import torch\nimport torch.nn.functional as F\n"


def tensor_lines(case: Case, device: str = "cpu", floats: str | None = None) -> str:
    wanted = case.dtypes_with(floats)
    return "".join(
        f'{name} = torch.tensor(inputs["{name}"]).to("{device}", torch.{wanted[name]})\n' for name in case.inputs
    )


def module_lines(case: Case, floats: str | None = None) -> str:
    """Defines ``module`` and ``examples``."""
    fed = ", ".join(case.feeds)
    return (
        f"{IMPORTS}\n{tensor_lines(case, floats=floats)}\n"
        f"class Op(torch.nn.Module):\n    def forward(self, {fed}):\n        return {case.torch}\n\n"
        f"examples = ({fed},)\nmodule = torch.jit.trace(Op().eval(), examples, check_trace=False)\n"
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


def script(case: Case, device: str) -> str:
    call = _quantizing_lines(case) if case.quantized else f"result = {case.torch}"
    results = "outputs = [part.cpu().double().numpy() for part in ([result] if torch.is_tensor(result) else result)]"
    return around(f"{IMPORTS}\n{tensor_lines(case, device)}{call}\n{results}", case, device, case.inputs)
