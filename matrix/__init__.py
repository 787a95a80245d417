"""Which cells, run where, and remembered how."""
