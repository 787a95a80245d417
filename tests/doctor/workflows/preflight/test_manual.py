"""The manual's examples: each fails without the check, is caught by it, and passes after its fix."""

import re
import sys
from pathlib import Path

import pytest

MANUAL = (Path(__file__).resolve().parents[4] / "docs" / "preflight.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^### ([^\n]+)\n.*?```python\n(.*?)```", MANUAL, re.MULTILINE | re.DOTALL))
#: What each prints in turn.
EXPECTED = {
    "Half precision on the CPU": (
        "not implemented for 'Half'",
        "no kernel for",
        "doctor.fallbacks()",
        "Fixed: torch.float16",
    ),
    "Exporting a half model": ("not implemented for 'Half'", "no kernel for", "Export it in float32", "Fixed: True"),
    "NNCF after mixed precision": (
        "Error",
        "forward is replaced",
        "The control",
        "del model.forward",
        "Fixed: True",
    ),
    "An op that only CUDA has": ("NhwcConv", "nhwc_conv", "(checked)", "Fixed: [1, 6, 6, 4]"),
    "A wrapper that hides what the transform needs": (
        "no attribute '_change_layout'",
        "Tiler lacks _change_layout and resize",
        "tiler.resize = tiler.model.resize",
        "Fixed: True",
    ),
    "An op that Core ML's converter lacks": (
        "not implemented",
        "lacks aten::special_erfc",
        "Express the op",
        "Fixed: MLModel",
    ),
}
#: One process for all, since the imports take longer than the examples. NNCF 2 patches torch, so it comes last.
RUNNER = """
import sys
from probes.runtime.loading import send_nothing
send_nothing()
sys.modules["openvino_telemetry"] = None
for title, code in sorted({examples!r}.items(), key=lambda item: "nncf" in item[1]):
    print("###", title, flush=True)
    exec(compile(code, title, "exec"), {{"__name__": "__main__"}})
"""


@pytest.mark.parametrize("name", ["current", "2023"])
def test_the_examples(name, script, stack, tmp_path):
    assert EXAMPLES.keys() == EXPECTED.keys()
    python = sys.executable if name == "current" else stack(name)
    # With no compiler, NNCF uses plain torch and does not build its extension for a minute.
    printed = script(python, RUNNER.format(examples=EXAMPLES), CXX="absent", TORCH_EXTENSIONS_DIR=str(tmp_path))
    outputs = dict(part.split("\n", 1) for part in printed.split("### ")[1:])
    for title, steps in EXPECTED.items():
        assert re.search(".*".join(map(re.escape, ("Fails:", *steps))), " ".join(outputs[title].split())), outputs[
            title
        ]
