"""Models as code, and a measure of a saved package that owes nothing to the product."""

import runpy
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import probes

UNEVEN = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet, self.faint = (nn.Linear(96, 96) for _ in range(3))
        def forward(self, x):
            return self.loud(x) + 0.02 * self.faint(torch.relu(self.quiet(x)))
    model, shape = Net(), (4, 96)
"""


class Model(NamedTuple):
    source: str
    inputs: str
    module: torch.nn.Module
    shape: tuple


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """``net(code)``: the code sets ``model``, whose input is ``x``, and that input's ``shape``."""

    def write(code=UNEVEN, calls=16):
        file = tmp_path_factory.mktemp("net") / "net.py"
        body = textwrap.indent(textwrap.dedent(code), "    ")
        file.write_text(
            f"import torch\nfrom torch import nn\ndef build():\n    torch.manual_seed(0){body}"
            "    return model.eval(), torch.randn(shape)\n"
            f"def data():\n    shape = build()[1].shape\n    return [torch.randn(shape) for _ in range({calls})]\n"
        )
        module, example = runpy.run_path(str(file))["build"]()
        return Model(f"{file}:build", f"{file}:data", module, example.shape)

    return write


@pytest.fixture(scope="session")
def stored():
    """The weights that a package holds, as coremltools reads them."""
    import coremltools as ct

    def read(package):
        tools = ct.optimize.coreml
        plain = tools.decompress_weights(ct.models.MLModel(str(package), skip_model_load=True))
        found = tools.get_weights_metadata(plain, weight_threshold=0)
        return [one.val for one in found.values() if one.val.ndim > 1 and one.val.dtype.kind == "f"]

    return read


@pytest.fixture(scope="session")
def with_weights(snr):
    """The dB of a module on new inputs, when each of its matrices is replaced by the stored weight most like it."""

    def likeness(one, other):
        return np.corrcoef(one.ravel(), other.ravel())[0, 1] if one.shape == other.shape else -1

    def measure(module, shape, weights):
        ways = [way for weight in weights for way in (weight, weight.T)]
        changed = {
            name: torch.tensor(max(ways, key=lambda way: likeness(way, own.detach().numpy())).astype("float32"))
            for name, own in module.named_parameters()
            if own.ndim > 1
        }
        x = torch.randn(64, *shape[1:], generator=torch.Generator().manual_seed(7))
        with torch.no_grad():
            return snr(module(x), torch.func.functional_call(module, changed, x))

    return measure


@pytest.fixture(scope="session")
def mac(tmp_path_factory):
    """``mac(factor)``: an environment whose workers are on macOS 15. Its Core ML scales the first result by that."""

    def environment(factor=1):
        folder = tmp_path_factory.mktemp("mac")
        (folder / "sitecustomize.py").write_text(
            textwrap.dedent(f"""
                import platform, sys
                if sys.argv[-1:] == ["worker"]:
                    sys.path.append({str(Path(probes.__file__).parents[1])!r})
                    from probes.runtime import loading
                    loading.load("coreml")
                    import coremltools as ct
                    platform.mac_ver = lambda: ("15.1", ("", "", ""), "arm64")
                    def predict(self, data):
                        from probes.backends.coreml import program
                        described = self.get_spec().description
                        assert {{values.dtype.name for values in data.values()}} <= {{"float32", "int32"}}
                        results = program.opened(self.package_path).run([data[port.name] for port in described.input])
                        results[0] = results[0] * {factor}
                        return {{port.name: one.astype("float16") for port, one in zip(described.output, results)}}
                    ct.models.MLModel.predict = predict
            """)
        )
        return {"PYTHONPATH": str(folder), "DOCTOR_CACHE_DIR": str(folder)}

    return environment
