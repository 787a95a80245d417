"""Whether the program would catch an error itself, read from the source of the frames that it would pass.

Such an error is no fault, and must reach its handler: scripts try an op to learn whether it works.
"""

from __future__ import annotations

import ast
import builtins
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any

from probes.api.wire import ROOT
from probes.runtime import user_code

#: They catch every error, to raise or report it somewhere else.
_CARRIERS = (
    *("concurrent.futures", "threading", "multiprocessing", "asyncio", "_pytest", "pluggy", "unittest", "hydra"),
    *("torch.utils.data._utils.worker", "torch.nn.parallel.parallel_apply", "torch.multiprocessing", "IPython"),
)
_EXITS = ("exit", "_exit", "quit", "abort")
_EXPECTS_AN_ERROR = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


@lru_cache(maxsize=None)
def _tree_of(file: str) -> ast.Module | None:
    command = getattr(sys, "orig_argv", [])
    is_typed = file == "<string>" and "-c" in command[:-1]
    with suppress(SyntaxError, ValueError):
        return ast.parse(command[command.index("-c") + 1] if is_typed else "".join(linecache.getlines(file)))
    return None


def _spans(nodes: Sequence[Any], line: int) -> bool:
    return bool(nodes) and nodes[0].lineno <= line <= nodes[-1].end_lineno


def _around(node: ast.AST, line: int) -> Iterator[Any]:
    """The nodes whose body holds the line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or _spans([child], line):
            body = getattr(child, "body", None)
            if isinstance(body, list) and _spans(body, line):
                yield child
            yield from _around(child, line)


@lru_cache(maxsize=None)
def _guards_of(file: str, line: int) -> list[Any]:
    """The ``try`` and ``with`` statements around the line in its own function, innermost first."""
    guards: list[Any] = []
    for node in _around(tree, line) if (tree := _tree_of(file)) else ():
        if isinstance(node, _SCOPES):
            guards = []
        elif hasattr(node, "handlers") or isinstance(node, ast.With):
            guards.insert(0, node)
    return guards


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """Of names and their attributes, so that none of the program's calls is made."""
    if isinstance(node, ast.Starred):
        return _value_of(node.value, frame)
    if isinstance(node, ast.Tuple):
        return tuple(_value_of(part, frame) for part in node.elts)
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, frame), node.attr)
    if not isinstance(node, ast.Name):
        raise KeyError(type(node).__name__)
    is_local = node.id in (*frame.f_code.co_varnames, *frame.f_code.co_freevars)
    return frame.f_locals[node.id] if is_local else {**vars(builtins), **frame.f_globals}[node.id]


def _matches(kind: ast.expr | None, frame: FrameType, error: BaseException) -> bool:
    try:
        return kind is None or isinstance(error, _value_of(kind, frame))
    except (KeyError, AttributeError, TypeError):
        return True


def _name_called(node: Any) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _truth_of(test: ast.expr, error: BaseException) -> bool | None:
    """Known only for ``"out of memory" in str(error)`` and its kin."""
    if isinstance(test, ast.BoolOp):
        parts, decisive = [_truth_of(part, error) for part in test.values], isinstance(test.op, ast.Or)
        if decisive in parts:
            return decisive
        return None if None in parts else not decisive
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.In, ast.NotIn))):
        return None
    words, called = getattr(test.left, "value", None), _name_called(test.comparators[0])
    if not isinstance(words, str) or called not in ("str", "repr", "lower"):
        return None
    return (words in (str(error).lower() if called == "lower" else str(error))) == isinstance(test.ops[0], ast.In)


def _gives_up(body: Sequence[ast.stmt], error: BaseException) -> bool | None:
    """True if it surely raises or exits, False if it may go on elsewhere, and None if it may reach its end."""
    for statement in body:
        if isinstance(statement, ast.Raise) or _name_called(getattr(statement, "value", None)) in _EXITS:
            return True
        if isinstance(statement, (ast.Return, ast.Continue, ast.Break)):
            return False
        if isinstance(statement, ast.If):
            truth = _truth_of(statement.test, error)
            branches = {True: [statement.body], False: [statement.orelse], None: [statement.body, statement.orelse]}[
                truth
            ]
            ends = [_gives_up(branch, error) for branch in branches]
            if False in ends or all(ends):
                return all(ends)
    return None


def _raised_instead(handler: Any, frame: FrameType, error: BaseException) -> BaseException:
    """A handler may end by raising an error of another kind."""
    raised: Any = getattr(handler.body[-1], "exc", None)
    with suppress(KeyError, AttributeError, TypeError):
        kind = _value_of(getattr(raised, "func", raised), frame)
        if issubclass(kind, BaseException):
            return kind.__new__(kind, *error.args)
    return error


def _passed_on(guard: Any, frame: FrameType, error: BaseException) -> BaseException | None:
    """The error that leaves a ``try`` or a ``with`` statement, if one does."""
    if isinstance(guard, ast.With):
        calls: list[Any] = [
            one.context_expr for one in guard.items if _name_called(one.context_expr) in _EXPECTS_AN_ERROR
        ]
        return None if any(_matches(kind, frame, error) for call in calls for kind in call.args) else error
    handler = next((one for one in guard.handlers if _matches(one.type, frame, error)), None)
    if handler is None:
        return error
    return _raised_instead(handler, frame, error) if _gives_up(handler.body, error) else None


def is_caught(error: BaseException) -> bool:
    """For an error that is about to leave the caller."""
    for frame, line in user_code.stack_from(sys._getframe(1)):
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(tuple(f"{name}." for name in _CARRIERS)):
            return False
        if module.startswith(f"{ROOT}.") or frame.f_code.co_name == "<lambda>":  # it may run far from its line
            continue
        for guard in _guards_of(frame.f_code.co_filename, line):
            if (passed_on := _passed_on(guard, frame, error)) is None:
                return True
            error = passed_on
    return False
