"""An NNCF cell as a script."""

from probes.backends.openvino.script import IMPORTS, read_lines, run_lines
from probes.case import Case
from probes.ops.record import INT4_BLOCK
from probes.script_parts import around

_FIX = """from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix
advanced = AdvancedQuantizationParameters(overflow_fix=OverflowFix.ENABLE)
"""


def script(case: Case, device: str, overflow_fix: bool = True) -> str:
    options = ", advanced_parameters=advanced" if overflow_fix else ""
    quantize = f"model = nncf.quantize(model, nncf.Dataset([inputs]), subset_size=1{options})\n"
    if case.asked == "int4":
        options = f"mode=nncf.CompressWeightsMode.INT4_SYM, group_size={INT4_BLOCK}, all_layers=True"
        quantize, overflow_fix = f"model = nncf.compress_weights(model, {options})\n", False
    head = f"{IMPORTS}import nncf\n{_FIX if overflow_fix else ''}\n{read_lines(Case(case.op, 'float32'))}"
    return around(f"{head}{quantize}{run_lines(case, device)}", case, device, case.feeds)
