"""Answer what a watched process asks of the engine: is this export right, and why does this model not load?"""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from doctor.diagnosis.programs import at_lines, not_examined
from doctor.evaluation import explaining
from doctor.evaluation.against import evaluator_against
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import load_dataset
from doctor.models.inputs import Inputs
from doctor.models.model import Model, UnreadableModel, open_model, open_onnx
from doctor.models.readers import Amount
from doctor.report import Finding
from doctor.strategies.repair import Repair
from doctor.wording import gist, typed
from doctor.workflows.run.process import is_running
from matrix.errors import UsageError
from matrix.jobs import Job
from matrix.session import Session
from probes.api import wire
from probes.api.backend import path_of
from probes.api.errors import BackendError
from probes.api.jobs import Reply
from probes.api.models import Target
from probes.api.outcome import Status
from probes.backends.onnxruntime import BACKEND as ONNX_RUNTIME
from probes.watch import events
from probes.watch.mailbox import Message

#: What the engine raises for a model that it cannot judge. ``EOFError`` is for a process that has ended meanwhile.
CANNOT_JUDGE = (UsageError, UnreadableModel, BackendError, EOFError)
_MOST_INPUTS = 16


@contextmanager
def _jobs_sent_to(session: Session, message: Message) -> Iterator[None]:
    """The jobs on a live model go to the process that holds it."""
    one_at_a_time = threading.Lock()

    def run(job: Job[Any]) -> Reply[Any]:
        with one_at_a_time:
            message.channel.send(events.RemoteCall(json.dumps(job.call.encoded())))
            reply: Reply[Any] = wire.decode(json.loads(message.channel.receive(partial(is_running, message.pid))))
        return reply

    session.live_process = lambda jobs: [run(job) for job in jobs]
    try:
        yield
    finally:
        session.live_process = None


def _findings_of(evaluator: Evaluator, evaluation: Evaluation, repair: str = "") -> list[Finding]:
    explained = explaining.explain(evaluator, evaluation)
    return explaining.findings(evaluator, [(explained, explained.path())], repair=repair)


def _ensure_inputs_pair(model: Model, original: Model) -> None:
    names, own = {spec.name for spec in model.inputs if not spec.optional}, {spec.name for spec in original.inputs}
    if len(names) < len(own) and not names <= own:
        raise UsageError("it has fewer inputs than the example, and their names do not say which")


def judge_export(session: Session, message: Message) -> list[Finding]:
    """An export that does not load here may be meant for another runtime. A session that opens it will say more."""
    question: events.Exported = message.event
    with _jobs_sent_to(session, message):
        model, original = open_onnx(question.file), open_model(session, question.name, question.model)
        _ensure_inputs_pair(model, original)
        evaluator = evaluator_against(session, model, original, Inputs(), Criteria())
        if problem := session.backend(evaluator.own_target.backend).why_unavailable("cpu"):
            raise UsageError(problem)
        evaluation = evaluator.evaluate(Candidate(evaluator.own_target))
        if evaluation.error and evaluation.error.stage == "load":
            return [
                not_examined(f"The export does not load on the CPU: {gist(evaluation.error.message)}", question.where)
            ]
        return at_lines(_findings_of(evaluator, evaluation), question.where)


def find_culprits(session: Session, question: events.DidNotLoad, name: str) -> tuple[list[Finding], str, Sequence[str]]:
    """The findings, and a repaired file that was verified, with what was changed in it.

    ``name`` is the user's for the file, and empty if the model was given as bytes.
    """
    model = open_onnx(question.file)
    usable = not session.backend(ONNX_RUNTIME.name).why_unavailable(question.device)
    target = Target(ONNX_RUNTIME.name, question.device if usable else "cpu", model.dtype)
    dataset = load_dataset(session, model, Inputs(), Amount(_MOST_INPUTS))
    evaluator = Evaluator.of(session, model, dataset, Criteria(), restore_scales=True)
    evaluation = evaluator.evaluate(Candidate(target))
    if not (evaluation.error and (evaluation.error.stage == "load" or evaluation.status is Status.CRASHED)):
        return [], "", ()  # the session's own options are to blame
    repaired = evaluator.evaluate(Candidate(target, (Repair(target),)))
    fixed = repaired.model if repaired.is_right and (repaired.fidelity or model.is_random) else None
    command = f"doctor repair {typed(name or 'SAVED.onnx')} -o repaired.onnx" if fixed else ""
    checked = "The repaired model loads and is right (checked)" + (":" if name else ". Save its bytes to a file, then:")
    findings = [
        one._replace(fix=f"{one.fix} {checked}") if command and one.command else one
        for one in _findings_of(evaluator, evaluation, command)
    ]
    return (
        at_lines(findings, question.where),
        path_of(fixed.spec) if fixed else "",
        list(fixed.changes) if fixed else (),
    )
