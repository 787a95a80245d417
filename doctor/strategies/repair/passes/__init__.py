"""One rewrite of an ONNX graph a file."""
