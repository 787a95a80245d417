"""Run again, in another dtype or on another device, an op that torch refused."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from probes import dtypes

Convert = Callable[[Any], Any]
#: What torch raises when it refuses an op.
HALVES = (torch.float16, torch.bfloat16)
REFUSALS = (RuntimeError, TypeError)
#: Functions that compute nothing, so that a wider run would mean something else.
NO_OPS = ("numpy", "__array__", "__dlpack__", "tolist", "item", "to", "type", "view", "__set__", "__get__")

_NO_DTYPE = re.compile(r"not (implemented|supported) for '?(?:torch\.|c10::)?(\w+)|[Uu]nsupported dtype|Low precision")
_NO_DEVICE = re.compile(
    r"Could not run '.*' with arguments from the|not (currently |yet )?(implemented|supported) (for|on) (the )?"
    r"'?(MPS|XPU|CUDA)|DispatchStub: missing kernel",
    re.IGNORECASE,
)
_ABOUT_DTYPES = re.compile(r"half|float|dtype|precision", re.IGNORECASE)
_ABOUT_VALUES = re.compile(r"overflow|out of (bounds|range)")
_PRODUCTS = re.compile(r"(linear|matmul_*|mm_?|mv|dot|einsum)$|^_?conv")
_SMALL_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")


def name_of(op: Any) -> str:
    """Of an op, a function, or a property such as ``shape``."""
    name = str(getattr(getattr(op, "overloadpacket", op), "__name__", op))
    return str(getattr(op.__self__, "__name__", name)) if name == "__get__" else name


def tensors_in(values: Any) -> list[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for part in values for tensor in tensors_in(part)] if isinstance(values, (list, tuple)) else []


def dtypes_in(values: Any) -> list[torch.dtype]:
    """Those that are asked for by name come first."""
    named = [leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, torch.dtype)]
    return named + [tensor.dtype for tensor in tensors_in(values)]


def wider(dtype: torch.dtype) -> torch.dtype:
    """For a float of fewer than 32 bits. Any other dtype stays."""
    if dtype.is_floating_point and torch.finfo(dtype).bits < 32:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def converter(dtype_for: Callable[[torch.dtype], torch.dtype], device: Any = None) -> Convert:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device or leaf.device, dtype_for(leaf.dtype))
        if isinstance(leaf, torch.device):
            return torch.device(device or leaf)
        return dtype_for(leaf) if isinstance(leaf, torch.dtype) else leaf

    return convert


def _was_written(op: Any, original: torch.Tensor, copy: torch.Tensor, version: int | None) -> bool:
    """No version moves below autograd, in inference mode, or for the running statistics of a norm."""
    if version is not None and copy._version != version:
        return True
    uncounted = version is None or "norm" in name_of(op) or getattr(getattr(op, "_schema", None), "is_mutable", False)
    if not uncounted or copy.is_meta or copy.layout != torch.strided:
        return False
    before = original.detach().to(copy)
    return before.shape != copy.shape or not bool(((before == copy) | (before.isnan() & copy.isnan())).all())


def run_converted(op: Any, args: Any, kwargs: Any, there: Convert, back: Convert = lambda leaf: leaf) -> Any:
    """What the op writes into a converted tensor goes into the original, which then stands for it in the result."""
    copies = {id(tensor): (tensor, there(tensor)) for tensor in tensors_in((args, kwargs))}
    versions = {key: None if copy.is_inference() else copy._version for key, (_, copy) in copies.items()}
    new_args, new_kwargs = tree_map(
        lambda leaf: copies[id(leaf)][1] if id(leaf) in copies else there(leaf), (args, kwargs)
    )
    result = op(*new_args, **new_kwargs)
    for key, (original, copy) in copies.items():
        if copy is not original and _was_written(op, original, copy, versions[key]):
            (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
    originals = {id(copy): original for original, copy in copies.values()}
    return tree_map(lambda leaf: originals[id(leaf)] if id(leaf) in originals else back(leaf), result)


def lacks_kernel(error: Exception) -> bool:
    """The message says so in as many words."""
    return bool(_NO_DTYPE.search(str(error)) or _NO_DEVICE.search(str(error)))


def is_mixed_product(op: Any, values: Any) -> bool:
    """A product takes one dtype, and torch may find its kernel missing before it finds that."""
    floats = {tensor.dtype for tensor in tensors_in(values) if tensor.is_floating_point()}
    return len(floats) > 1 and bool(_PRODUCTS.search(name_of(op)))


def may_lack_kernel(error: Exception, values: Any) -> bool:
    """Each op refuses in words of its own. If one narrow float is all that it got, a retry will tell."""
    found = set(dtypes_in(values))
    narrow = {dtype for dtype in found if dtype.is_floating_point or dtype.is_complex}
    narrow |= found.intersection(leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, torch.dtype))
    alone = len(narrow) == 1 and wider(next(iter(narrow))) not in narrow
    about_dtypes = _ABOUT_DTYPES.search(str(error)) and not _ABOUT_VALUES.search(str(error))
    return lacks_kernel(error) or (alone and bool(about_dtypes))


class Fallback(NamedTuple):
    """``asked`` is the dtype that was refused, and ``dtype`` the one that is tried instead."""

    asked: torch.dtype
    dtype: torch.dtype
    device: torch.device
    on_cpu: bool

    def describe(self) -> str:
        return "cpu" if self.on_cpu else dtypes.canonical(self.dtype)


def _result_dtypes(op: Any, args: Any, kwargs: Any) -> list[torch.dtype]:
    """Empty if torch cannot work them out without running the op."""
    with suppress(Exception):
        shapes_args, shapes_kwargs = tree_map(converter(lambda dtype: dtype, "meta"), (args, kwargs))
        return [tensor.dtype for tensor in tensors_in(op(*shapes_args, **shapes_kwargs))]
    return []


def _fallbacks(values: Any) -> Iterator[Fallback]:
    found = dtypes_in(values)
    places = [tensor.device for tensor in tensors_in(values)]
    places += [leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, torch.device)]
    device = next((place for place in places if place.type != "cpu"), torch.device("cpu"))
    narrow = [(dtype, wider(dtype)) for dtype in found if wider(dtype) != dtype]
    if found and len(set(found)) == 1 and dtypes.canonical(found[0]) in _SMALL_INTEGERS:
        narrow = [(found[0], torch.int64)]
    yield from (Fallback(*pair, device, False) for pair in narrow[:1])
    if found and device.type not in ("cpu", "meta"):
        yield from (Fallback(*pair, device, True) for pair in ((found[0], found[0]), *narrow[:1]))


class Retrier:
    """A complex result stays 64 bits wide, since narrower ones have next to no kernels. Its real parts go back."""

    def __init__(self) -> None:
        self._complex = WeakIdKeyDictionary()

    def _narrowed(self, leaf: Any, asked: torch.dtype) -> Any:
        if not isinstance(leaf, torch.Tensor) or wider(asked) == asked:
            return leaf
        real = torch.float16 if asked.is_complex else asked
        if leaf.dtype == torch.complex64 and not asked.is_complex:
            self._complex[leaf] = real
            return leaf
        return leaf.to({torch.float32: real, torch.complex64: asked}.get(leaf.dtype, leaf.dtype))

    def _run(self, op: Any, args: Any, kwargs: Any, fallback: Fallback) -> Any:
        whole = fallback.dtype == torch.int64 != fallback.asked
        # Among integers, only torch knows which results are values and which are indices.
        promised = iter(_result_dtypes(op, args, kwargs) if whole else ())
        stays_wide = fallback.dtype == fallback.asked or any(
            leaf is fallback.dtype for leaf in tree_flatten((args, kwargs))[0]
        )

        def dtype_for(dtype: torch.dtype) -> torch.dtype:
            return (
                fallback.dtype
                if dtype == fallback.asked
                else dtype
                if fallback.dtype == fallback.asked
                else wider(dtype)
            )

        def back(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            leaf = leaf.to(fallback.device) if fallback.on_cpu else leaf
            if whole:
                return leaf.to(next(promised, leaf.dtype))
            return leaf if stays_wide else self._narrowed(leaf, fallback.asked)

        return run_converted(op, args, kwargs, converter(dtype_for, "cpu" if fallback.on_cpu else None), back)

    def retried(self, op: Any, args: Any, kwargs: Any, error: Exception) -> tuple[Any, Fallback]:
        """Raises ``error`` if no fallback works, unless the missing kernel hid another fault of the call."""
        for fallback in _fallbacks((args, kwargs)):
            try:
                return self._run(op, args, kwargs, fallback), fallback
            except (*REFUSALS, IndexError, ValueError) as other:  # a checkpoint ends its second pass by another
                if lacks_kernel(error) and not lacks_kernel(other) and not _ABOUT_DTYPES.search(str(other)):
                    raise other from None
        raise error

    def following(self, function: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """The result of a call that may have read a complex tensor which was kept wide."""
        if not self._complex or name_of(function) in ("to", "float", "type", "__setitem__"):
            return result
        given = tensors_in((args, kwargs))
        asked = next((self._complex[tensor] for tensor in given if tensor in self._complex), None)
        if asked is None or any(result is tensor for tensor in given):
            return result
        return tree_map(lambda leaf: self._narrowed(leaf, asked), result) if tensors_in(result) else result
