"""Read and analyse ONNX graphs, with the ``onnx`` package alone. Nothing here runs a model."""
