"""What the kernel registry in the onnxruntime-gpu wheel declares of CUDA.

Reading it starts every provider, and that crashes without a GPU. So NVIDIA's libraries are replaced by ones in which
every function does nothing. That needs Linux, gcc and binutils.
"""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from matrix.catalog import Catalog
from probes import dtypes
from probes.api.outcome import Cell, Outcome, Status
from probes.onnx_graph.expression import BFLOAT16_OPSET, op_types
from probes.ops import OPS

_FOLDER = "import importlib.util as util; print(*util.find_spec('onnxruntime').submodule_search_locations)"
_REGISTRY = """
import json, onnxruntime
kernels = onnxruntime.capi._pybind_state.get_all_opkernel_def()
cuda = [[one.domain, one.op_name, one.version_range, one.type_constraints] for one in kernels if "CUDA" in one.provider]
print(json.dumps([onnxruntime.__version__, cuda]))
"""
_SPELLING = {"float32": "float", "float64": "double"}


def _output(*command: object, **variables: str) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, env={**os.environ, **variables})


def _write_idle_libraries(python: str, folder: str) -> None:
    providers = list(Path(_output(python, "-c", _FOLDER).strip(), "capi").glob("*providers_[ct]*.so"))
    symbols = set(re.findall(r" U (\w+)(?:@(lib\S+))?$", _output("nm", "-Du", *providers), re.MULTILINE))
    for library in set(re.findall(r"\[(lib(?:cu|nv).*)\]", _output("readelf", "-d", *providers))):
        own = [name for name, home in symbols if home in (library, "") and name != "Provider_GetHost"]
        source = "".join(f"long {name}() {{ return 0; }}\n" for name in own)
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, f"-Wl,-soname,{library},--default-symver"]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)


def registry(python: str) -> tuple[str, list[Any]]:
    """The release, and each CUDA kernel's domain, op, opsets and types."""
    with tempfile.TemporaryDirectory() as folder:
        _write_idle_libraries(python, folder)
        version, kernels = json.loads(
            _output(python, "-c", _REGISTRY, LD_LIBRARY_PATH=folder, ORT_DISABLE_TELEMETRY="1")
        )
    return version, kernels


def _has_kernel(kernels: list[Any], domain: str, node: str, opset: int, dtype: str) -> bool:
    since, constraint = 1, "T"
    if not domain:
        schema = onnx.defs.get_schema(node, opset)
        since, constraint = schema.since_version, schema.inputs[1 if node == "Where" else 0].type_str
    return any(
        (first == since or first <= since <= last < 1000)
        and f"tensor({_SPELLING.get(dtype, dtype)})" in (types.get(constraint) or next(iter(types.values()), ()))
        for own_domain, name, (first, last), types in kernels
        if (own_domain, name) == (domain, node)
    )


def _may_be_spelled_out(domain: str, node: str, opset: int) -> bool:
    """The runtime replaces such a node by the others that define it."""
    schema = None if domain else onnx.defs.get_schema(node, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))  # type: ignore[attr-defined]


def for_cuda(on_cpu: Mapping[Cell, Outcome], catalog: Catalog, kernels: list[Any]) -> Iterator[Outcome]:
    """A node that CUDA lacks goes to the CPU, so that cell is as the CPU's is."""
    for on_the_cpu, outcome in on_cpu.items():
        cell, op = on_the_cpu._replace(device="cuda"), OPS[on_the_cpu.op]
        if catalog.is_quantized(cell) or cell.dtype not in dtypes.ALL:
            continue
        opsets = {op.opset, max(op.opset, BFLOAT16_OPSET)} if cell.dtype == "bfloat16" else {op.opset}
        lacking = [
            node
            for node in op_types(op.onnx or "")
            if not any(_has_kernel(kernels, *node, one, cell.dtype) for one in opsets)
        ]
        if not lacking:
            yield Outcome(cell, Status.OK)
        elif all(_may_be_spelled_out(*node, op.opset) for node in lacking):
            continue
        elif outcome.works():
            yield Outcome(cell, Status.EMULATED, None, "no CUDA kernel is listed, and the CPU has one", "cpu")
        elif outcome.status is Status.UNSUPPORTED:
            yield Outcome(cell, Status.UNSUPPORTED, "load", "no CUDA kernel is listed, and the CPU has none")
