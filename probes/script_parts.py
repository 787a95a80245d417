"""The parts that every reproducer has: the values, and the verdict."""

from __future__ import annotations

import numpy as np

from probes import dtypes
from probes.case import Case
from probes.compare import FILLER
from probes.onnx_graph.expression import build

_STRIDED = "inputs = {name: np.stack([one, np.zeros_like(one)], -1)[..., 0] for name, one in inputs.items()}\n"
_VERDICT = """
error = 0.0
for got, want in zip(outputs, expected):
    got = np.asarray(got)
    if got.shape != want.shape and not got.size == want.size == 1:
        raise SystemExit(f"wrong: shape {{got.shape}}, expected {{want.shape}}")
    if want.dtype.kind == "f":
        known = ~np.isnan(want.ravel())  # a gradient has no reference at a kink
        got, want = (values.astype(np.float64).ravel()[known] for values in (got, want))
        peak = abs(want).max(initial=0)
        usual = abs(want)[abs(want) < peak]  # without a mask's filler, if there is one
        usual = usual if usual.any() and peak >= {filler} * max(usual.max(), 1) else abs(want)
        typical = usual.max() * np.sqrt(np.mean((usual / usual.max()) ** 2)) if usual.any() else 1
        error = np.maximum(error, np.max(abs(got - want) / (abs(want) + typical), initial=0))
    elif not all(abs(ours - true) <= {steps} for ours, true in zip(got.ravel().tolist(), want.ravel().tolist())):
        raise SystemExit(f"wrong: got {{got.tolist()}}, expected {{want.tolist()}}")
{coarser}if not error <= {tolerance}:
    raise SystemExit(f"wrong: the relative error is {{error:.2g}}")
print(f"emulated: ran as {{ran_as}}" if ran_as else f"ok: the relative error is {{error:.2g}}")
"""


def literal(values: np.ndarray) -> str:
    items = ", ".join(str(value) for value in values.ravel())
    items = items.replace("nan", "np.nan").replace("inf", "np.inf")
    return f'np.array([{items}], "{values.dtype.name}").reshape({values.shape})'


def _verdict(case: Case, device: str) -> str:
    """The rule of ``cell.judge``."""
    hidden = {"float64": "float32", "float32": "tfloat32" if device in ("cuda", "tensorrt") else ""}.get(case.asked)
    coarser = f'if error > {case.tolerance}:\n    ran_as = ran_as or "{hidden}"\n' if hidden else ""
    return _VERDICT.format(
        filler=FILLER,
        steps=case.op.steps,
        coarser=coarser,
        tolerance=dtypes.TOLERANCE[hidden] if hidden else case.tolerance,
    )


def around(body: str, case: Case, device: str, inputs: dict[str, np.ndarray]) -> str:
    """``body`` turns ``inputs`` into ``outputs``, and sets ``ran_as`` if the op was emulated."""
    given = "".join(f'    "{name}": {literal(values)},\n' for name, values in inputs.items())
    wanted = "".join(f"    {literal(values)},\n" for values in case.expected)
    strided = _STRIDED if case.is_strided else ""
    return (
        f"import numpy as np\n\ninputs = {{\n{given}}}\n{strided}# From numpy, in float64.\nexpected = [\n{wanted}]\n"
        f"ran_as = None\n\n{body.strip()}\n{_verdict(case, device)}"
    )


def model_lines(case: Case, opset: int = 0) -> str:
    """Defines ``model``. It is given as bytes, because the stack may have no ``onnx`` package."""
    form = "quantized (QDQ) " if case.quantized or case.asked == "int4" else ""
    return (
        f"# The {form}ONNX model, at opset {max(opset, case.opset)}: {case.onnx}\n"
        f'model = bytes.fromhex("{build(case, opset).hex()}")'
    )
