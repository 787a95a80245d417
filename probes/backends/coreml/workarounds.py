"""Ways round the converter's gaps and bugs. They hold only while a whole model is converted, never for an op cell."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Callable
from unittest import mock

import coremltools as ct
import numpy as np
import torch

from probes.backends.torch.adapter import module_path

_ops: Any = import_module("coremltools.converters.mil.frontend.torch.ops")
_mil: Any = import_module("coremltools.converters.mil.mil")
mb, _solve = _mil.Builder, import_module("sympy").solve
#: It still hides a position from softmax, and two of them add up within float16.
_MASKED, _MEANT_AS_A_MASK = -30000.0, -1e9
_ANGLES, _BEFORE_ANGLES = ("sin", "cos"), ("mul", "real_div", "expand_dims", "reshape", "concat", "transpose", "tile")


def _solve_by_dividing(equations: Any, unknowns: Any, **options: Any) -> Any:
    """Each reshape has sympy solve for a factor of its volume, which takes half of a conversion's time."""
    rest, term = equations[0].as_independent(unknowns[0], as_Add=True)
    is_linear = term != 0 and unknowns[0].is_Symbol and not (term / unknowns[0]).has(unknowns[0])
    return [{unknowns[0]: -rest * unknowns[0] / term}] if is_linear else _solve(equations, unknowns, **options)


def translations() -> dict[str, Any]:
    registry = import_module("coremltools.converters.mil.frontend.torch.torch_op_registry")._TORCH_OPS_REGISTRY
    return getattr(registry, "name_to_func_mapping", registry)


def _new_ones(context: Any, node: Any) -> None:
    like, size, dtype = _ops._get_inputs(context, node)[:3]
    kind = _mil.types.builtin_to_string(like.dtype) if dtype is None else _ops.NUM_TO_DTYPE_STRING[dtype.val]
    size = mb.concat(values=size, axis=0) if isinstance(size, list) and size else size
    ones = 1.0 if isinstance(size, list) or size.shape == (0,) else mb.fill(shape=size, value=1.0)
    context.add(mb.cast(x=ones, dtype=kind, name=node.name))


def _bicubic(context: Any, node: Any) -> None:
    """It is linear along each axis, so torch gives its two matrices. The sizes must be fixed."""
    x, size, aligned, factors = _ops._get_inputs(context, node)[:4]
    for axis in (1, 0):
        length = int(x.shape[3])
        if size is None:
            how = {"scale_factor": (float(factors.val[axis]), 1.0)}
        else:
            how = {"size": (int(size.val[axis]), length)}
        matrix = torch.nn.functional.interpolate(
            torch.eye(length)[None, None], **how, mode="bicubic", align_corners=bool(aligned.val)
        )
        x = mb.transpose(x=mb.matmul(x=x, y=matrix[0, 0].numpy(), transpose_y=True), perm=[0, 1, 3, 2])
    context.add(mb.identity(x=x, name=node.name))


def _elementwise(function: Callable[..., Any]) -> Callable[[Any, Any], None]:
    def translate(context: Any, node: Any) -> None:
        context.add(mb.identity(x=function(*_ops._get_inputs(context, node)), name=node.name))

    return translate


def _of_masks(name: str) -> Callable[[Any, Any], None]:
    """The converter loses track of which tensors are boolean, and then refuses to combine them."""

    def translate(context: Any, node: Any) -> None:
        sides = _ops._get_inputs(context, node)
        if not any(_mil.types.is_bool(side.dtype) for side in sides):
            raise NotImplementedError(f"Core ML has no bitwise {name} of integers.")
        x, y = (mb.cast(x=side, dtype="bool") for side in sides)
        context.add(getattr(mb, f"logical_{name}")(x=x, y=y, name=node.name))

    return translate


def _group_norm(context: Any, node: Any) -> None:
    """The converter's own fails if both the batch and the picture are dynamic."""
    x, groups, weight, bias, epsilon = _ops._get_inputs(context, node)[:5]
    shape, count = mb.shape(x=x), int(groups.val)
    rows = mb.slice_by_index(x=shape, begin=[0], end=[1])
    grouped = mb.reshape(x=x, shape=mb.concat(values=[rows, [count], [x.shape[1] // count], [-1]], axis=0))
    result = mb.reshape(x=mb.instance_norm(x=grouped, epsilon=epsilon), shape=shape)
    for function, factor in ((mb.mul, weight), (mb.add, bias)):
        if factor is not None:
            result = function(x=result, y=mb.reshape(x=factor, shape=[-1, *[1] * (x.rank - 2)]))
    context.add(mb.identity(x=result, name=node.name))


def _adaptive_avg_pool2d(context: Any, node: Any) -> None:
    """The converter's own wants the batch fixed too. This one needs only windows of one size."""
    x, size = _ops._get_inputs(context, node)
    window, left = np.divmod([int(side) for side in x.shape[2:]], size.val)
    if left.any():
        raise NotImplementedError
    context.add(
        mb.avg_pool(x=x, kernel_sizes=window.tolist(), strides=window.tolist(), pad_type="valid", name=node.name)
    )


def _to_number(kind: type) -> Callable[[Any, Any], None]:
    """numpy 2.4 no longer turns an array of one value into a number, which the converter's _cast relies on."""
    return lambda context, node: context.add(mb.const(val=kind(context[node.inputs[0]].val.item()), name=node.name))


#: Each is used only if the converter has none of its own.
_MISSING = {
    "new_ones": _new_ones,
    "upsample_bicubic2d": _bicubic,
    "alias": _elementwise(lambda x: x),
    "isinf": _elementwise(lambda x: mb.equal(x=mb.abs(x=x), y=np.inf)),
    "isfinite": _elementwise(lambda x: mb.less(x=mb.abs(x=x), y=np.inf)),
    "expm1": _elementwise(lambda x: mb.sub(x=mb.exp(x=x), y=1.0)),
    "log1p": _elementwise(lambda x: mb.log(x=mb.add(x=x, y=1.0))),
    "log_sigmoid": _elementwise(lambda x: mb.mul(x=mb.softplus(x=mb.mul(x=x, y=-1.0)), y=-1.0)),
}
#: Each is used only where the converter's own fails, for the reason given.
_MENDED = {
    "int": ("in _cast on an array of one value", _to_number(int)),
    "bool": ("in _cast on an array of one value", _to_number(bool)),
    "adaptive_avg_pool2d": ("with a dynamic batch", _adaptive_avg_pool2d),
    "group_norm": ("with dynamic axes", _group_norm),
    **{key: ("on masks", _of_masks(name)) for name in ("and", "or") for key in (name, f"bitwise_{name}")},
}


class Workarounds:
    def __init__(self) -> None:
        #: What was done, and in which modules.
        self.used: dict[str, dict[str, None]] = {}
        self._scopes: dict[str, str] = {}

    def module_of(self, node: Any) -> str:
        """The module whose forward holds this node of the converter's graph."""
        return module_path(self._scopes.get(node.name, "").rpartition("__module.")[2])

    def _reading(self, own: Any, node: Any, parent: Any) -> Any:
        """The converter's own record of a node's place leaves out every list of modules."""
        read = own(node, parent)
        self._scopes[read.name] = node.scopeName()
        return read

    def _note(self, what: str, where: str = "") -> None:
        self.used.setdefault(what, {}).update(dict.fromkeys(filter(None, [where])))

    def _added(self, name: str, context: Any, node: Any) -> None:
        _MISSING[name](context, node)
        self._note(f"Gave the converter a translation for {name}", self.module_of(node))

    def _translate(self, name: str, own: Any, context: Any, node: Any) -> None:
        try:
            own(context, node)
        except Exception as error:
            when, translate = _MENDED[name]
            try:
                translate(context, node)
            except Exception:
                raise error from None
            self._note(f"Replaced the converter's {name}, which fails {when}", self.module_of(node))

    def _finite_masks(self, op: Any) -> None:
        """float32's lowest value would become -inf, and 0 times that is NaN."""
        for name, given in list(op.inputs.items()):
            values = np.asarray(given.val if given.val is not None else 0)
            if values.dtype == np.float32 and (masked := np.isfinite(values) & (values <= _MEANT_AS_A_MASK)).any():
                self._note(f"Set masked positions to {_MASKED:.0f}, which float16 holds")
                op.set_inputs(**{name: mb.const(val=np.where(masked, np.float32(_MASKED), values), before_op=op)})

    def _is_angle(self, op: Any, depth: int = 4) -> bool:
        if op.op_type in _ANGLES:
            return True
        readers = op.outputs[0].child_ops if depth and op.op_type in _BEFORE_ANGLES else ()
        return any(self._is_angle(reader, depth - 1) for reader in readers)

    def in_float16(self, op: Any) -> bool:
        """Asked for each op, just before it is narrowed. A timestep of 999 in float16 is off by a quarter radian."""
        if op.op_type in ("mul", "add", "select", "fill", "fill_like", "scaled_dot_product_attention"):
            self._finite_masks(op)
        if self._is_angle(op):
            self._note("Kept sines, cosines and their angles in float32")
            return False
        return True

    def precision(self, dtype: str) -> Any:
        return ct.transform.FP16ComputePrecision(self.in_float16) if dtype == "float16" else ct.precision.FLOAT32

    def note_unfused(self, model: Any) -> None:
        """The user's own trace would have torch's fused ops for a whole attention layer, which the converter lacks."""
        for name, part in model.named_modules() if hasattr(torch.backends, "mha") else ():
            if isinstance(part, torch.nn.MultiheadAttention):
                self._note("Traced attention without torch's fused fast path", module_path(name))

    @contextmanager
    def applied(self) -> Iterator[None]:
        known = translations()
        added = {name: partial(self._added, name) for name in _MISSING if name not in known}
        mended = {name: partial(self._translate, name, known[name]) for name in _MENDED if name in known}
        reader = import_module("coremltools.converters.mil.frontend.torch.internal_graph").InternalTorchIRNode
        with ExitStack() as patches:
            patches.enter_context(mock.patch.dict(known, {**added, **mended}))
            patches.enter_context(mock.patch("sympy.solve", _solve_by_dividing))
            if own := getattr(reader, "from_torchscript_node", None):
                patches.enter_context(mock.patch.object(reader, "from_torchscript_node", partial(self._reading, own)))
            yield
