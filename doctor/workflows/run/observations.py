"""Take in the events of a watched program, and turn them into findings."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from doctor.diagnosis import diagnose, programs, uncaught
from doctor.report import Finding, Severity
from doctor.workflows.run import for_machine
from matrix.environment import Environment
from matrix.session import MODEL_SECONDS, Session, Settings
from matrix.target_machine import TargetMachine
from probes.api.faults import Fault
from probes.api.op_uses import OpUse
from probes.backends.torch import BACKEND as TORCH
from probes.runtime.user_code import source_line
from probes.watch import events
from probes.watch.mailbox import Message


class Observations:
    def __init__(self, folder: str, cleanup: ExitStack, machine: TargetMachine | None = None) -> None:
        self._folder, self._cleanup, self._machine = folder, cleanup, machine
        #: Under ``--for``: the ops that the program has used.
        self.uses: list[OpUse] = []
        self.lacked_the_device = False
        self._sessions: dict[str, Session] = {}
        self._findings: list[Finding] = []
        #: Each with its process.
        self._faults: list[tuple[int, Fault]] = []
        self._sent_by_workers: list[Fault] = []
        self._uncaught: list[events.Uncaught] = []
        self._asked_for_gpu: list[events.AskedForGpu] = []
        #: By process: its interpreter, and its optimizer steps.
        self.executables: dict[int, str] = {}
        self.steps: dict[int, int] = {}
        #: The processes that have shown enough, and those in which a check of ours is running.
        self.stopped: set[int] = set()
        self.examining: set[int] = set()
        #: For each library that was watched, the first process to import it.
        self.libraries: dict[str, int] = {}
        self._not_found: list[str] = []
        self._repairs: list[programs.AppliedFix] = []

    def _session_for(self, pid: int) -> Session:
        """A fork announces no interpreter of its own."""
        python = self.executables.get(pid) or [*self.executables.values()][-1]
        if python not in self._sessions:
            self._sessions[python] = self._cleanup.enter_context(Session(Settings(python, timeout=MODEL_SECONDS)))
        return self._sessions[python]

    def _answer(self, message: Message) -> object:
        from doctor.workflows.run import questions

        session, question = self._session_for(message.pid), message.event
        try:
            if isinstance(question, events.Exported):
                self._findings += questions.judge_export(session, message)
                return None
            name = "" if question.file.startswith(self._folder) else source_line(question.file, 0).file
            findings, repaired, changes = questions.find_culprits(session, question, name)
        except questions.CANNOT_JUDGE as error:
            if isinstance(question, events.Exported):
                self._findings.append(programs.not_examined(f"The export was not checked: {error}", question.where))
            return events.LoadDiagnosis()
        self._findings += findings
        self._repairs += [programs.AppliedFix(f"{name or 'The model'}: {change}", question.where) for change in changes]
        return events.LoadDiagnosis(any(one.severity is Severity.ERROR for one in findings), repaired)

    def _take_calibration(self, pid: int, event: events.Calibrating) -> None:
        from doctor.diagnosis.calibration import findings_of

        python = self._session_for(pid).settings.python
        self._findings += programs.at_lines(findings_of(event.examination, python), event.where)

    def take(self, message: Message) -> None:
        match message.event:
            case events.Started(executable):
                self.executables[message.pid] = executable
            case events.NotFound(name):
                self._not_found.append(name)
            case events.Watching(library):
                self.libraries.setdefault(library, message.pid)
            case events.FaultFound(fault):
                if not self._machine or for_machine.applies_there(fault, self._machine):
                    self._faults.append((message.pid, fault))
            case OpUse() as use:
                self.uses.append(use)
            case events.NonFiniteSent(fault):
                self._sent_by_workers.append(fault)
            case events.Repaired(summary, where):
                self._repairs.append(programs.AppliedFix(summary, where))
            case events.Stepped(steps):
                self.steps[message.pid] = steps
            case events.StepLimitReached():
                self.stopped.add(message.pid)
            case events.Examining(is_busy):
                (self.examining.add if is_busy else self.examining.discard)(message.pid)
            case events.AskedForGpu() as event:
                self._asked_for_gpu.append(event)
            case events.Calibrating() as event:
                self._take_calibration(message.pid, event)
            case events.Uncaught() as event if self._machine and for_machine.needs_the_device(event, self._machine):
                why = f"It needs the real device from here on, so the rest was not watched. {event.message}"
                self._findings.append(programs.not_examined(why, event.where)._replace(severity=Severity.WARNING))
                self.lacked_the_device = True
            case events.Uncaught() as event:
                self._uncaught.append(event)
            case events.Exported() | events.DidNotLoad():
                message.channel.send(self._answer(message))

    @property
    def environment(self) -> Environment:
        """Of the process that did the work, and not of its launcher."""
        return self._session_for(next(iter((*self.steps, *self.libraries.values())), 0)).environment

    def _of_the_gpu(self) -> Iterator[Finding]:
        """It is an error if the program's own code asked for a GPU, and so meant to use it."""
        if self._machine or TORCH.name not in self.libraries or not self.environment.machine.gpus:
            return
        session = self._session_for(self.libraries[TORCH.name])
        session.backend(TORCH.name)
        asked = sorted(self._asked_for_gpu, key=lambda one: not one.by_own_code)
        for finding in diagnose(session.environment, [], session.catalog):
            is_meant = finding.severity is Severity.WARNING and bool(asked) and asked[0].by_own_code
            severity = Severity.ERROR if is_meant else finding.severity
            yield finding._replace(severity=severity, where=asked[0].where if asked else ())

    def _first_causes(self) -> Iterator[Fault]:
        """A NaN that one process was given is told where another one made it."""
        makers = {pid for pid, fault in self._faults if fault.kind in ("not-finite", "float16-overflow")}
        for pid, fault in self._faults:
            if fault.kind == "given-not-finite" and self._sent_by_workers:
                yield from self._sent_by_workers
            elif not (fault.kind == "given-not-finite" and fault.backward and makers - {pid}):
                yield fault

    def missing_program(self) -> str:
        """What Python was to run and did not find, unless the program got further than that."""
        has_run = self._faults or self._findings or self._uncaught or self.steps
        return self._not_found[0] if self._not_found and not has_run else ""

    def findings(self, status: int | None) -> list[Finding]:
        """``status`` is the program's, if it ended by itself."""
        found = [*self._of_the_gpu(), *programs.fold(self._first_causes(), self.environment), *self._findings]
        errors = [error for error in self._uncaught if status or not error.is_main]
        found += uncaught.explained([error for error in errors if not error.is_told])
        if not status:
            found += uncaught.of_helpers([error for error in self._uncaught if error.is_main and not error.is_told])
        crashes = filter(None, (path.read_text(errors="replace") for path in Path(self._folder).glob("*.crash")))
        crash = next(crashes, "")
        if status and (status < 0 or crash or not (errors or self.lacked_the_device)):
            found.append(uncaught.failure(status, crash, self._folder))
        return programs.distinct(found)

    def repairs(self) -> list[programs.AppliedFix]:
        return list(dict.fromkeys([*programs.repairs_for(self._first_causes()), *self._repairs]))
