"""One ONNX Runtime cell of the full matrix against one case of ONNX's own node tests.

Each side is a whole process over its number of cases, with start-up, inputs and references.
"""

import json
import subprocess

from timing import DOCTOR, in_turns, python, report

MATRIX = [*DOCTOR, "matrix", "--backend", "onnxruntime", "--device", "cpu", "--no-cache", "--json"]
NODE_TESTS = python("""
import unittest, onnx.backend.test, onnxruntime.backend
group = onnx.backend.test.BackendTest(onnxruntime.backend).test_cases["OnnxBackendNodeModelTest"]
suite = unittest.TestSuite(group(name) for name in dir(group) if name.startswith("test") and name.endswith("_cpu"))
print(suite.run(unittest.TestResult()).testsRun)
""")


def output(command: list[str]) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout


cells, cases = len(json.loads(output(MATRIX))["cells"]), int(output(NODE_TESTS).split()[-1])
ours, theirs = in_turns(MATRIX, NODE_TESTS, rounds=5)
report(
    f"One of {cells:,} ONNX Runtime cells",
    [seconds / cells for seconds in ours],
    f"one of {cases:,} node tests",
    [seconds / cases for seconds in theirs],
)
