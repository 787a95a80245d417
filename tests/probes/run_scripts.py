"""Run many reproducers in one interpreter: ``{name: source}`` in, ``{name: [status, message]}`` out."""

import contextlib
import io
import json
import sys


def result_of(source):
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            exec(source, {"__name__": "__main__"})
    except SystemExit as stop:
        print(stop.code or "", file=printed)
    except Exception as error:
        return "unsupported", f"{type(error).__name__}: {error}".strip()
    status, _, message = printed.getvalue().strip().splitlines()[-1].partition(": ")
    return status, message


print(json.dumps({name: result_of(source) for name, source in json.load(sys.stdin).items()}))
