"""Watch ONNX Runtime's sessions: one that loses its provider, and one whose model does not load."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, Callable

import onnxruntime

from probes.api.faults import Fault
from probes.backends.onnxruntime import CPU, NOT_A_DEVICE, device_of
from probes.watch import events
from probes.watch.catching import is_caught
from probes.watch.imports import ImportHooks
from probes.watch.program import Program
from probes.watch.uncaught import TOLD


def _names_of(providers: Any) -> list[str]:
    named = [one if isinstance(one, str) else one[0] for one in providers or () if isinstance(one, (str, tuple))]
    return [name for name in named if name != NOT_A_DEVICE]


def _note_lost(program: Program, session: Any, asked: list[str]) -> None:
    """A list of providers is a list of wishes, so it is a fault only if none of them comes true."""
    wished = asked[: asked.index(CPU)] if CPU in asked else asked
    if wished and set(wished).isdisjoint(session.get_providers()):
        listed = [name for name in wished if name in onnxruntime.get_available_providers()]
        why = f"It lists {listed[0]}, and could not load it" if listed else "This build has no such provider"
        detail = f"It asked for {', '.join(wished)}, and got {session.get_providers()[0]}. {why}."
        fault = Fault("provider-lost", detail, device=device_of(wished[0]), where=program.lines(), works_as="cpu")
        program.emit(events.FaultFound(fault))


def _open(
    program: Program,
    original: Callable[..., None],
    session: Any,
    /,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    asked = _names_of(providers)
    try:
        original(session, path_or_bytes, sess_options, providers, *args, **kwargs)
    except Exception as error:
        if is_caught(error) or not (isinstance(path_or_bytes, bytes) or os.path.isfile(str(path_or_bytes))):
            raise
        culprits, usable = (
            events.LoadDiagnosis(),
            [name for name in asked if name in onnxruntime.get_available_providers()],
        )
        with program.examining("The model's nodes were not checked"):
            device = device_of(usable[0] if usable else CPU)
            culprits = program.ask(events.DidNotLoad(program.as_file(path_or_bytes), device, program.lines()))
        if not culprits.repaired:
            if culprits.are_known:
                setattr(error, TOLD, True)
            raise
        original(session, culprits.repaired, sess_options, providers, *args, **kwargs)
    _note_lost(program, session, asked)


def _set_providers(
    program: Program, original: Callable[..., None], session: Any, /, providers: Any = None, *args: Any, **kwargs: Any
) -> None:
    original(session, providers, *args, **kwargs)
    _note_lost(program, session, _names_of(providers))


def install(program: Program, hooks: ImportHooks) -> None:
    program.wrap(onnxruntime.InferenceSession, "__init__", partial(_open, program))
    program.wrap(onnxruntime.InferenceSession.__base__, "set_providers", partial(_set_providers, program))
