"""Start ``probes.<name>.main`` in any interpreter: ``python launch.py worker``.

Only this package becomes importable. The folder around it, which may be the host's site-packages,
stays off ``sys.path``. This file is in syntax that every Python reads, so an old one can say so.
"""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("it is Python " + sys.version.split()[0] + ", and the probes need 3.8 or later")
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    package = type(sys)("probes")
    package.__path__ = [here]
    sys.modules["probes"] = package
    __import__("probes." + sys.argv[1], fromlist=["main"]).main()
