"""Build small ONNX models without the ``onnx`` package, which the stack under test may lack."""
