"""What a worker does with any backend: load it, and run, time and compare models on it."""
