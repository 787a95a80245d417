"""Whole models in a worker: load them, feed them, run them and compare what they give."""

#: In dB, it stands for no difference at all, which JSON could not hold as infinity. Its negative is for NaN.
PERFECT = 300.0
