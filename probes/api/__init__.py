"""The types that cross the pipe to a worker, and what a backend must give. Nothing here imports numpy."""
