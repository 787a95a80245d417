"""The oldest system that a package must run on, and whether a budget can be met there."""

from __future__ import annotations

import re

from doctor.findings.evidence import pip
from doctor.optimizing.goal import Goal
from doctor.wording import listed
from matrix.errors import UsageError
from matrix.lab import Lab
from probes.backends.coreml.targets import NAMES, PALETTES, PROGRAMS, RELEASES, THREE_BITS, palettes, title

_WITHOUT_PALETTES = 17


def newest_known(lab: Lab) -> int:
    """To the coremltools here. That it is absent is said elsewhere."""
    major = int(lab.stack.packages.get("coremltools", "").partition(".")[0] or 99)
    return max(number for number, (*_, first) in RELEASES.items() if first <= max(major, 4))


def _named(name: str) -> int:
    spelled = re.sub(r"[\s_-]", "", re.sub(r"(?<=\d)[._]\d+$", "", name)).lower()
    if found := {known.lower(): number for known, number in NAMES.items()}.get(spelled):
        return found
    known = ", ".join(title(number) for number in RELEASES if number >= PROGRAMS)
    raise UsageError(f"unknown target '{name}'. Known: {known}, and the watchOS and tvOS of those years.")


def _sizes(target: int) -> str:
    return f"{listed(map(str, palettes(target)), 'or')} bits"


def check(lab: Lab, goal: Goal) -> None:
    target = _named(goal.target) if goal.target else min(THREE_BITS, newest_known(lab))
    if target > newest_known(lab):
        raise UsageError(
            f"--target {goal.target} needs coremltools {RELEASES[target][2]}. The one here goes up to "
            f"{title(newest_known(lab))}. Upgrade it with: {pip(lab.environment, 'install -U coremltools')}"
        )
    if goal.bits and goal.bits < 16 and target < PALETTES:
        raise UsageError(
            f"{goal.target or title(target)} is too old for --bits {goal.bits:g}: it has no palettes. "
            f"{title(PALETTES)} has them of {_sizes(PALETTES)}, and {title(THREE_BITS)} also of 3."
        )
    if target < PROGRAMS:
        raise UsageError(f"{goal.target} is too old for an .mlpackage, which needs {title(PROGRAMS)} or later.")
    if goal.bits and goal.bits < 1:
        raise UsageError(
            f"no palette meets --bits {goal.bits:g}: each has {_sizes(target)}. Any average from 1 to 16 is possible."
        )


def choose(lab: Lab, goal: Goal, runnable: int) -> int:
    """Unless one is named: the first with every palette, but none that this Mac could not verify."""
    if goal.target:
        return _named(goal.target)
    wanted = THREE_BITS if goal.bits or goal.fidelity is not None else _WITHOUT_PALETTES
    return min(wanted, newest_known(lab), runnable if runnable >= PALETTES else wanted)
