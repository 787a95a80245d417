"""Start watching, from ``sitecustomize``, in each Python process of the program."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
import threading
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

from probes.watch import events, uncaught
from probes.watch.imports import ImportHooks
from probes.watch.program import Program

#: For each library, the module here that has ``install(program, hooks)``.
_WATCHERS = {"torch": "torch.install", "nncf": "calibration", "onnxruntime": "sessions"}
#: They run a watcher of their own, which must meet the faults itself.
_OWN_CHECKS = {
    "doctor.workflows.preflight.model": "preflight",
    "doctor.workflows.preflight.calibration": "check_calibration",
    "doctor.workflows.preflight.dtype_choice": "best_dtype",
    "doctor.workflows.optimize.api": "optimize",
}


def _watch_library(program: Program, hooks: ImportHooks, library: ModuleType) -> None:
    try:
        import_module(f"{__package__}.{_WATCHERS[library.__name__]}").install(program, hooks)
    except Exception as error:
        program.note_unexamined(f"{library.__name__} {getattr(library, '__version__', '')} was not watched", error)
    else:
        program.emit(events.Watching(library.__name__))


def _stand_aside(program: Program, function: str, module: ModuleType) -> None:
    program.wrap(module, function, program.unwatched)


def _watch_workers(program: Program, hooks: ImportHooks) -> None:
    def starting(is_process: bool, start: Callable[..., Any], worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        uncaught.watch_run(program, worker, is_process)
        return start(worker, *args, **kwargs)

    program.wrap(threading.Thread, "start", partial(starting, False))
    hooks.after(
        "multiprocessing.process",
        lambda module: program.wrap(module.BaseProcess, "_bootstrap", partial(starting, True)),
    )


def _end(program: Program) -> None:
    program.finish()
    if hasattr(sys, "last_value"):
        uncaught.report(program, sys.last_value, is_main=True)
    elif sys.argv[:1] == ["-m"]:  # Python puts the module's file there once it has found it
        command = getattr(sys, "orig_argv", [])
        program.emit(
            events.NotFound(f"the module {command[command.index('-m') + 1] if '-m' in command else ''}".strip())
        )


def start() -> None:
    program, hooks = Program(os.environ[events.VARIABLE]), ImportHooks()
    program.emit(events.Started(sys.executable))
    if sys.argv[0] not in ("", "-", "-c", "-m") and not os.path.exists(sys.argv[0]):
        program.emit(events.NotFound(f"the script {sys.argv[0]}"))
    if not faulthandler.is_enabled() and os.name == "posix":  # Windows also reports exceptions that are handled
        faulthandler.enable(
            os.open(os.path.join(program.folder, f"{os.getpid()}.crash"), os.O_WRONLY | os.O_CREAT), False
        )
    uncaught.hide_our_frames()
    atexit.register(_end, program)
    _watch_workers(program, hooks)
    for library in _WATCHERS:
        hooks.after(library, partial(_watch_library, program, hooks))
    for module, function in _OWN_CHECKS.items():
        hooks.after(module, partial(_stand_aside, program, function))
