"""``doctor run``: start a program as it is, watch it, and report all that it met."""
