"""The checks that a script imports. Those that take a live object run in its process."""
