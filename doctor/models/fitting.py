"""Hold one call against the inputs that a model declares."""

from collections.abc import Mapping, Sequence

import numpy as np

from matrix.errors import UsageError, suggestion
from probes.api.models import TensorSpec
from probes.onnx_graph.types import NUMPY


def _in_dtype(values: np.ndarray, spec: TensorSpec) -> np.ndarray | None:
    """Floats are rounded to the model's precision, and integers change width if none loses its value."""
    if spec.dtype not in (*NUMPY, "bfloat16"):
        return None if spec.dtype == "string" and values.dtype.kind not in "US" else values
    wanted = np.dtype("float32" if spec.dtype == "bfloat16" else spec.dtype)
    if values.dtype == wanted or values.dtype.kind == wanted.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(wanted, copy=False)
    whole = values.dtype.kind in "iub" and wanted.kind in "iub"
    return values.astype(wanted) if whole and np.array_equal(values.astype(wanted), values) else None


def fitted(call: Mapping[str, np.ndarray], inputs: Sequence[TensorSpec], origin: str) -> dict[str, np.ndarray]:
    """The call in the model's dtypes. If it does not fit, the error names it by ``origin``."""
    by_name = {spec.name: spec for spec in inputs}
    takes = "It takes: " + "; ".join(f"{spec.name} {spec.describe()}" for spec in inputs if not spec.optional) + "."
    if unknown := [name for name in call if name not in by_name]:
        hint = suggestion(unknown[0], by_name, takes)
        raise UsageError(f"{origin} has '{unknown[0]}', which is no input of the model. {hint}")
    if lacking := [spec.name for spec in inputs if spec.name not in call and not spec.optional]:
        raise UsageError(f"{origin} lacks the model's input '{lacking[0]}'. {takes}")
    result = {}
    for name, values in call.items():
        converted = _in_dtype(values, by_name[name])
        if converted is None or not by_name[name].fits(values.shape):
            raise UsageError(
                f"{origin}: '{name}' is {values.dtype} {list(values.shape)}, "
                f"and the model takes {by_name[name].describe()}."
            )
        result[name] = converted
    return result
