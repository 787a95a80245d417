"""Start a program with the watcher in each of its Python processes, and end all of those processes."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from doctor.workflows.run.command import Command
from matrix.errors import UsageError
from matrix.stack import PROBES
from probes.watch import events, mailbox

#: The name of the probes inside the program, which may have a package ``probes`` of its own.
_PACKAGE = "optdoctor_probes"
_NAMES_THE_PROBES = re.compile(rb"(?:(?<=from )|(?<=import_module\(\"))probes\b")


def copy_watcher(folder: Path) -> None:
    """Only the probes become importable, and not what is installed beside them."""
    for source in Path(PROBES).rglob("*.py"):
        inside = Path(source.name) if source.name == "sitecustomize.py" else _PACKAGE / source.relative_to(PROBES)
        (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        (folder / inside).write_bytes(_NAMES_THE_PROBES.sub(_PACKAGE.encode(), source.read_bytes()))


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class WatchedProcess:
    """It shares the terminal with this process, so it can ask for input and gets Ctrl-C itself."""

    def __init__(self, command: Command, folder: str, config: events.WatchConfig, output_to_stderr: bool) -> None:
        self._folder, site = folder, Path(folder, "site")
        copy_watcher(site)
        mailbox.write(os.path.join(folder, events.CONFIG), config)
        environment = {
            **({} if config.fix else {"PYTHONUNBUFFERED": "1"}),  # it may be ended before it flushes
            **os.environ,
            "PATH": command.search_path,
            "PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH")))),
            events.VARIABLE: folder,
        }
        try:
            self._process = subprocess.Popen(
                command.argv, env=environment, stdout=sys.stderr if output_to_stderr else None
            )
        except OSError as error:
            raise UsageError(f"cannot start {command.argv[0]}: {error.strerror}") from None

    @property
    def status(self) -> int | None:
        """None while it runs, and below zero if a signal ended it."""
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def _family(self) -> list[psutil.Process]:
        """An orphan is no longer a descendant, and is known by its environment."""
        found: list[psutil.Process] = []
        with suppress(psutil.Error):
            if self.status is None:
                first = psutil.Process(self._process.pid)
                found += [first, *first.children(recursive=True)]
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(events.VARIABLE) == self._folder:
                    found.append(process)
        return [process for process in dict.fromkeys(found) if is_running(process.pid)]

    def end(self, grace_seconds: float = 0) -> None:
        """All are frozen first, so that none reports the death of another or starts a new one."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_seconds)
        finally:
            family = self._family()
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in family:
                    with suppress(psutil.Error):
                        act(process)
                family = list(dict.fromkeys((*family, *self._family())))
            self._process.wait()
