"""The findings about what ended a program: an error that nothing caught, a crash, or its exit status."""

import re
import signal
from collections.abc import Iterator, Sequence

from doctor.report import Finding, Severity
from doctor.wording import gist
from probes.api.faults import SourceLine
from probes.runtime.user_code import as_typed, is_installed
from probes.watch.events import Uncaught

_CRASH_LINE = re.compile(r'File "(.+\.py)", line (\d+) in')
#: That of the program's interpreter, which need not be ours.
_STANDARD_LIBRARY = re.compile(r"[/\\]lib[/\\]python")


def _recognised(text: str) -> list[Finding]:
    from doctor.diagnosis.logs.kinds import KINDS
    from doctor.diagnosis.logs.ranking import weigh
    from doctor.diagnosis.logs.reading import Piece
    from doctor.diagnosis.logs.scanning import Scan

    scan = Scan(KINDS).read([Piece(b"", text.encode(errors="replace"), b"", 1)])
    raised = {name: [one for one in found.values() if not one.is_source] for name, found in scan.sightings.items()}
    return [one.finding._replace(log=()) for one in weigh(KINDS, raised, scan.clues) if one.is_known]


def explained(errors: Sequence[Uncaught]) -> Iterator[Finding]:
    """The error of a launcher or of a parent only repeats its child's."""
    told: list[str] = []
    for error in errors:
        is_echo = any(message in error.traceback for message in told) or (error.is_about_a_child and bool(told))
        told.append(error.message)
        if is_echo:
            continue
        title = f"The program raises {gist(error.message, 160)}"
        lacks_module = error.message.startswith("ModuleNotFoundError")
        fix = "Install the package that has it" if lacks_module else "Fix that line"
        unknown = Finding("uncaught-error", Severity.ERROR, title, "", f"{fix}: what follows was not watched.")
        for finding in _recognised(error.traceback) or [unknown]:
            raised = "" if finding is unknown and len(error.message) <= 160 else gist(error.message, 1200)
            cause = "\n".join(filter(None, (finding.cause, raised, error.seen)))
            yield finding._replace(cause=cause or "Nothing catches it.", where=error.where)


def of_helpers(errors: Sequence[Uncaught]) -> Iterator[Finding]:
    """For processes that failed while the program went on. A line of ``python -c`` only tries something."""
    for finding in explained([one for one in errors if any(line.file.endswith(".py") for line in one.where)]):
        cause = f"{finding.cause}\nIt ended a child process, and its parent went on, which may be meant."
        yield finding._replace(severity=Severity.WARNING, cause=cause)


def failure(status: int, crash: str, our_folder: str) -> Finding:
    """For a program that failed with no exception. ``crash`` is what ``faulthandler`` wrote, if anything."""
    how = f"is ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exits with status {status}"
    lines = [SourceLine(file, int(line)) for file, line in _CRASH_LINE.findall(crash)]
    own = [one for one in lines if not (is_installed(one.file) or _STANDARD_LIBRARY.search(one.file))]
    own = [one for one in own if not one.file.startswith(our_folder)]
    cause = crash.partition("\n")[0] or "It raised no error that could be watched."
    fix = "Its own output, above, may say why."
    return Finding("program-failed", Severity.ERROR, f"The program {how}", cause, fix, where=as_typed(own))
