"""Whole models in a worker: load them, feed them, run them and compare what they give."""
