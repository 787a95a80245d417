"""Ops in plain numpy, written from their definitions. No backend has a hand in these results."""
