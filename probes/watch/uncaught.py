"""Report the errors that end the program, one of its threads or one of its processes."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Callable

from probes.api.errors import message_of
from probes.api.wire import ROOT
from probes.runtime import user_code
from probes.watch import events
from probes.watch.program import Program

#: Attributes of an error: what the call that raised it was given, and that a finding already tells its cause.
SEEN, TOLD = "optdoctor_seen", "optdoctor_told"
_ABOUT_CHILDREN = ("CalledProcessError", "ChildFailedError", "ProcessRaisedException", "ProcessExitedException")


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    passed = set()
    while error is not None and id(error) not in passed:
        passed.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _without_our_frames(error: BaseException) -> TracebackType | None:
    for one in _chain_of(error):
        steps, step = [], one.__traceback__
        while step:
            if user_code.package_of(step.tb_frame) != ROOT:
                steps.append(step)
            step = step.tb_next
        for earlier, later in zip(steps, [*steps[1:], None]):
            earlier.tb_next = later
        one.__traceback__ = steps[0] if steps else None
    return error.__traceback__


def report(program: Program, error: BaseException | None, is_main: bool) -> None:
    if not isinstance(error, Exception):
        return
    text = "".join(traceback.format_exception(type(error), error, _without_our_frames(error)))
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    seen = next(filter(None, (getattr(one, SEEN, "") for one in _chain_of(error))), "")
    is_about_a_child = type(error).__name__ in _ABOUT_CHILDREN
    is_told, where = any(hasattr(one, TOLD) for one in _chain_of(error)), program.user_lines(user_code.lines_in(stack))
    program.emit(events.Uncaught(text, message_of(error), where, seen, is_main, is_about_a_child, is_told))


def hide_our_frames() -> None:
    """In tracebacks, and in the warnings that torch gives for the line that called it."""
    show, format_warning = sys.excepthook, warnings.formatwarning

    def at_the_caller(message: Any, category: Any, filename: str, lineno: int, line: str | None = None) -> str:
        if f"{os.sep}{ROOT}{os.sep}" in filename:
            filename, lineno = next(iter(user_code.lines_in(user_code.stack_from(sys._getframe()))), (filename, lineno))
        return format_warning(message, category, filename, lineno, line)

    warnings.formatwarning = at_the_caller
    sys.excepthook = lambda kind, error, _: show(kind, error, _without_our_frames(error))


def watch_run(program: Program, worker: Any, is_process: bool) -> None:
    """For a ``Thread`` or a ``Process`` that is about to run."""
    run: Callable[[], None] = worker.run
    own = {name: value for name, value in vars(worker).items() if name == "run"}

    def watched() -> None:
        del worker.run
        vars(worker).update(own)
        with ExitStack() as undo:
            if is_process:
                undo.callback(program.finish)
            for watch in () if is_process else program.in_threads:
                undo.enter_context(watch())
            try:
                run()
            except Exception as error:
                report(program, error, is_main=False)
                raise

    worker.run = watched
