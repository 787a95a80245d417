"""``doctor --no-cache`` against one process that only imports the five backends."""

from timing import DOCTOR, in_turns, python, report

from probes.backends import BACKENDS

imports = python("import " + ", ".join(spec.module for spec in BACKENDS.values()))
ours, theirs = in_turns([*DOCTOR, "--no-cache"], imports, rounds=5)
report("`doctor --no-cache`", ours, "importing the five backends", theirs)
