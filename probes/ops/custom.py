"""``doctor.Op``, and the files and packages that list such ops in ``OPS``."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

import numpy as np

from probes import dtypes as known_dtypes
from probes.api.errors import refusal
from probes.onnx_graph.expression import op_types
from probes.ops import record
from probes.plugins import Source, make_importable, mistake
from probes.runtime import user_code


def _free_names(expression: str, form: str) -> set[str]:
    if not isinstance(expression, str):
        raise TypeError(f"{form} is an expression in a string, not a {type(expression).__name__}")
    try:
        tree = ast.parse(expression, mode="eval")
    except SyntaxError as error:
        raise ValueError(f"{form}={expression!r} is no Python expression: {error.msg}") from None
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return {node.id for node in names} - bound - set(vars(builtins))


def _arrays(inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not (isinstance(inputs, Mapping) and inputs):
        raise TypeError('inputs is a dict of arrays by name, as in {"x": array}')
    arrays = {name: np.array(values) for name, values in inputs.items()}
    for name, values in arrays.items():
        if not str(name).isidentifier():
            raise ValueError(f"the expressions could not name the input {name!r}")
        if values.dtype.name not in known_dtypes.ALL or not values.size:
            raise TypeError(f"the input '{name}' must hold values in one of: {', '.join(known_dtypes.ALL)}")
    return arrays


def _among(names: Iterable[Any], known: Iterable[Any], what: str) -> tuple[Any, ...]:
    given = (names,) if isinstance(names, str) else tuple(names)
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{what} has {unknown[0]!r}, which is not one of: {', '.join(map(str, known))}")
    return given


class Op(record.Op):
    """An op of your own, for the list ``OPS`` in a file of probes.

    ``inputs`` has an array for each name. Floats take each cell's dtype, and the others keep their own, unless no
    input is a float. ``reference`` is the op in numpy: it takes the inputs in order, floats as float64.
    ``torch`` and ``onnx`` are expressions over the inputs' names, and one of them is enough.
    ``weights`` names the inputs that are constants of a model, and ``gradients`` those that get one, if not all do.
    ``--mode edges`` resizes the first input's ``free_axes``, and makes its values large if it ``takes_large_values``.
    """

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, Any],
        reference: Callable[..., Any],
        torch: str | None = None,
        onnx: str | None = None,
        *,
        dtypes: Iterable[Any] | None = None,
        opset: int = record.USUAL_OPSET,
        weights: Iterable[str] = (),
        gradients: Iterable[str] | None = None,
        free_axes: Iterable[int] = (0, -1),
        takes_large_values: bool = True,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
            raise ValueError(f"an op's name is in lower-case letters, digits and underscores, and {name!r} is not")
        if not callable(reference):
            raise TypeError(f"reference is a function of numpy arrays, not a {type(reference).__name__}")
        if not (torch or onnx):
            raise ValueError(f"{name} needs an expression for torch, for onnx, or for both")
        arrays, caller = _arrays(inputs), sys._getframe(1)
        constants = _among(weights, arrays, "weights")
        if set(constants) == set(arrays):
            raise ValueError("at least one input must be no weight")
        floats = [key for key, values in arrays.items() if values.dtype.kind == "f"]
        first_dtype = next(iter(arrays.values())).dtype
        in_cell_dtype = floats or [key for key, values in arrays.items() if values.dtype == first_dtype]
        asked = (known_dtypes.FLOATS if floats else [first_dtype]) if dtypes is None else dtypes
        spelled = map(known_dtypes.canonical, [asked] if isinstance(asked, str) else asked)
        own_names = _free_names(torch, "torch") - {*arrays, "torch", "F"} if torch else set()
        unknown = own_names - set(caller.f_globals)
        if onnx:
            unknown |= _free_names(onnx, "onnx") - {*arrays, "ms", "const", *(node for _, node in op_types(onnx))}
        if unknown:
            raise ValueError(f"an expression of {name} uses '{min(unknown)}', which is no input")
        where = user_code.source_line(caller.f_code.co_filename, caller.f_lineno)
        needs_its_file = own_names or "torch.ops." in (torch or "")
        module = caller.f_globals["__name__"] if caller.f_globals.get("__package__") else ""
        super().__init__(
            name,
            {
                key: record.given(values, None if key in in_cell_dtype else values.dtype.name, key in constants)
                for key, values in arrays.items()
            },
            reference,
            torch,
            onnx,
            _among(spelled, (*known_dtypes.ALL, *known_dtypes.FLOAT8), "dtypes"),
            int(opset),
            gradients=None if gradients is None else _among(gradients, floats, "gradients"),
            free_axes=_among(free_axes, (0, -1), "free_axes"),
            takes_large_values=takes_large_values,
            origin=record.Origin(
                where, {key: caller.f_globals[key] for key in own_names}, bool(needs_its_file), module
            ),
        )


def _imported(source: Source) -> ModuleType:
    """The interpreter may have no optdoctor, so ``import doctor`` gives a stand-in with the one name."""
    stand_in, real = ModuleType("doctor"), sys.modules.get("doctor")
    vars(stand_in).update(Op=Op)
    sys.modules["doctor"] = real or stand_in
    np.random.seed(0)  # so that every worker draws the same inputs
    try:
        if not source.folder:
            return user_code.module_from_file(source.name)
        make_importable(source)
        return import_module(source.name)
    finally:
        if not real:
            del sys.modules["doctor"]


@lru_cache(maxsize=None)
def load(source: Source) -> dict[str, record.Op]:
    """Raises ``BackendError`` for a mistake, with its file and line."""
    try:
        module = _imported(source)
    except (Exception, SystemExit) as error:
        raise refusal(mistake(error, source.name)) from None
    ops = getattr(module, source.attribute, None)
    if not (isinstance(ops, (list, tuple)) and ops and all(isinstance(op, Op) for op in ops)):
        file = user_code.source_line(str(module.__file__), 0).file
        raise refusal(f"{file} must set {source.attribute} to a list of doctor.Op")
    found: dict[str, Op] = {}
    for op in ops:
        if found.setdefault(op.name, op) is not op:
            raise refusal(f"{op.place}: there is an op called '{op.name}' already, at {found[op.name].place}")
    return {name: record.Op(**vars(op)) for name, op in found.items()}  # as plain records, which can be replaced
