"""Watch a program's use of torch."""
