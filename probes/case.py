"""An op made concrete for one cell: its input values, its expression and the right answer."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from probes import dtypes, float8
from probes.modes import AUTOCAST, TRAINING, gradients
from probes.ops.record import USUAL_OPSET, Input, Op

REWRITE = "rewrite"
_FLOAT8_OPSET = 21
_random = np.random.RandomState()


def round_to(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round to a dtype. numpy has no bfloat16, so float32 carries those values."""
    if dtype in dtypes.FLOAT8:
        return float8.rounded(np.asarray(values), dtype)
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.array(values, dtype=np.float32).view(np.uint32)
    nearest_even = bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))
    return np.asarray(nearest_even & np.uint32(0xFFFF0000)).view(np.float32)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """The values of these 16-bit patterns, as float32."""
    return np.asarray(bits.astype(np.uint32) << 16, np.uint32).view(np.float32)


def _draw(spec: Input, dtype: str) -> np.ndarray:
    if spec.values is not None:
        return round_to(np.array(spec.values), dtype)
    if dtype in (*dtypes.FLOATS, *dtypes.FLOAT8):
        return round_to(_random.uniform(spec.low, spec.high, spec.shape), dtype)
    if dtype == "bool":
        return np.asarray(_random.randint(0, 2, spec.shape)).astype(bool)
    # A range that was written for floats is doubled, so that it holds enough integers.
    low, high = (spec.low, spec.high) if spec.dtype else (2 * spec.low, 2 * spec.high)
    low = max(low, 0) if dtype == "uint8" else low
    return np.asarray(_random.randint(int(low), int(high) + 1, spec.shape)).astype(dtype)


def widen(values: object) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"a reference gives an array of real numbers or a tuple of them, and gave {values!r:.60}")
    return array.astype({"f": np.float64, "b": np.bool_}.get(array.dtype.kind, np.int64))


class Case:
    """Inputs are rounded to the dtype before the reference sees them, so only the op's error counts."""

    def __init__(self, op: Op, dtype: str, variant: str = "", quantized: bool = False, mode: str = "") -> None:
        self.op = op
        self.variant = variant
        self.mode = mode
        #: For one of the cases of ``--mode edges``: how it differs from the usual one.
        self.title = ""
        self.is_strided = False
        #: Inputs and result are float32, and the op between them computes in 8 bits.
        self.quantized = quantized
        self.asked = dtype
        self.dtype = "float32" if quantized or dtype == "int4" else dtype
        form = op.rewrite if variant == REWRITE and op.rewrite else op
        self.torch = form.torch
        self.onnx = form.onnx
        self.opset = op.opset if form is op else USUAL_OPSET
        self.opset = max(self.opset, _FLOAT8_OPSET) if dtype in dtypes.FLOAT8 else self.opset
        self.input_dtypes = self.dtypes_with(None)
        _random.seed(zlib.crc32(op.name.encode()))
        self.inputs = {name: _draw(spec, self.input_dtypes[name]) for name, spec in op.inputs.items()}

    def dtypes_with(self, floats: str | None) -> dict[str, str]:
        """The inputs' dtypes, with ``floats`` in place of the cell's own if it is given."""
        return {name: spec.dtype or floats or self.dtype for name, spec in self.op.inputs.items()}

    def tensor_dtypes(self, floats: str | None) -> dict[str, str]:
        """Those that torch gets. Under autocast the weights stay in float32."""
        weights = self.dtypes_with("float32" if self.mode == AUTOCAST else floats)
        return {name: own if name in self.feeds else weights[name] for name, own in self.dtypes_with(floats).items()}

    @cached_property
    def feeds(self) -> dict[str, np.ndarray]:
        feeds = {name: values for name, values in self.inputs.items() if not self.op.inputs[name].weight}
        if self.is_strided:
            return {name: np.stack([values, np.zeros_like(values)], -1)[..., 0] for name, values in feeds.items()}
        return feeds

    def reference(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = self.op.reference(*(values.copy() for values in inputs))
        return [widen(part) for part in (result if isinstance(result, tuple) else (result,))]

    @cached_property
    def outputs(self) -> list[np.ndarray]:
        return self.reference([widen(values) for values in self.inputs.values()])

    @cached_property
    def cotangents(self) -> dict[int, np.ndarray]:
        return gradients.cotangents(self.outputs)

    @cached_property
    def differentiated(self) -> list[str]:
        """The inputs that get a gradient in the modes that train."""
        floats = [name for name, dtype in self.input_dtypes.items() if dtype in dtypes.FLOATS]
        named = floats if self.op.gradients is None else self.op.gradients
        return [name for name in floats if name in named] if self.cotangents else []

    @property
    def _trained(self) -> list[str]:
        return self.differentiated if self.mode in TRAINING else []

    @cached_property
    def expected(self) -> list[np.ndarray]:
        """The outputs, and after them any gradients."""
        inputs, names = [widen(values) for values in self.inputs.values()], list(self.inputs)
        found = (gradients.gradient(self.reference, inputs, names.index(name)) for name in self._trained)
        return [*self.outputs, *found]

    @property
    def result_names(self) -> list[str]:
        """For each of ``expected``."""
        return [*("the result" for _ in self.outputs), *(f"the gradient of {name}" for name in self._trained)]

    @property
    def tolerance(self) -> float:
        if self.quantized:
            return dtypes.QUANTIZED_TOLERANCE
        # An op on integers may still give floats (dequantize), and those are float32.
        own = dtypes.TOLERANCE.get(self.asked, dtypes.TOLERANCE["float32"])
        return max(own, gradients.TOLERANCE) if self.mode in TRAINING else own


def quantization_step(values: np.ndarray, levels: int = 127) -> float:
    """The scale that fits ``values`` into plus and minus ``levels`` steps."""
    return float(np.float32(np.abs(values).max() / levels))


#: Weights get 7 bits, as in the quantizers' own advice: without VNNI, x86 saturates on 8.
#: The int8_saturation scenario tells whether this machine does.
WEIGHT_LEVELS = 63
