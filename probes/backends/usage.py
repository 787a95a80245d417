"""A path in the code that a report prints."""

from __future__ import annotations

import os


def literal(path: str) -> tuple[str, str]:
    """The import that it needs, and the expression. Reports show the home folder as ``~``."""
    home = os.path.expanduser("~").rstrip("/\\")
    if home and path.startswith(home + os.sep):
        return "import os\n", f"os.path.expanduser({'~' + path[len(home) :]!r})"
    return "", repr(path)
