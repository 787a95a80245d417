"""Follow a program until it ends, has shown enough or is interrupted, and say how far it got."""

import os
import signal
import time
from contextlib import ExitStack
from typing import Literal, NamedTuple

from doctor.diagnosis import predictions
from doctor.report import Report, Severity
from doctor.wording import count
from doctor.workflows.run import for_machine
from doctor.workflows.run.command import Command
from doctor.workflows.run.observations import Observations
from doctor.workflows.run.process import WatchedProcess, is_running
from matrix import machine
from matrix.errors import UsageError
from matrix.session import MODEL_SECONDS
from matrix.target_machine import TargetMachine
from matrix.tempdir import TempDir
from probes.watch import events, mailbox

Ending = Literal["finished", "steps", "seconds", "interrupted", "terminated"]
_SIGNALS = {"interrupted": signal.SIGINT, "terminated": signal.SIGTERM}
#: How long the other processes that train get to finish their step, and an interrupted program to save its work.
_SECONDS_FOR_OTHERS, _SECONDS_TO_SAVE = 2.0, 5.0
_NOTHING_WATCHED = "It imported none of torch, ONNX Runtime and NNCF, so only its errors were watched."
_NEVER_MOVED = "It moved no tensor to the device, so all its ops were judged as if they ran there."
_NO_OPS = "It ran no op of torch's, and only those are held against that machine. For a model, use `doctor check`."


class Request(NamedTuple):
    command: Command
    #: None for no limit.
    steps: int | None
    seconds: float | None
    fix: bool
    output_to_stderr: bool
    #: The machine that ``--for`` names.
    machine: TargetMachine | None = None


class _Supervisor:
    def __init__(self, request: Request, folder: str, seen: Observations) -> None:
        self._request, self._folder, self._seen = request, folder, seen
        has_gpu = bool(machine.examine().gpus)
        other = for_machine.for_the_watcher(request.machine) if request.machine else None
        config = events.WatchConfig(os.getpid(), os.getcwd(), request.steps, request.fix, has_gpu, other)
        self.process = WatchedProcess(request.command, folder, config, request.output_to_stderr)
        #: The program's own time, and that of our checks in it.
        self.seconds = self._examining_seconds = 0.0

    def _read(self, answering: bool = True) -> None:
        for message in mailbox.collect(self._folder):
            if answering or not isinstance(message.event, events.Exported | events.DidNotLoad):
                self._seen.take(message)

    def _wait(self) -> None:
        start = time.monotonic()
        time.sleep(mailbox.POLL_SECONDS)
        if any(map(is_running, self._seen.examining)) and self._examining_seconds < MODEL_SECONDS:
            self._examining_seconds += time.monotonic() - start
        else:
            self.seconds += time.monotonic() - start
        self._read()

    def _follow(self) -> Ending:
        while self.process.status is None:
            self._wait()
            if self._seen.stopped:
                deadline = self.seconds + _SECONDS_FOR_OTHERS
                while self._seen.steps.keys() - self._seen.stopped and self.seconds < deadline:
                    self._wait()
                return "steps"
            if self._request.seconds and self.seconds >= self._request.seconds:
                return "seconds"
        return "finished"

    def supervise(self) -> Ending:
        """Under ``--fix``, what a finished program has left running is its own business."""
        ending: Ending = "interrupted"
        try:
            try:
                ending = self._follow()
            except SystemExit:  # SIGTERM, as at a CI job's time limit, reaches only this process
                ending = "terminated"
                self.process.terminate()
            finally:
                if not (self._request.fix and ending == "finished"):
                    self.process.end(_SECONDS_TO_SAVE if self._request.fix and ending in _SIGNALS else 0)
        except KeyboardInterrupt:
            ending = "interrupted"
        self._read(answering=False)
        return ending


def _progress(ending: Ending, steps: int, seconds: float, status: int | None) -> str:
    taken = f"{count(steps, 'optimizer step')} in {seconds:.1f} s" if steps else f"{seconds:.1f} s"
    if ending == "finished":
        return f"It {f'failed with status {status} after' if status else 'ran to its end:'} {taken}."
    why = {
        "steps": "stopped (--steps)",
        "seconds": "stopped (--seconds)",
    }.get(ending, ending)
    return f"It was {why} after {taken}{'' if steps else ', before any optimizer step'}. The rest was not watched."


def _verdict(request: Request, errors: int, ending: Ending, status: int | None, repairs: int) -> str:
    name = request.command.name
    if request.fix and ending == "finished":
        taken = count(repairs, "fallback") if repairs else "no fallback"
        return f"{name} {'failed' if status else 'finished'}, with {taken}"
    how_far = "" if ending == "finished" and not (status and request.machine) else ", as far as it ran"
    if request.machine:
        where = request.machine.where
        return (
            f"{name} would have {count(errors, 'problem')} {where}"
            if errors
            else f"Nothing known blocks {name} {where}{how_far}"
        )
    return f"{name} has {count(errors, 'problem')}" if errors else f"No problem was seen in {name}{how_far}"


def _exit_status(request: Request, ending: Ending, status: int | None, ok: bool) -> int:
    if ending in _SIGNALS:
        return 128 + _SIGNALS[ending]
    if request.fix:
        return 128 - status if status and status < 0 else status or 0
    return int(not ok)


def run(request: Request) -> Report:
    with TempDir() as shared, ExitStack() as cleanup:
        seen = Observations(shared.path, cleanup, request.machine)
        supervisor = _Supervisor(request, shared.path, seen)
        ending = supervisor.supervise()
        status = supervisor.process.status if ending == "finished" else None
        if status and (missing := seen.missing_program()):
            raise UsageError(f"Python cannot find {missing}.")
        if not seen.executables:
            if ending == "interrupted":
                raise KeyboardInterrupt
            why = "It must start Python 3.8 or later on this machine, without -I, -E or -S, and pass PYTHONPATH on."
            raise UsageError(f"no Python program could be watched in {request.command.name}. {why}")
        findings, repairs, environment = seen.findings(status), seen.repairs(), seen.environment
    ops = for_machine.look_up(seen.uses, request.machine) if request.machine else []
    findings += for_machine.findings(ops, request.machine) if request.machine else []
    steps = max(seen.steps.values(), default=0)
    errors = sum(finding.severity is Severity.ERROR for finding in findings)
    exit_status = _exit_status(request, ending, status, not errors)
    notes = [_progress(ending, steps, supervisor.seconds, status)]
    if not seen.libraries:
        notes.append(_NOTHING_WATCHED)
    if for_machine.is_never_moved(seen.uses):
        notes.append(_NEVER_MOVED)
    elif request.machine and not seen.uses:
        notes.append(_NO_OPS)
    details = {
        "notes": notes,
        "repairs": [repair.to_json() for repair in repairs] if request.fix else [],
        "ended": ending,
        "steps": steps,
        "seconds": round(supervisor.seconds, 1),
        "program_status": status,
        "exit_status": exit_status,
    }
    verdict = _verdict(request, errors, ending, status, len(repairs))
    report = Report("run", exit_status == 0, verdict, environment, findings, predictions.outcomes(ops), details=details)
    return report.about(request.machine) if request.machine else report
