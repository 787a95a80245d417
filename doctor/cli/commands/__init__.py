"""One module a command. Its ``run(options)`` gives a report, or text to print as it is."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from doctor import config
from doctor.cli.progress import Bars
from doctor.files import whole_paths
from doctor.reports.text import tell
from matrix.catalog import Catalog
from matrix.selection import FILTER_KINDS, Filters, Selection
from matrix.session import Session, Settings
from probes.api.models import HubModel, ModelSpec
from probes.backends import BACKENDS

if TYPE_CHECKING:
    from doctor.evaluation.criteria import Criteria
    from doctor.models.inputs import Inputs
    from matrix.target_machine import TargetMachine


def settings_of(options: Namespace, timeout: float) -> Settings:
    names_ops = options.command in ("overview", "matrix", "list", "reproduce") or bool(
        getattr(options, "require", None)
    )
    return Settings(
        options.python,
        not options.no_cache,
        options.jobs,
        options.timeout or timeout,
        partial(tell, sys.stderr),
        whole_paths(getattr(options, "custom_ops", ())),
        config.probe_files(options.probes) if names_ops else (),
    )


@contextmanager
def open_session(options: Namespace, timeout: float = Settings().timeout) -> Iterator[Session]:
    settings = settings_of(options, timeout)
    with closing(Bars()) as bars, Session(settings, bars if sys.stderr.isatty() else None) as session:
        yield session


def select(session: Session, options: Namespace, core: bool) -> Selection:
    """Reading the op records takes as long as starting a worker, so the two go side by side."""
    filters = filters_of(options)
    # Only where no name can be wrong, and every backend that is named will have cells.
    plain = set(filters.backends) <= set(BACKENDS) and set(filters.devices) <= {"cpu"}
    if plain and not (filters.ops or filters.dtypes or filters.modes or options.require):
        whole_backend = len(filters.backends) == 1 and not core
        session.warm(filters.backends or list(BACKENDS), min(session.jobs, 2) if whole_backend else 1)
    return Selection(session.catalog, filters, core, options.require)


def filters_of(options: Namespace) -> Filters:
    return Filters(*(getattr(options, name, ()) for name in FILTER_KINDS))


def machine_of(options: Namespace, catalog: Catalog | None = None) -> TargetMachine | None:
    if options.machine is None:
        return None
    from doctor.reports import machines

    return machines.named(options.machine, catalog or Catalog())


def criteria_of(options: Namespace) -> Criteria:
    from doctor.evaluation.criteria import criteria_for

    fidelity, max_drop, metric = (getattr(options, name, None) for name in ("fidelity", "max_drop", "metric"))
    return criteria_for(fidelity, options.logits, options.native, max_drop, metric)


def spec_of(name: str, options: Namespace, task: str | None, component: str | None) -> ModelSpec:
    from doctor.models.spec import resolve, with_example

    return with_example(
        resolve(name, options.trust, task, component), options.inputs, options.shape, options.preprocess or ""
    )


def inputs_of(options: Namespace) -> Inputs:
    from doctor.models.inputs import Inputs

    task = getattr(options, "task", None) or ""
    return Inputs(options.inputs, options.shape, (), options.columns, options.preprocess or "", task, options.samples)


def warm(session: Session, spec: ModelSpec, filters: Filters, quantizes: bool = False) -> None:
    """The workers import their backends while this process imports ``onnx`` and reads the model."""
    opening = [name for name, backend in BACKENDS.items() if spec.format in backend.opens and not backend.needs]
    if isinstance(spec, HubModel):  # it takes seconds to load, on one core
        others = [one for one in BACKENDS.values() if one.process not in opening]
        opening += [one.name for one in others if quantizes or one.runtime == one.name]
    session.warm([name for name in opening if filters.admit(name)], needed=True)
