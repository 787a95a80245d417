"""``doctor check``."""
