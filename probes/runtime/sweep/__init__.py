"""Run an ONNX model one node at a time, and go on past the nodes that fail.

That finds every culprit in one pass, gives the range of every value, computes in true float16
on a runtime that would widen it, and gives a reference for a model that no runtime loads.
"""
