"""A careless user on a bad day: odd files and consoles, no network, kills, a full disk, and the limits."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

ORT = ("--backend", "onnxruntime", "--device", "cpu")
COMMAND = (sys.executable, "-m", "doctor")
ON_A_WHOLE_MODEL = """
    import onnxruntime
    real = onnxruntime.InferenceSession.__init__
    def start(self, model, *arguments, **options):
        if isinstance(model, str):
            {}
        real(self, model, *arguments, **options)
    onnxruntime.InferenceSession.__init__ = start
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's limits, signals or loader")


@pytest.fixture
def net(model, normal):
    return model("m (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=normal(256, 256))


def limited(arguments, cwd, **limits):
    import resource

    def apply():
        for name, value in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (value, value))

    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    options = {"cwd": cwd, "env": environment, "capture_output": True, "text": True, "preexec_fn": apply}
    return subprocess.run([*COMMAND, *map(str, arguments)], check=False, timeout=120, **options)


def snapshot(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", [("check",), ("repair", "-o", "out.onnx"), ("optimize", "-o", "out")])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.onnx", b"", "empty"),
        ("a.onnx", b"\x08\x08\x12\x07pyt", "cut off"),
        ("a.onnx", b"<!DOCTYPE html><html>404", "web page"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 9\n", "Git LFS"),
        ("a.xml", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.pt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.docx", b"words", "not a kind of model"),
        ("a.onnx", None, "folder"),
    ],
)
def test_what_is_no_model_is_named(refused, tmp_path, monkeypatch, command, name, content, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir() if content is None else (tmp_path / name).write_bytes(content)
    message = refused(*command, name)
    assert name in message and cause in message
    assert os.listdir() == [name]


def test_a_hub_folder_whose_weights_are_a_pointer(refused, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    message = refused("check", tmp_path)
    assert "model.safetensors" in message and "git lfs pull" in message


def test_odd_names_links_and_a_narrow_windows_console(net, tmp_path):
    folder = tmp_path / "mes modèles 模型"
    folder.mkdir()
    (folder / "Réseau 1.ONNX").symlink_to(net)
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252", "COLUMNS": "80"}
    for command in (("check",), ("repair", "-o", "réparé.onnx"), ("optimize", "-o", "rapide 模")):
        done = subprocess.run(
            [*COMMAND, *command, "Réseau 1.ONNX", *ORT], cwd=folder, env=environment, capture_output=True, check=True
        )
        assert "é" in done.stdout.decode("cp1252")
        assert (
            max(len(line) for line in done.stdout.splitlines() if b"onnxruntime.Inf" not in line) <= 80
        )  # code stays whole


@linux_only
def test_closed_pipes_stop_nothing(net, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [*COMMAND, "optimize", net, "-o", tmp_path / "out", *ORT, "--report", tmp_path / "r.json"]
    assert subprocess.run(arguments, stdout=writer, stderr=writer, check=False).returncode == 0
    assert (tmp_path / "out" / "model.onnx").exists() and (tmp_path / "r.json").exists()


@linux_only
@pytest.mark.parametrize(("command", "output"), [("repair", "out.onnx"), ("optimize", "out")])
def test_a_full_disk_and_a_kill_leave_the_earlier_output_whole(doctor, in_workers, net, tmp_path, command, output):
    work, temporary = tmp_path / "work", tmp_path / "tmp"
    for folder in (work, temporary):
        folder.mkdir()
    arguments = (command, net, "-o", output, *ORT)
    assert doctor(*arguments, cwd=work).code == 0
    before = snapshot(work)

    full = limited(arguments, work, fsize=100_000)
    assert (full.returncode, snapshot(work)) == (2, before), full.stderr
    assert "too large" in full.stderr.splitlines()[-1]

    hook = ON_A_WHOLE_MODEL.format(f"open({str(tmp_path / 'started')!r}, 'w'); __import__('time').sleep(60)")
    environment = {**os.environ, **in_workers(hook), "TMPDIR": str(temporary)}
    running = subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=work, env=environment)
    deadline = time.monotonic() + 60
    while not (tmp_path / "started").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    running.send_signal(signal.SIGKILL)
    running.wait()
    assert before.items() < snapshot(work).items()
    assert doctor(*arguments, cwd=work, env={"TMPDIR": temporary}).code == 0
    assert (os.listdir(work), os.listdir(temporary)) == ([output], [])


@linux_only
def test_a_worker_killed_for_memory_blames_no_node(doctor, in_workers, net, tmp_path):
    hook = ON_A_WHOLE_MODEL.format("os.kill(os.getpid(), 9)")
    done = doctor("optimize", net, "-o", tmp_path / "out", *ORT, "--json", env=in_workers(hook))
    assert (done.code, (tmp_path / "out").exists()) == (1, False)
    assert "memory" in done.out
    assert not any(finding["nodes"] for finding in done.json["findings"])


def nested_functions(depth, width):
    functions = [
        helper.make_function(
            "own",
            f"f{level}",
            ["v0"],
            [f"v{width}"],
            [
                helper.make_node(
                    f"f{level - 1}" if level else "Relu", [f"v{at}"], [f"v{at + 1}"], domain="own" * bool(level)
                )
                for at in range(width)
            ],
            [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)],
        )
        for level in range(depth)
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy"]
    graph = helper.make_graph([helper.make_node(f"f{depth - 1}", ["x"], ["y"], domain="own")], "g", *ends)
    return helper.make_model(graph, functions=functions, opset_imports=functions[0].opset_import, ir_version=8)


@linux_only
def test_the_limits_are_refused_within_two_gigabytes_and_twenty_seconds(model, tmp_path):
    onnx.save(nested_functions(40, 2), tmp_path / "bomb.onnx")
    onnx.save(nested_functions(70, 1), tmp_path / "deep.onnx")
    flat = nested_functions(1, 1)
    one_more = onnx.ModelProto(graph=onnx.GraphProto(node=[helper.make_node("Relu", ["x"], ["y"])])).SerializeToString()
    (tmp_path / "long.onnx").write_bytes(flat.SerializeToString() + one_more * 1_000_000)
    model("m (float[99999, 99999] x) => (float[99999, 99999] y) { y = Relu(x) }", name="wide.onnx")
    with open(tmp_path / "log.txt", "wb") as file:
        file.truncate(257 << 20)
    refusals = {"bomb.onnx": "1,000,000", "long.onnx": "1,000,000", "deep.onnx": "64", "wide.onnx": "4 GB"}
    tries = [(("check", name, *ORT), limit) for name, limit in refusals.items()] + [(("explain", "log.txt"), "256 MB")]
    for arguments, limit in tries:
        done = limited(arguments, tmp_path, cpu=20, data=2 << 30)
        assert (done.returncode, limit in done.stderr) == (2, True), done.stderr


def test_inputs_that_hold_a_pickle_are_not_loaded(refused, net, npz, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "pickles" in refused("check", net, "--inputs", npz(x=np.array([Trap()])), *ORT)
    assert not (tmp_path / "ran").exists()


@linux_only
def test_no_connection_is_opened_unless_a_hub_model_is_named(doctor, net, tmp_path):
    """Below Python, where a native library's telemetry would show too. The spy lets nothing through."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    spy = """
        #include <errno.h>
        #include <netdb.h>
        #include <stdio.h>
        #include <stdlib.h>
        static void note(const char *what) { FILE *log = fopen(getenv("SPY"), "a"); fputs(what, log); fclose(log); }
        int connect(int fd, const struct sockaddr *to, socklen_t size) {
            if (to->sa_family == AF_INET || to->sa_family == AF_INET6) note("connect ");
            errno = ENETUNREACH;
            return -1;
        }
        int getaddrinfo(const char *name, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
            note(name);
            return EAI_AGAIN;
        }
    """
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "spy.so"], input=spy, text=True, check=True)
    log = tmp_path / "spy.log"
    environment = {"LD_PRELOAD": tmp_path / "spy.so", "SPY": log, "HOME": tmp_path, "HF_HOME": tmp_path}
    assert doctor("--op", "add,conv2d", "--no-cache", env=environment).code == 0
    assert doctor("optimize", net, "-o", tmp_path / "out", "--goal", "size", env=environment).code == 0
    assert not log.exists()
    offline = doctor("check", "nobody/nothing", env={**environment, "HF_ENDPOINT": "http://hub.invalid"})
    assert log.exists()
    assert (offline.code, len(offline.err.splitlines())) == (2, 1)
    assert "nobody/nothing" in offline.err and "out of reach" in offline.err


def test_a_hub_id_that_does_not_exist(doctor, tmp_path):
    from http.server import BaseHTTPRequestHandler, HTTPServer
    from threading import Thread

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        done = doctor("check", "nobody/nothing", env={"HF_ENDPOINT": address, "HF_HOME": tmp_path, "NO_PROXY": "*"})
        server.shutdown()
    assert (done.code, len(done.err.splitlines())) == (2, 1)
    assert "nobody/nothing" in done.err and "no such model" in done.err


def test_a_full_temporary_folder_is_named(refused, net, monkeypatch):
    def no_room(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("probes.runtime.npz.save", no_room)
    assert "TMPDIR" in refused("check", net, *ORT)
