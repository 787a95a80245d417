"""``doctor optimize MODEL -o DIR``: the fastest path that is still right, built and proven."""

import os
import sys
from argparse import Namespace

from doctor.cli.commands import criteria_of, filters_of, inputs_of, machine_of, open_session, spec_of, warm
from doctor.report import Report
from matrix.errors import UsageError
from matrix.session import MODEL_SECONDS

#: The files of a result that have the ending of a report.
_TAKEN = ("manifest.json", "recipe.json", "sensitivity.json", "model.xml")


def run(options: Namespace) -> Report:
    inside = os.path.join(os.path.realpath(options.output), "")
    for path in options.report:
        if os.path.realpath(path).startswith(inside) and os.path.basename(path).lower() in _TAKEN:
            raise UsageError(f"cannot write the report {path}: that name belongs to the result.")
    spec = spec_of(options.model, options, options.task, options.component)
    options.python = None
    with open_session(options, MODEL_SECONDS) as session:
        filters = filters_of(options).checked(session.catalog)
        warm(session, spec, filters, quantizes=True)
        from doctor.strategies.goal import Goal
        from doctor.workflows.optimize.workflow import OptimizeRequest, run

        goal = Goal(
            options.goal,
            options.fidelity,
            options.bits,
            options.target,
            options.dry_run,
            options.budget,
            options.keep_inputs,
            machine_of(options, session.catalog),
        )
        inputs, criteria = inputs_of(options), criteria_of(options)
        request = OptimizeRequest(options.model, spec, inputs, options.output, goal, criteria, filters, options.require)
        return run(session, request, sys.stderr)
