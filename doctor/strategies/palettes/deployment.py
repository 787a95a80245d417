"""The oldest system that a package must run on, and whether a budget can be met there."""

import re

from doctor.strategies.goal import Goal
from doctor.wording import listed, pip
from matrix import atlas
from matrix.errors import UsageError
from matrix.session import Session
from probes.backends.coreml import BACKEND as COREML
from probes.backends.coreml import targets
from probes.backends.coreml.targets import NAMES, PALETTES, PROGRAMS, RELEASES, THREE_BITS, palettes, title

_WITHOUT_PALETTES = 17


def _newest_known(session: Session) -> int:
    """To the coremltools here. That it is absent is said elsewhere."""
    installed = session.stack.packages.get("coremltools")
    return targets.newest_known(atlas.parse_version(installed)[0]) if installed else max(RELEASES)


def _named(name: str) -> int:
    spelled = re.sub(r"[\s_-]", "", re.sub(r"(?<=\d)[._]\d+$", "", name)).lower()
    if found := {known.lower(): number for known, number in NAMES.items()}.get(spelled):
        return found
    known = ", ".join(title(number) for number in RELEASES if number >= PROGRAMS)
    raise UsageError(f"unknown target '{name}'. Known: {known}, and the watchOS and tvOS of those years.")


def _sizes(target: int) -> str:
    return f"{listed(map(str, palettes(target)), 'or')} bits"


def check(session: Session, goal: Goal) -> None:
    target = _named(goal.oldest_os) if goal.oldest_os else min(THREE_BITS, _newest_known(session))
    if target > _newest_known(session):
        raise UsageError(
            f"--target {goal.oldest_os} needs coremltools {RELEASES[target].coremltools}. The one here goes up to "
            f"{title(_newest_known(session))}. Upgrade it with: {pip(session.environment, 'install -U coremltools')}"
        )
    if goal.bits and goal.bits < 16 and target < PALETTES:
        raise UsageError(
            f"{goal.oldest_os or title(target)} is too old for --bits {goal.bits:g}: it has no palettes. "
            f"{title(PALETTES)} has them of {_sizes(PALETTES)}, and {title(THREE_BITS)} also of 3."
        )
    if target < PROGRAMS:
        raise UsageError(f"{goal.oldest_os} is too old for an .mlpackage, which needs {title(PROGRAMS)} or later.")
    if goal.bits and goal.bits < 1:
        raise UsageError(
            f"no palette meets --bits {goal.bits:g}: each has {_sizes(target)}. Any average from 1 to 16 is possible."
        )


def choose(session: Session, goal: Goal) -> int:
    """Unless one is named: the first with every palette, but none that this Mac could not verify."""
    if goal.oldest_os:
        return _named(goal.oldest_os)
    runnable = session.executor(COREML.name, "Reading").run(targets.newest_here)
    wanted = THREE_BITS if goal.needs_palettes else _WITHOUT_PALETTES
    return min(wanted, _newest_known(session), runnable if runnable >= PALETTES else wanted)
