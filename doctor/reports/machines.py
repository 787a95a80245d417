"""The machine that ``--for`` names: a JSON report from it, or a built-in name."""

import os

from doctor.reports import Document, stored, summary
from doctor.wording import listed
from matrix import target_machine
from matrix.catalog import Catalog
from matrix.environment import Environment
from matrix.errors import UsageError, suggestion
from matrix.target_machine import TargetMachine, outcome_of
from probes.api.outcome import Basis, Cell
from probes.backends import BACKENDS

_HOW = "On that machine, run: doctor matrix --report FILE.json"


def _from_report(path: str, document: Document, catalog: Catalog) -> TargetMachine:
    stacks, name = summary.environments(document), os.path.basename(path)
    if len(stacks) > 1:
        raise UsageError(f"{path} holds several stacks ({listed(stacks)}), and one machine is needed. {_HOW}")
    ran = [cell for cell in document["cells"] if cell.get("basis", Basis.RAN) == Basis.RAN]
    if not (ran and stacks):
        why = "only predictions, as it was itself made with --for" if document["cells"] and not ran else "no cells"
        raise UsageError(f"{path} holds {why}. {_HOW}")
    try:
        (fields,) = stacks.values()
        outcomes = [outcome_of(Cell.from_id(cell["id"]), cell, Basis.REPORTED) for cell in ran]
        environment = Environment.from_json(fields)
        versions = [
            f"{BACKENDS[one].title} {info.version}" for one, info in environment.backends.items() if info.version
        ]
        source = f"measured on {', '.join([summary.machine_line(fields), *versions])}"
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise UsageError(f"{path} is a damaged report ({type(error).__name__}: {error}). {_HOW}") from None
    machine = TargetMachine(name, Basis.REPORTED, source, environment, outcomes, catalog)
    if not machine.backends:
        raise UsageError(f"{path} holds no cells that ran: all are unavailable or skipped. {_HOW}")
    return machine


def named(name: str | os.PathLike[str], catalog: Catalog) -> TargetMachine:
    """A built-in name comes before a file of that name, which ``./`` reaches."""
    text = os.fspath(name)
    if machine := target_machine.built_in(text.strip(), catalog):
        return machine
    if os.path.exists(path := os.path.expanduser(text)) or os.path.dirname(text) or text.lower().endswith(".json"):
        return _from_report(text, stored.load(path), catalog)
    known = target_machine.built_in_names()
    hint = " ".join(filter(None, (suggestion(text.lower(), known), f"Built in: {', '.join(known)}.")))
    raise UsageError(f"unknown machine '{text}'. {hint} Or name a JSON report. {_HOW}")
