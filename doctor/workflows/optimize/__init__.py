"""``doctor optimize`` and ``doctor.optimize``."""
