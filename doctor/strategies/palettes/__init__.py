"""Core ML packages, with a palette of its own size for each layer."""
