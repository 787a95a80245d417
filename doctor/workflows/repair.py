"""``doctor repair``: evaluate one candidate, the repaired model, and keep its file if it is right."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from doctor import files
from doctor.diagnosis import diagnose, gates
from doctor.evaluation import explaining, ranking
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate, Evaluation, path_for, usage_code
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import load_dataset
from doctor.models.inputs import Inputs
from doctor.models.model import Model, ensure_custom_ops, open_onnx
from doctor.models.readers import Amount
from doctor.report import Report
from doctor.strategies.repair import Repair
from doctor.wording import count, place
from matrix.atomic import Draft
from matrix.errors import UsageError
from matrix.selection import Filters
from matrix.session import Session
from probes.api.backend import path_of
from probes.api.models import Target
from probes.api.outcome import ELSEWHERE, Status
from probes.api.trials import PERFECT

_MOST_INPUTS = 16


def _dtype(model: Model, asked: Sequence[str]) -> str:
    if not asked or asked[0] == model.dtype or (asked[0], model.dtype) == ("float16", "float32"):
        return asked[0] if asked else model.dtype
    raise UsageError(
        f"{model.name} is in {model.dtype}, and a repair converts only float32 to float16. "
        "Leave --dtype out to mend it as it is."
    )


def _earlier_weights(output: str, inputs: Sequence[str]) -> list[str]:
    """The files of weights that an earlier repair wrote for this output, and that it still names."""
    folder, own = os.path.split(os.path.abspath(output))
    names = [name for name in os.listdir(folder) if re.fullmatch(rf"{re.escape(own)}(\.[0-9a-f]{{8}})?\.data", name)]
    earlier = files.read_bytes(output) if names and os.path.isfile(output) else b""
    paths = [os.path.join(folder, name) for name in names if os.fsencode(name) in earlier]
    return [path for path in paths if not any(files.same_file(path, given) for given in inputs)]


def _commit(draft: Draft, made: str, data_name: str, inputs: Sequence[str]) -> str:
    """The weights go first, so that the model never lacks them. Gives their file, if they have one."""
    stale, data = _earlier_weights(draft.place, inputs), os.path.join(os.path.dirname(made), data_name)
    weights = os.path.join(os.path.dirname(draft.place), data_name) if os.path.exists(data) else ""
    if weights:
        os.replace(data, weights)
    draft.commit(made)
    for path in stale:
        with suppress(OSError):
            os.unlink(path)
    return weights


def _refusal(evaluator: Evaluator, evaluation: Evaluation) -> Report:
    if evaluation.is_right:
        why = "nothing here can compute the original's results, so a repair could not be verified"
    else:
        why = evaluation.error.message if evaluation.error else "the result does not match the original"
    path, environment = path_for(evaluation.target, Status.UNSUPPORTED, why), evaluator.session.environment
    details = {"notes": [evaluator.dataset.describe(), "Nothing was written."], "repairs": [], "output": None}
    verdict, findings = (
        f"{evaluator.model.name} cannot be repaired: {why}",
        explaining.findings(evaluator, [(evaluation, path)]),
    )
    return Report("repair", False, verdict, environment, findings, paths=[path], details=details)


def _success(evaluator: Evaluator, evaluation: Evaluation, output: str, weights: str) -> Report:
    assert evaluation.model
    target, snr_db = evaluation.target, evaluation.path().snr_db
    path = path_for(target, Status.OK)._replace(snr_db=snr_db, code=usage_code(evaluator.session, target, output))
    closeness = "the same results as" if snr_db == PERFECT else f"{snr_db} dB against"
    notes = [f"Verified: {closeness} {evaluator.reference.method}.", evaluator.dataset.describe()]
    if not evaluation.fidelity:
        notes[0] = "It runs. Its results are random and the original does not run, so they were not compared."
    if weights:
        notes.append(f"Its weights are in {weights}, which must travel with it.")
    if evaluation.runs_as in ELSEWHERE:
        path = path._replace(status=Status.EMULATED, runs_as=evaluation.runs_as)
        notes.append(f"None of it runs on {target.device}: it all goes to {place(evaluation.runs_as)}.")
    repairs = [{"summary": summary, "nodes": nodes} for summary, nodes in evaluation.model.changes.items()]
    changed = count(len(repairs), "change") if repairs else "nothing needed to change"
    details = {"notes": notes, "repairs": repairs, "output": output, "snr_db": snr_db}
    verdict, environment = f"Wrote {output} for {ranking.describe(path)}: {changed}", evaluator.session.environment
    return Report("repair", path.status is Status.OK, verdict, environment, paths=[path], chosen=path, details=details)


def repair(session: Session, file: str, inputs: Inputs, output: str, filters: Filters, criteria: Criteria) -> Report:
    """``filters`` names one backend and one device."""
    ensure_custom_ops(session)
    model = open_onnx(file)
    assert model.graph
    target = Target(filters.backends[0], filters.devices[0], _dtype(model, filters.dtypes))
    session.backend(target.backend)
    if absent := gates.absent(filters, session.environment):
        findings = diagnose(session.environment, [], session.catalog)
        return Report("repair", False, absent, session.environment, findings, details={"repairs": [], "output": None})
    untouchable = (*model.graph.files, *filter(None, [inputs.source]))
    files.ensure_writable(output, untouchable)
    # An earlier output still needs its weights until the new model has taken its place.
    suffix = f".{os.urandom(4).hex()}.data" if os.path.lexists(f"{output}.data") else ".data"
    data_name = os.path.basename(output) + suffix
    with files.writing(output), Draft(output) as draft:
        dataset = load_dataset(session, model, inputs, Amount(_MOST_INPUTS))
        evaluator = Evaluator.of(session, model, dataset, criteria, restore_scales=True)
        evaluation = evaluator.evaluate(Candidate(target, (Repair(target, data_name, draft),)))
        if not (evaluation.is_right and evaluation.model and (evaluation.fidelity or model.is_random)):
            return _refusal(evaluator, evaluation)
        weights = _commit(draft, path_of(evaluation.model.spec), data_name, untouchable)
        return _success(evaluator, evaluation, output, weights)
