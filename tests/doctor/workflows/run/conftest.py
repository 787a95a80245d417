"""Scripts from text. A line that ends in ``# fault: ID`` is where a finding with that id must point first."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from probes.backends import BACKENDS

#: With no compiler, NNCF uses plain torch and does not build its extension for a minute.
QUIET = {"CXX": "absent", **{name: value for one in BACKENDS.values() for name, value in one.environment.items()}}
HEAD = "import sys, torch; from torch import nn; F = nn.functional; torch.manual_seed(0)"
NO_TELEMETRY = 'import sys; sys.modules["openvino_telemetry"] = None'


class Script:
    def __init__(self, doctor, folder, text, name, head):
        self.path, self._doctor = folder / name, doctor
        self.path.write_text(f"{NO_TELEMETRY}\n{head}\n{textwrap.dedent(text)}", encoding="utf-8")
        self.environment = {**QUIET, "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}

    @property
    def marked(self):
        rows = enumerate(self.path.read_text(encoding="utf-8").splitlines(), 1)
        return sorted((kind, number) for number, row in rows for kind in re.findall(r"# fault: ([\w-]+)", row))

    def run(self, *options, arguments=(), env=None, program=None):
        words = (*options, *(program or [self.path.name]), *arguments)
        return self._doctor("run", "--json", *words, cwd=self.path.parent, env={**self.environment, **(env or {})})

    def assert_faults(self, *options, **more):
        """Exactly those that are marked. A note on speed depends on the CPU."""
        result = self.run(*options, **more)
        found = [one for one in result.json["findings"] if one["id"] != "slow-dtype"]
        places = sorted((one["id"], one["where"][0]["line"] if one["where"] else 0) for one in found)
        assert places == self.marked, (found, result.err)
        assert result.code == any(one["severity"] == "error" for one in found)
        return result

    def alone(self):
        environment = {**os.environ, **self.environment}
        command = [sys.executable, self.path.name]
        return subprocess.run(
            command, cwd=self.path.parent, env=environment, capture_output=True, text=True, check=False
        )


@pytest.fixture
def script(doctor, tmp_path):
    return lambda text, name="train.py", head=HEAD: Script(doctor, tmp_path, text, name, head)
