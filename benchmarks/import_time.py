"""``import doctor`` against an interpreter that does nothing."""

from timing import in_turns, python, report

ours, theirs = in_turns(python("import doctor"), python("pass"), rounds=50)
report("`import doctor`", ours, "`python -c pass`", theirs)
