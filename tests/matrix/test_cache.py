"""What is remembered, and what makes it be run again."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from matrix import cache, machine, stack, tempdir

CELLS = ("matrix", "--backend=onnxruntime", "--device=cpu", "--dtype=float32", "--json")


@pytest.fixture
def cached(doctor, tmp_path):
    """Runs some cells, and tells which came from the cache."""

    def run(*arguments, ops="add", **env):
        result = doctor(*CELLS, "--op", ops, *arguments, env={"DOCTOR_CACHE_DIR": tmp_path / "cache", **env})
        assert result.code == 0
        return {cell["op"] for cell in result.cells.values() if cell["cached"]}

    return run


def test_a_second_run_starts_no_worker(cached, in_workers, tmp_path):
    env = in_workers(f"open({str(tmp_path / 'started')!r}, 'w')")
    assert not cached(**env)
    (tmp_path / "started").unlink()
    assert cached(**env) == {"add"}
    assert not (tmp_path / "started").exists()
    assert cached(ops="add,mul", **env) == {"add"}


def test_no_cache_neither_reads_nor_writes(cached, tmp_path):
    cached("--no-cache")
    assert not (tmp_path / "cache").exists()
    cached()
    assert not cached("--no-cache")


def test_only_variables_that_backends_read_count(cached):
    cached()
    assert cached(UNRELATED="1") == {"add"}
    assert not cached(CUDA_VISIBLE_DEVICES="7")
    assert not cached(ONEDNN_MAX_CPU_ISA="SSE41")


def test_an_install_or_a_reinstall_counts(cached, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    cached(PYTHONPATH=site)
    (site / "thing-1.0.dist-info").mkdir()
    assert not cached(PYTHONPATH=site)
    assert cached(PYTHONPATH=site)
    os.utime(site / "thing-1.0.dist-info", (1, 1))
    assert not cached(PYTHONPATH=site)


def test_a_driver_counts(cached, nvidia_smi):
    cached(**nvidia_smi("NVIDIA L4, 570.1"))
    assert cached(**nvidia_smi("NVIDIA L4, 570.1"))
    assert not cached(**nvidia_smi("NVIDIA L4, 580.1"))


def test_the_interpreter_the_cpu_and_the_probes_count(monkeypatch, tmp_path):
    here, hardware = stack.examine(), machine.examine()
    key = cache.stack_key(here, hardware)
    assert cache.stack_key(here._replace(executable="other"), hardware) != key
    assert cache.stack_key(here._replace(cpu_features="none"), hardware) != key
    monkeypatch.setattr(cache, "PROBES", shutil.copytree(stack.PROBES, tmp_path / "probes"))
    monkeypatch.setattr(cache, "code_key", cache.code_key.__wrapped__)
    key = cache.stack_key(here, hardware)
    with open(tmp_path / "probes" / "ops" / "fft.py", "a") as file:
        file.write("# changed\n")
    assert cache.stack_key(here, hardware) != key


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data.replace(b'"ok"', b'"no"')]
)
def test_damage_costs_only_time(cached, tmp_path, damage):
    cached()
    for shelf in (tmp_path / "cache").iterdir():
        shelf.write_bytes(damage(shelf.read_bytes()))
    assert not cached()
    assert cached() == {"add"}


def test_a_cache_that_cannot_be_written(cached, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert not cached()
    assert not cached()


def test_runs_at_once(cached, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda op: cached(ops=f"add,{op}"), ("mul", "sub", "div", "relu")))
    assert "add" in cached()
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".shelf"}


@pytest.mark.parametrize(
    ("fault", "remembered"),
    [("time.sleep(600)", {"add"}), ("raise MemoryError", {"add"}), ("os.abort()", {"add", "softmax"})],
)
def test_what_may_pass_is_not_remembered(cached, on_softmax, fault, remembered):
    env = on_softmax(fault)
    cached("--timeout=2", ops="add,softmax", **env)
    assert cached("--timeout=2", ops="add,softmax", **env) == remembered


def test_a_folder_that_ends_while_it_is_examined_is_not_left(tmp_path, monkeypatch):
    ending, lock_of = tempdir.TempDir(str(tmp_path)), tempdir._lock_of

    def emptied_first(folder):
        if folder == ending.path:
            ending._lock.release()
            for path in Path(folder).iterdir():
                path.unlink()
        return lock_of(folder)

    monkeypatch.setattr(tempdir, "_lock_of", emptied_first)
    tempdir.TempDir(str(tmp_path)).close()
    assert list(tmp_path.iterdir()) == []
