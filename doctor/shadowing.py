"""``matrix`` and ``probes`` are common names, and a user's own file can hide ours."""

import os
import sys


def complaint() -> str:
    """One line that names the file in the way, or nothing."""
    for package, witness in (("matrix", "session.py"), ("probes", "launch.py")):
        specs = (finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        spec = getattr(sys.modules.get(package), "__spec__", None) or next(filter(None, specs), None)
        origin = spec and spec.origin
        if origin and not (
            origin.endswith("__init__.py") and os.path.exists(os.path.join(os.path.dirname(origin), witness))
        ):
            return f"{origin} hides optdoctor's own package '{package}'. Rename it, or run from another folder."
    return ""
