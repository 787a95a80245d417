"""Does `doctor check` agree with ONNX Runtime's CPU provider on ONNX's own node tests?

Each case is run directly and then checked, with the same inputs. To spare a start for each of
some two thousand cases, the check is called in this process, with one pool of workers.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from doctor.evaluation import explaining
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import load_dataset
from doctor.models.inputs import Inputs
from doctor.models.model import open_onnx
from matrix.errors import UsageError
from matrix.session import Session
from probes.onnx_graph.types import NUMPY, code_of
from probes.runtime import npz


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def feeds_of(case):
    """None if an .npz cannot hold the case's inputs: sequences, optionals, and the types that numpy lacks."""
    ports, values = case.model.graph.input, case.data_sets[0][0]
    if not all(port.type.HasField("tensor_type") for port in ports):
        return None
    feeds = {port.name: array_of(value) for port, value in zip(ports, values, strict=False)}
    return (
        feeds
        if all(value.dtype.name in (*NUMPY, "bfloat16") or value.dtype.kind in "OU" for value in feeds.values())
        else None
    )


def as_value(array):
    if array.dtype.name == "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            np.array(array).view(np.uint16), code_of("bfloat16")
        )
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def runs_directly(path, feeds):
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        if any(value.dtype.kind in "OU" for value in feeds.values()):
            session.run(None, feeds)
        else:
            session.run_with_ort_values(None, {name: as_value(value) for name, value in feeds.items()})
    except Exception as error:
        return False, str(error)
    return True, ""


def outcome(runs, passes, found, named):
    if runs and found == ["nothing-compared"]:
        return "runs, and has no finite output for check to compare"
    if passes != runs:
        return "disagree"
    return "agree: runs" if runs else "agree: fails, node named" if named else "agree: fails as a whole"


def checked(session, path, given):
    model = open_onnx(path)
    evaluator = Evaluator.of(session, model, load_dataset(session, model, Inputs(given)), Criteria())
    faults = explaining.explain(evaluator, evaluator.evaluate(Candidate(evaluator.own_target))).faults
    return not faults, [fault.kind for fault in faults], any(fault.node for fault in faults)


def main():
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    tally, kinds = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder, Session() as session:
        path, given = str(Path(folder, "model.onnx")), str(Path(folder, "inputs.npz"))
        for case in collect_testcases():
            if sys.argv[1:] and not any(word in case.name for word in sys.argv[1:]):
                continue
            feeds = feeds_of(case)
            if feeds is None:
                tally["left out: no .npz holds the inputs"] += 1
                continue
            onnx.save(case.model, path)
            npz.save(
                given,
                {
                    name: value.astype(np.float32) if value.dtype.name == "bfloat16" else value
                    for name, value in feeds.items()
                },
            )
            runs, message = runs_directly(path, feeds)
            try:
                passes, found, named = checked(session, path, given)
            except UsageError as error:
                passes, found, named = None, [str(error)], False
            tally[result := outcome(runs, passes, found, named)] += 1
            kinds.update(set(found))
            if result == "disagree":
                print(
                    f"{case.name}: the runtime says {message[:150] or 'it runs'}; check says {found or 'it runs'}",
                    flush=True,
                )
    print(f"\nonnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}")
    for name, number in (*sorted(tally.items()), *kinds.most_common()):
        print(f"{number:6}  {name}")


if __name__ == "__main__":
    main()
