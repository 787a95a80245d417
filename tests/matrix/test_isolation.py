"""Whatever a backend does costs a cell, and no worker outlives the command."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from dataclasses import replace

import psutil
import pytest

from matrix.jobs import Call, Job
from matrix.session import Session, Settings

CELLS = ("matrix", "--backend=onnxruntime", "--device=cpu", "--dtype=float32", "--op=matmul,softmax,add", "--json")


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed", "the process died"),
        ("print('last words', flush=True); os._exit(7)", "crashed", "exit status 7)\nlast words"),
        ("time.sleep(600)", "timeout", "no answer in 3 s"),
        ("raise RuntimeError('not today')", "unsupported", "RuntimeError: not today"),
        ("""os.write(1, b'@optdoctor {"status": "wrong"}\\n\\xff' * 50000); sys.stdin.read()""", "ok", ""),
    ],
    ids=["segfault", "exit", "hang", "refusal", "noise"],
)
def test_a_fault_costs_one_cell(doctor, on_softmax, fault, status, said):
    result = doctor(*CELLS, "--timeout=3", env=on_softmax(fault))
    statuses = {cell["op"]: cell["status"] for cell in result.cells.values()}
    assert statuses == {"matmul": "ok", "softmax": status, "add": "ok"}
    assert said in result.cells["onnxruntime/cpu/float32/softmax"]["message"]
    assert (result.code, result.err) == (0, "")


def test_noise_at_start_up(doctor, in_workers):
    result = doctor(*CELLS, env=in_workers("print('welcome', end='', flush=True)"))
    assert [cell["status"] for cell in result.cells.values()] == ["ok"] * 3


def test_a_cell_is_not_blamed_for_an_earlier_cells_damage(doctor, in_workers):
    env = in_workers("""
        import onnxruntime
        real, seen = onnxruntime.InferenceSession.__init__, []
        def start(self, model, *arguments, **options):
            if any(b"Softmax" in earlier for earlier in seen):
                os.abort()
            seen.append(model)
            real(self, model, *arguments, **options)
        onnxruntime.InferenceSession.__init__ = start
    """)
    assert [cell["status"] for cell in doctor(*CELLS, env=env).cells.values()] == ["ok"] * 3


@pytest.mark.parametrize(("line", "status"), [("raise failure", "unsupported"), ("pass", "ok")])
def test_a_failure_that_stays_in_the_process_is_not_held_against_later_cells(doctor, spoilt_by_softmax, line, status):
    cells = doctor(*CELLS, env=spoilt_by_softmax(line)).cells.values()
    assert {cell["op"]: cell["status"] for cell in cells} == {"matmul": "ok", "softmax": status, "add": "ok"}


def test_a_bug_of_ours_is_an_error_and_is_not_cached(doctor, in_workers):
    env = in_workers("import numpy.random, onnxruntime; numpy.square = None")
    for _ in range(2):
        result = doctor(*CELLS, env=env)
        assert {(cell["status"], cell["cached"]) for cell in result.cells.values()} == {("error", False)}
    assert "probe-error" in result.findings


def _eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker that hangs holding the GIL")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_no_worker_outlives_the_command(doctor, on_softmax, tmp_path, name, code):
    hanging, temporary = tmp_path / "hanging", tmp_path / "temporary"
    temporary.mkdir()
    env = on_softmax(f"open({str(hanging)!r}, 'w'); ctypes.PyDLL(None).sleep(120)")
    command = psutil.Popen(
        [sys.executable, "-m", "doctor", *CELLS],
        env={**os.environ, **env, "TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    _eventually(hanging.exists)
    workers = command.children(recursive=True)
    command.send_signal(getattr(signal, name))
    assert b"Traceback" not in command.communicate(timeout=60)[1]
    assert command.returncode == code
    assert workers
    _eventually(lambda: all(map(_is_gone, workers)))
    if name == "SIGKILL":  # then the next run clears up
        doctor(*CELLS, "--no-cache", env={"TMPDIR": temporary})
    assert not list(temporary.iterdir())


def test_the_hosts_packages_never_reach_another_interpreter(doctor, stack, on_softmax, tmp_path):
    seen = tmp_path / "path.json"
    env = on_softmax(f"import json; open({str(seen)!r}, 'w').write(json.dumps(sys.path))")
    site_packages = os.path.join(os.path.dirname(stack("py38")), "..", "lib", "python3.8", "site-packages")
    before = os.listdir(site_packages)
    assert doctor(*CELLS, "--python", stack("py38"), env=env).code == 0
    import probes

    path = json.loads(seen.read_text())
    assert not {sysconfig.get_path("purelib"), probes.__path__[0], os.path.dirname(probes.__path__[0])} & set(path)
    assert os.listdir(site_packages) == before


def test_workers_live_on_unless_a_fresh_one_is_asked_for():
    with Session(Settings(use_cache=False, jobs=1)) as session:
        shared = Job("onnxruntime", Call(os.getpid))
        jobs = shared, replace(shared, fresh=True), shared
        first, fresh, second = (session.submit([job])[0].result() for job in jobs)
        assert first == second != fresh
        assert not psutil.pid_exists(fresh)
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize("name", [None, "2023"])
def test_no_compiler_and_no_telemetry(doctor, stack, in_workers, tmp_path, name):
    home, started = tmp_path / "home", tmp_path / "started"
    home.mkdir()
    started.touch()
    env = in_workers(f"""
        del os.environ["ORT_DISABLE_TELEMETRY"]
        def note(event, arguments):
            if event in ("subprocess.Popen", "socket.getaddrinfo", "socket.connect"):
                with open({str(started)!r}, "a") as file:
                    print(event, arguments[:2], file=file)
        sys.addaudithook(note)
    """)
    env.update(HOME=home, USERPROFILE=home, XDG_CACHE_HOME=home)
    env["MPLCONFIGDIR"] = tmp_path / "fonts"  # NNCF 2 imports matplotlib, which keeps a list of fonts
    python = ("--python", stack(name)) if name else ()
    result = doctor("--op=matmul,autocast_statistics,onnx_export", *python, "--no-cache", "--json", env=env, cwd=home)
    assert result.cells["nncf/cpu/float16/autocast_statistics"]["fallback"]["verified"]
    assert not [word for word in ("ninja", "c++", "g++", "socket") if word in started.read_text()]
    assert [path for path in home.rglob("*") if path.is_file()] == []
