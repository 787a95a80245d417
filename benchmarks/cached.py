"""``doctor`` with every result remembered, against importing torch."""

from timing import DOCTOR, in_turns, python, report

ours, theirs = in_turns(DOCTOR, python("import torch"), rounds=9)
report("`doctor`, cached", ours, "`import torch`", theirs)
