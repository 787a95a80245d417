"""``explain`` in this process, which is fast enough to try each log in many forms."""

import pytest

from doctor.cli.commands import explain as command
from doctor.cli.parser import parse


@pytest.fixture
def explain(tmp_path):
    """``explain(text or bytes)`` gives the findings in their JSON form. It runs no cell."""

    def run(log):
        path = tmp_path / "pasted.log"
        path.write_bytes(log if isinstance(log, bytes) else log.encode())
        return command.run(parse(["explain", str(path), "--no-run"])).document()["findings"]

    return run
