"""``doctor run SCRIPT``: run a program unchanged, and list its problems."""

from argparse import Namespace

from doctor.cli.commands import machine_of
from doctor.report import Report
from doctor.workflows.run import command, workflow
from matrix.errors import UsageError

_STEPS, _SECONDS = 3, 120.0


def _command(words: list[str], python: str | None) -> command.Command:
    if words in ([], ["--"], ["-m"]):
        raise UsageError("name a program: doctor run SCRIPT, doctor run -m MODULE or doctor run -- COMMAND.")
    if words[0] == "--":
        return command.of_words(python, words[1:])
    if words[0] == "-m":
        return command.of_module(python, words[1], words[2:])
    return command.of_script(python, words[0], words[1:])


def run(options: Namespace) -> Report:
    """Under ``--fix`` only the limits that were asked for hold."""
    steps, seconds = options.steps, options.seconds
    if not options.fix:
        steps, seconds = steps or _STEPS, seconds or _SECONDS
    if options.fix and options.machine is not None:
        raise UsageError("--fix runs the program here, so it does not go with --for.")
    program = _command(options.program, options.python)
    return workflow.run(workflow.Request(program, steps, seconds, options.fix, options.json, machine_of(options)))
