"""The ``doctor`` command: parse, run, show, and turn the result into an exit status."""

import atexit
import errno
import gc
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from doctor import __version__, shadowing
from doctor.pipes import unread

WORKS, DOES_NOT_WORK, BAD_USAGE, OUR_BUG, INTERRUPTED = 0, 1, 2, 3, 130
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_INPUTS = ("old", "new", "model", "against", "inputs", "output", "log", "machine")


def _complain(text: str) -> None:
    from doctor.privacy import scrubber
    from doctor.reports.text import printable

    with unread(sys.stderr):
        print(printable(scrubber()(text)), file=sys.stderr)


def _run(arguments: Sequence[str]) -> int:
    from importlib import import_module

    from doctor.cli.parser import parse
    from matrix import stack

    options = parse(arguments)
    if options.command == "overview" and not options.python:
        stack.ask_early()  # a cached run is mostly this wait and the imports below

    from doctor import reports
    from doctor.report import Report

    inputs = tuple(filter(None, (getattr(options, name, None) for name in _INPUTS))) + tuple(options.program)
    for path in options.report:
        reports.ensure_savable(path, inputs)
    result: Report | str = import_module(f"doctor.cli.commands.{options.command}").run(options)
    document = result.document() if isinstance(result, Report) else {"ok": True}
    try:
        with unread(sys.stdout):
            if isinstance(result, str):
                sys.stdout.write(result)
            else:
                reports.show(document, options.json, options.verbose)
            sys.stdout.flush()
    finally:
        for path in options.report:
            reports.save(document, path)
    return int(document.get("exit_status", WORKS if document["ok"] else DOES_NOT_WORK))


def _guarded(arguments: Sequence[str]) -> int:
    from matrix.errors import UsageError

    try:
        return _run(arguments)
    except UsageError as error:
        _complain(f"doctor: {error}")
        return BAD_USAGE
    except Exception as error:
        import traceback

        if getattr(error, "errno", None) in _NO_ROOM or "No space left on device" in str(error):
            import tempfile

            _complain(f"doctor: {tempfile.gettempdir()} is full. Free some space, or set TMPDIR to another folder.")
            return BAD_USAGE
        version = f"optdoctor {__version__}, Python {sys.version.split()[0]} on {sys.platform}"
        plea = f"Please report the lines above, your command, and: {version}"
        _complain(f"{traceback.format_exc()}\ndoctor: this is a bug in optdoctor. {plea}")
        return OUR_BUG


def _terminated(number: int, _frame: object) -> None:
    """Leave by the usual way, so that results so far are remembered and temporary files go."""
    raise SystemExit(128 + number)


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if complaint := shadowing.complaint():
        print(f"doctor: {complaint}", file=sys.stderr)
        return BAD_USAGE
    atexit.register(gc.freeze)  # the collection at exit frees nothing that the system would not
    with suppress(ValueError):  # only the main thread may set a handler
        signal.signal(signal.SIGTERM, _terminated)
    try:
        return _guarded(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        print("doctor: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        with unread(sys.stdout):
            sys.stdout.flush()
