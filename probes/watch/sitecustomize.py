"""Python imports this as it starts, from a folder that ``doctor run`` has put first on ``PYTHONPATH``.

It leaves ``sys.path`` as it would be without that folder, and runs the ``sitecustomize`` that it hides.
This file is in syntax that every Python reads.
"""

import os
import sys

if __name__ == "sitecustomize":
    here = os.path.dirname(os.path.abspath(__file__))
    is_our_worker = sys.argv[0].endswith(os.sep + os.path.join("probes", "launch.py")) if hasattr(sys, "argv") else True
    try:
        if sys.version_info >= (3, 8) and not is_our_worker and "OPTDOCTOR_WATCH" in os.environ:
            from probes.watch import startup

            startup.start()
    finally:
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
        ours = sys.modules.pop(__name__)
        try:
            __import__(__name__)
        except ImportError:
            sys.modules[__name__] = ours
