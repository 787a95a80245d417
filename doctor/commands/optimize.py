"""``doctor optimize MODEL -o DIR``: the fastest path that is still right, built and proven."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from doctor.commands import filters_of, open_lab
from doctor.commands.check import MODEL_SECONDS, warm
from doctor.models import source as sources
from doctor.optimizing.goal import Goal
from doctor.optimizing.order import Order
from doctor.report import Report
from matrix.errors import UsageError

#: The files of a result that have the ending of a report.
_TAKEN = ("manifest.json", "recipe.json", "sensitivity.json", "model.xml")


def run(options: Namespace) -> Report:
    inside = os.path.join(os.path.realpath(options.output), "")
    for path in options.report:
        if os.path.realpath(path).startswith(inside) and os.path.basename(path).lower() in _TAKEN:
            raise UsageError(f"cannot write the report {path}: that name belongs to the result.")
    source = sources.resolve(options.model, options.trust, options.task, options.component)
    goal = Goal(options.goal, options.fidelity, options.bits, options.target, options.native, options.dry_run)
    options.python = None
    with open_lab(options, MODEL_SECONDS) as lab:
        filters = filters_of(options).checked(lab.catalog)
        warm(lab, source, filters)
        from doctor.optimizing.whole import fulfil

        order = Order(
            options.model, source, options.output, options.inputs, goal, filters, options.shape, options.logits
        )
        return fulfil(lab, order._replace(required=options.require), sys.stderr)
