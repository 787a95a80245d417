"""`doctor run`: how a program is started, followed into its processes, and ended."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest

from doctor.workflows.run.process import copy_watcher

WITH_CHILDREN = """
    import os, subprocess, time
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    with open("pids.draft", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    os.replace("pids.draft", "pids")
    time.sleep(600)
"""


def survivors(folder):
    time.sleep(0.5)
    pids = [int(word) for word in (folder / "pids").read_text().split()]
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_workers_threads_and_children_are_watched(script):
    script("""
        import subprocess, threading
        x = torch.ones(2, 2).half()
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.cdist(x, x)  # fault: no-kernel
        def in_thread():
            torch.fft.fft(x)  # fault: no-kernel
            {}["absent"]  # fault: uncaught-error
        if sys.argv[1:]:
            x.bfloat16().numpy()  # fault: not-for-numpy
        elif __name__ == "__main__":
            for method in torch.multiprocessing.get_all_start_methods()[:2]:
                loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method)
                assert len(list(loader)) == 4
            thread = threading.Thread(target=in_thread)
            thread.start(), thread.join()
            subprocess.run([sys.executable, __file__, "child"], check=True)
            subprocess.run([sys.executable, "-c", "import absent"])
    """).assert_faults()


@pytest.mark.parametrize(
    "words", [("-m", "train"), ("--", "python", "train.py"), ("--", "accelerate", "launch", "--cpu", "train.py")]
)
def test_the_ways_to_start(script, words):
    program = script("""
        assert sys.argv[1:] == ["--json", "--steps", "-m"]
        torch.cdist(*torch.ones(2, 2, 2).half())  # fault: no-kernel
        raise KeyError("last")  # fault: uncaught-error
    """)
    program.assert_faults("--python", sys.executable, program=words, arguments=["--json", "--steps", "-m"])


def test_the_program_finds_python_as_it_would_alone(script, tmp_path):
    (tmp_path / "probes.py").write_text("NAME = 'mine'")
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks" / "sitecustomize.py").write_text("NAME = 'hook'")
    program = script("import probes, sitecustomize; print(probes.NAME, sitecustomize.NAME, sys.path, __name__)")
    program.environment["PYTHONPATH"] = str(tmp_path / "hooks")
    printed = program.alone().stdout
    assert printed.startswith("mine hook")
    command = [sys.executable, "-P" if sys.version_info >= (3, 11) else "-I", "-m", "doctor", "run", "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, **program.environment}, capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith(printed)


def test_an_old_python_with_nothing_of_ours(script, stack):
    result = script("import onnxruntime; onnxruntime.InferenceSession('absent.onnx')", head="").run(
        "--python", stack("py38")
    )
    assert (result.code, result.json["environment"]["python"][:3]) == (1, "3.8")
    assert [one["where"] for one in result.json["findings"]] == [[{"file": "train.py", "line": 3}]]


def test_the_exit_status(script, tmp_path):
    program = script("sys.exit(7)", head="")
    assert (program.run("--fix").code, program.run("--report", "run.xml").code) == (7, 1)
    assert "status 7" in ElementTree.parse(tmp_path / "run.xml").find(".//failure").text
    assert script("sys.exit(0)", head="").run().code == 0
    if sys.platform != "win32":
        crashes = script("import ctypes; ctypes.string_at(0)  # fault: program-failed", head="")
        assert "Segmentation fault" in crashes.assert_faults().findings["program-failed"]["title"]


def test_the_time_limit_ends_every_process(script, tmp_path):
    result = script(WITH_CHILDREN, head="").run("--seconds", 4)
    assert (result.code, result.json["ended"], survivors(tmp_path)) == (0, "seconds", [])
    assert "before any optimizer step" in result.json["notes"][0]


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize(("number", "ended"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")])
def test_a_signal_ends_every_process_and_reports(script, tmp_path, number, ended):
    script("torch.cdist(*torch.ones(2, 2, 2).half())\n" + WITH_CHILDREN.replace("\n    ", "\n"))
    with subprocess.Popen(
        [sys.executable, "-m", "doctor", "run", "--json", "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        while not (tmp_path / "pids").exists() and command.poll() is None:
            time.sleep(0.1)
        command.send_signal(number)
        document = json.loads(command.communicate(timeout=60)[0])
    assert (command.returncode, document["ended"], survivors(tmp_path)) == (128 + number, ended, [])
    assert [one["id"] for one in document["findings"]] == ["no-kernel"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a program"),
        (["absent.py"], "absent.py"),
        (["notes.txt"], "not a Python script"),
        (["-m", "absent"], "cannot find the module absent"),
        (["--", "absent"], "no command 'absent'"),
        (["--", "hostname"], "not a Python program"),
        (["--", sys.executable, "absent.py"], "cannot find the script absent.py"),
        (["--", sys.executable, "-I", "empty.py"], "no Python program could be watched"),
        (["--steps", "0", "empty.py"], "above zero"),
        (["--python", "absent", "empty.py"], "cannot examine"),
    ],
)
def test_bad_usage(doctor, tmp_path, words, message):
    (tmp_path / "notes.txt").write_text("Not Python at all.")
    (tmp_path / "empty.py").touch()
    result = doctor("run", *words, cwd=tmp_path)
    assert (result.code, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_a_helper_or_a_thread_that_fails_hides_no_crash(script, tmp_path):
    program = script(
        """
        subprocess.run([sys.executable, "-m", "absent"])
        thread = threading.Thread(target=lambda: 1 / 0)  # fault: uncaught-error
        thread.start(), thread.join()
        os.abort()  # fault: program-failed
        """,
        head="import os, subprocess, threading",
    )
    (tmp_path / "train.sh").write_text(f"{sys.executable} train.py")
    program.assert_faults(program=["--", "sh", "train.sh"])


def test_the_watchers_copy_imports_nothing_by_its_usual_name(tmp_path):
    copy_watcher(tmp_path)
    uses = re.compile(r"(from|import) probes\b|import_module\(f?.probes\b")
    assert (tmp_path / "sitecustomize.py").exists()
    assert [path.name for path in tmp_path.rglob("*.py") if uses.search(path.read_text("utf-8"))] == []


def test_a_child_whose_failure_is_ignored_is_a_warning(script):
    result = script(
        """
        if sys.argv[1:]:
            raise KeyError("child")  # fault: uncaught-error
        subprocess.run([sys.executable, __file__, "child"])
        subprocess.run([sys.executable, "-c", "import absent"])
        """,
        head="import subprocess",
    ).assert_faults()
    assert result.code == 0
