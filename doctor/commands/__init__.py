"""One module a command. Its ``run(options)`` gives a report, or text to print as it is."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager

from doctor.cli.progress import Bars
from matrix.lab import Lab, Settings
from matrix.selection import Filters, Selection
from probes.backends import BACKENDS


@contextmanager
def open_lab(options: Namespace, timeout: float = Settings().timeout) -> Iterator[Lab]:
    settings = Settings(options.python, not options.no_cache, options.jobs, options.timeout or timeout)
    with closing(Bars()) as bars, Lab(settings, bars if sys.stderr.isatty() else None) as lab:
        yield lab


def select(lab: Lab, options: Namespace, core: bool) -> Selection:
    """Reading the op records takes as long as starting a worker, so the two go side by side."""
    filters = filters_of(options)
    # Only where no name can be wrong, and every backend that is named will have cells.
    plain = set(filters.backends) <= set(BACKENDS) and set(filters.devices) <= {"cpu"}
    if plain and not (filters.ops or filters.dtypes or options.require):
        whole_backend = len(filters.backends) == 1 and not core
        lab.warm(filters.backends or list(BACKENDS), min(lab.jobs, 2) if whole_backend else 1)
    return Selection(lab.catalog, filters, core, options.require)


def filters_of(options: Namespace) -> Filters:
    return Filters(*(getattr(options, name, ()) for name in ("backend", "device", "dtype", "op")))
