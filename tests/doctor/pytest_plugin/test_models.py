"""A project's models as tests, on several stacks, and the recipes of ``docs/ci.md``."""

import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PAGE = (Path(__file__).parents[3] / "docs" / "ci.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the recipes are for a POSIX shell")


@pytest.fixture
def shell(tmp_path, model, normal):
    """In a project with the page's files."""
    for _, body in BLOCKS:
        if named := re.match(r"# (\w+\.\w+)\n", body):
            (tmp_path / named[1]).write_text(body)
    model("g (float[n, 8] x) => (float[n, 8] y) { y = CumSum(x, axis) }", axis=1)
    np.savez(tmp_path / "x.npz", x=normal(4, 8))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(command, code=0):
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        assert done.returncode == code, (command, done.stdout, done.stderr)
        return done.stdout

    return run


def test_the_commands(shell, tmp_path):
    commands = [line for language, body in BLOCKS if language == "sh" for line in body.splitlines()]
    assert len(commands) > 8
    for command in commands:
        shell(command)
    assert 'classname="models" name="ranker" />' in (tmp_path / "models.xml").read_text()


def test_tox_on_two_releases(shell, tmp_path):
    """The last environment takes this one's pytest, to spare an install."""
    shell("doctor check --record")
    printed = shell("tox -x testenv:report.deps= -x testenv:report.allowlist_externals=pytest -x testenv.pass_env=*")
    assert re.search(r"new +old\nranker +✓ passes +✓ passes", printed)
    report = (tmp_path / "stacks.md").read_text(encoding="utf-8")
    assert all(part in report for part in ("onnxruntime 1.20.1", "onnxruntime 1.23.2", "| new | old |"))


def test_a_stack_that_loses_a_path_fails_its_item(shell, model, stack, tmp_path):
    model("g (float[n, 8] x) => (float[n, 8] y) { y = CumSum(x, axis) }", axis=[1, 1])
    shell(f"doctor check --record --python {stack('py38')}")
    gateways = f"--dist each --tx popen//id=new --tx popen//id=old//python={stack('py38')}"
    cells = "--doctor-matrix --doctor-backend ort --doctor-op add --doctor-dtype int64"
    printed = shell(f"pytest --doctor-models {cells} {gateways} --doctor-report r.json --doctor-report r.html", 1)
    assert "1 failed, 3 passed" in printed
    assert "Since the baseline" in printed
    report = json.loads((tmp_path / "r.json").read_text())
    assert {one["stack"]: one["ok"] for one in report["models"]} == {"new": False, "old": True}


@pytest.fixture
def ssh_config(tmp_path):
    """For a server of the test's own on loopback, which it calls ``there``."""
    if not SSHD:
        pytest.skip("sshd is not installed")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    client = {"HostName": "127.0.0.1", "Port": port, "User": getpass.getuser(), "IdentityFile": tmp_path / "user"}
    client.update(UserKnownHostsFile=tmp_path / "known", BatchMode="yes", ConnectionAttempts=10)
    (tmp_path / "ssh_config").write_text("Host there\n" + "".join(f"{key} {value}\n" for key, value in client.items()))
    settings = {"ListenAddress": f"127.0.0.1:{port}", "AuthorizedKeysFile": tmp_path / "user.pub", "PidFile": "none"}
    passed_on = (f"{name}={os.environ[name]}" for name in ("DOCTOR_CACHE_DIR", "PYTHONPATH") if name in os.environ)
    settings.update(StrictModes="no", PasswordAuthentication="no", UsePAM="no", SetEnv=" ".join(passed_on))
    options = [f"-o{key}={value}" for key, value in settings.items()]
    with subprocess.Popen([SSHD, "-D", "-f", os.devnull, "-h", tmp_path / "host", *options]) as server:
        try:
            yield tmp_path / "ssh_config"
        finally:
            server.terminate()


def test_the_ssh_gateway(shell, ssh_config, tmp_path):
    shell("doctor check --record")
    far = f"ssh=there//ssh_config={ssh_config}//id=far//python={sys.executable}//chdir={tmp_path}"
    cells = "--doctor-matrix --doctor-backend ort --doctor-op add --doctor-dtype int64"
    printed = shell(f"pytest --doctor-models {cells} --dist each --tx popen//id=here --tx {far}")
    assert re.search(r"far +here\nranker +✓ passes +✓ passes", printed)
    assert "onnxruntime/cpu far" in printed
