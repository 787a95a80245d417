"""``doctor repair MODEL -o FILE``: rewrite an ONNX model so that it loads and is right on the target."""

import sys
from argparse import Namespace
from importlib.util import find_spec

from doctor import files
from doctor.cli.commands import criteria_of, filters_of, inputs_of, open_session, warm
from doctor.models.spec import resolve
from doctor.report import Report
from doctor.wording import typed
from matrix.errors import UsageError
from matrix.selection import Filters, is_glob
from matrix.session import MODEL_SECONDS
from probes.api.models import ONNX, ModelFile
from probes.backends import BACKENDS


def _one_target(filters: Filters) -> Filters:
    """With ONNX Runtime's CPU for what is not named."""
    if any(len(names) > 1 or any(map(is_glob, names)) for names in filters):
        raise UsageError("a repair has one target: give at most one --backend, --device and --dtype, with no glob.")
    able = [name for name, backend in BACKENDS.items() if ONNX in backend.opens and backend.precisions]
    if filters.backends and filters.backends[0] not in able:
        raise UsageError(f"{filters.backends[0]} does not run ONNX models. A repair's target is {' or '.join(able)}.")
    return filters._replace(backends=filters.backends or able[:1], devices=filters.devices or ["cpu"])


def run(options: Namespace) -> Report:
    spec = resolve(options.model, trust=True)
    if not (isinstance(spec, ModelFile) and spec.format == ONNX):
        raise UsageError(f"{options.model} is not an ONNX file, and only those are repaired. `doctor check` takes it.")
    files.ensure_writable(options.output, (spec.path,))
    if not find_spec("onnx_ir"):
        command = f"{typed(sys.executable)} -m pip install onnx-ir"
        raise UsageError(f"a repair needs onnx-ir, the `repair` extra. Add it with: {command}")
    with open_session(options, MODEL_SECONDS) as session:
        filters = _one_target(filters_of(options).checked(session.catalog))
        warm(session, spec, filters)
        from doctor.workflows.repair import repair

        return repair(session, spec.path, inputs_of(options), options.output, filters, criteria_of(options))
