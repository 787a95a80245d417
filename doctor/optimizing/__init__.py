"""Build the candidate paths of a model, verify and time them, and keep the best."""
