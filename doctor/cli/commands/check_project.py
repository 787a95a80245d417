"""``doctor check`` with no model: those that ``pyproject.toml`` lists."""

import sys
from argparse import Namespace

from doctor import config
from doctor.cli import BAD_USAGE
from doctor.cli.commands import open_session
from doctor.cli.parser import settings_for_one_model
from doctor.diagnosis import gates
from doctor.report import Report
from doctor.reports import merged
from doctor.reports.text import tell
from doctor.workflows.check import configured, project
from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.session import MODEL_SECONDS


def run(options: Namespace) -> Report:
    """``options.model`` is one of their names, or None for all."""
    if given := settings_for_one_model(options):
        raise UsageError(f"{given[0]} needs a model. Those in {config.FILE} have their settings there.")
    models = configured.models(config.find(), Catalog(not options.no_cache), options.model)
    if not options.record:
        for model in models:
            project.baseline_of(model)  # a missing one is told before the long work
    documents, is_refused = [], False
    for model in models:
        options.custom_ops = model.custom_ops
        with open_session(options, MODEL_SECONDS) as session:
            try:
                report = project.check(session, model._replace(native=model.native or options.native), options.record)
            except UsageError as error:
                if len(models) == 1 and not options.report:
                    raise
                tell(sys.stderr, f"doctor: {error}")
                report, is_refused = project.refusal(session, model, error), True
        documents.append(("", report.document()))
    document = merged.of_models(documents)
    if options.require:
        with open_session(options) as session:
            cells, unmet = gates.required(session, options.require, options.native)
        document["cells"] = [cell.to_json() for cell in cells]
        if unmet:
            document.update(ok=False, verdict=f"{unmet}. {document['verdict']}")
    if is_refused:
        document["exit_status"] = BAD_USAGE
    return Report("check", document["ok"], document["verdict"], details=document)
