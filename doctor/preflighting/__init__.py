"""The checks that a script imports. Those that touch a live object reach ``probes`` by name."""
