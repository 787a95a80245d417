"""Core ML: convert from torch anywhere, and predict on macOS."""

from probes.backends.spec import Spec

SPEC = Spec(
    name="coreml",
    title="Core ML",
    module="coremltools",
    distributions=("coremltools",),
    devices=("cpu",),
    dtypes=("float32", "float16", "int32", "int8", "bool"),
    routes=("torch",),
    variables=("COREML",),
    import_seconds={"torch": 1.3, "coremltools": 1.5},
    cell_seconds=0.025,
    process="torch",
    opens=("coreml",),
    offers=("convert",),
    needs=("torch",),
    only_quantized=True,
    hidden_at_import=("sklearn", "xgboost", "tensorflow", "transformers", "torchaudio"),
)


def stored_type(kind: str) -> str:
    """The dtype in which a model takes an input of this numpy kind."""
    return {"f": "float32", "b": "bool"}.get(kind, "int32")


def fed_type(kind: str) -> str:
    """The dtype in which it must be given: the converter makes a boolean input a float one."""
    return "int32" if kind in "iu" else "float32"
