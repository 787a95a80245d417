"""All that touches a backend. Runs in the interpreter under test: Python 3.8 or later, with numpy."""
