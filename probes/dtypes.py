"""Dtype names, and what belongs to each: its tolerance and the dtypes that hold all its values."""

FLOATS = ("float64", "float32", "float16", "bfloat16")
HALVES = ("float16", "bfloat16")
FLOAT16_MAX = 65504.0
WIDE_INTS = ("int64", "int32")
SIGNED = (*WIDE_INTS, "int8")
INTS = (*SIGNED, "uint8")
NUMBERS = (*FLOATS, *INTS)
ALL = (*NUMBERS, "bool")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
#: Few ops have cells in these, and they run only when they are named.
LOW_PRECISION = (*FLOAT8, "int4")
KNOWN = (*ALL, *LOW_PRECISION)

ALIASES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16",), "bfloat16"),
    **dict.fromkeys(("i64", "long"), "int64"),
    **dict.fromkeys(("i32", "int"), "int32"),
    **dict.fromkeys(("i8", "qint8"), "int8"),
    **dict.fromkeys(("u8", "quint8", "byte"), "uint8"),
    **dict.fromkeys(("boolean", "bool_"), "bool"),
    **dict.fromkeys(("fp8", "float8", "e4m3", "float8e4m3fn"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "float8e5m2"), "float8_e5m2"),
}

#: The largest error (see ``compare.error_of``) that counts as right. A 16-bit float gets about
#: eight of its rounding steps, which leaves room for an op of several steps. Integers are exact.
TOLERANCE = {"float64": 1e-10, "float32": 5e-5, "tfloat32": 8e-3, "float16": 8e-3, "bfloat16": 6e-2}
#: An 8-bit float gets under two steps, since more would let anything pass. int4 kernels compute in 16 or 8 bits.
TOLERANCE.update({"float8_e4m3fn": 1e-1, "float8_e5m2": 2e-1, "int4": 6e-2})

#: For a float op that was quantized to 8 bits: inputs, weights and result are each rounded once.
QUANTIZED_TOLERANCE = 1e-1

#: Dtypes that hold every value of the key, narrowest first.
WIDER = {
    "float32": ("float64",),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "int32": ("int64", "float64"),
    "int8": ("int32", "int64", "float32"),
    "uint8": ("int32", "int64", "float32"),
    **dict.fromkeys(FLOAT8, ("bfloat16", "float32")),
    "int4": ("int8", "float32"),
    "bool": ("uint8", "int32", "int64", "float32"),
}


def canonical(dtype: object) -> str:
    """Spell ``"FP16"``, ``torch.half`` or ``np.float16`` as ``"float16"``; keep unknown names."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = name.strip().lower().rpartition(".")[2]
    return ALIASES.get(name, name)
