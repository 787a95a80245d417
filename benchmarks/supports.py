"""A cached ``doctor.supports`` against importing torch, each timed inside a new process with its imports."""

import subprocess

from timing import python, report

SUPPORTS = "import doctor; assert doctor.supports('conv2d', dtype='float32')"


def inside(code: str) -> float:
    timed = f"import time; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
    return float(subprocess.run(python(timed), capture_output=True, check=True).stdout)


pairs = [(inside(SUPPORTS), inside("import torch")) for _ in range(10)][1:]
ours, theirs = zip(*pairs, strict=True)
report("`import doctor` and a cached `supports`", ours, "`import torch`", theirs)
