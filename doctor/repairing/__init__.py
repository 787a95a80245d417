"""Rewrite an ONNX model, on onnx-ir, so that it loads and is right on a target."""
