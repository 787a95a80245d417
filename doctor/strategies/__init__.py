"""Which candidates to give the evaluator, and in which order."""
