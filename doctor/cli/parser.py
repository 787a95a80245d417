"""The commands and their flags. A command is a module in ``doctor.cli.commands`` with ``run(options)``."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from doctor import __version__
from matrix.errors import UsageError, suggestion
from probes.backends import BACKENDS


def _above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if (number := kind(text)) > 0:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"'{text}' is not a {'whole ' if kind is int else ''}number above zero")

    return convert


def _checked(text: str, read: Callable[[str], object]) -> str:
    try:
        read(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
    return text


def _fidelity(text: str) -> str:
    from doctor.evaluation.criteria import gate_of

    return _checked(text, gate_of)


def _drop(text: str) -> str:
    from doctor.evaluation.criteria import drop_of

    return _checked(text, drop_of)


def _value(metavar: str, text: str, **options: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, **options}


def _many(metavar: str, text: str) -> dict[str, Any]:
    return _value(metavar, text, action="append", default=[])


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


ARGUMENTS: dict[str, dict[str, Any]] = {
    "model": _value("MODEL", "an ONNX, OpenVINO, .pt2 or TorchScript file, file.py:function, or a hub id or folder"),
    "old": _value("OLD", "the baseline, a JSON report"),
    "new": _value("NEW", "the JSON report to compare with it"),
    "cell": _value("CELL", "a cell's id, such as torch/cpu/float16/conv2d"),
    "log": _value("FILE", "a log, a traceback or a whole thread; - for standard input"),
    "--steps": _value("N", "stop after this many optimizer steps (default 3)", type=_above_zero(int)),
    "--seconds": _value("S", "stop after this long (default 120)", type=_above_zero(float)),
    "--fix": _switch("run to the end with the fallbacks on, and pass on the program's exit status"),
    "--no-run": _switch("run none of the cells that the log names"),
    "--output": _value("PATH", "where the result goes", required=True),
    "--goal": _value("GOAL", "speed (default) or size", choices=("speed", "size"), default="speed"),
    "--fidelity": _value("LEVEL", "strict (30 dB), default (20), loose (15), or a number of dB", type=_fidelity),
    "--max-drop": _value("X", "gate on the task's metric, of which 0.01 or 1%% may be lost", type=_drop),
    "--metric": _value("FILE.py:FUNCTION", "your own score, from the predictions and the labels"),
    "--bits": _value("N", "Core ML: the average bits for a weight", type=_above_zero(float)),
    "--target": _value("OS", "Core ML: the oldest system to run on, such as iOS17 or macOS14"),
    "--budget": _value(
        "SECONDS", "build no further path after this long, and keep the best so far", type=_above_zero(float)
    ),
    "--dry-run": _switch("show which paths would be built, and build none"),
    "--backend": _many("NAME", ", ".join(BACKENDS)),
    "--device": _many("NAME", "cpu, cuda, mps, tensorrt, gpu, npu, ..."),
    "--dtype": _many("NAME", "float32, float16, bfloat16, int8, ..."),
    "--op": _many("NAME", "conv2d, 'conv*', ...; `doctor list` shows them"),
    "--mode": _many("NAME", "backward, autocast, compile or edges, in place of forward"),
    "--probes": _many("FILE.py", "add the ops in this file's OPS"),
    "--record": _switch("write the baselines of the models in pyproject.toml"),
    "--keep-inputs": _switch("put a few of your inputs into the result, for `doctor check` elsewhere"),
    "--require": _many("GLOB", "exit 1 unless the cells with these ids work"),
    "--native": _switch("an emulated dtype does not count as working"),
    "--inputs": _value(
        "SOURCE", "a table, a text file, a folder of pictures or sound, .npz or .npy, or file.py:function"
    ),
    "--columns": _many("ROLE=COLUMN", "a table's text, pair, file or label, as in text=query,pair=passage"),
    "--samples": _value("N", "how many of the inputs to take", type=_above_zero(int)),
    "--preprocess": _value("STEPS", "for a model with no processor: as in 'size=224 mean=0.5 std=0.5', or a hub id"),
    "--shape": _many("NAME=1x3x224x224", "the size of a made-up input, or with --inputs the size to time at"),
    "--custom-ops": _many("LIBRARY", "an ONNX Runtime library with the model's own ops"),
    "--against": _value("ORIGINAL", "the model that another tool converted or quantized into this one"),
    "--task": _value("TASK", "the model's task, such as feature-extraction"),
    "--component": _value("NAME", "one part of the model, such as encoder or unet"),
    "--logits": _many("NAME", "an output that holds logits"),
    "--trust": _switch("load pickles (.pt2, TorchScript) and a hub model's own code"),
    "--for": _value(
        "MACHINE", "answer for another machine: its JSON report, or cuda, t4, mps, ios17, arm64, ...", dest="machine"
    ),
    "--python": _value("EXE", "examine this interpreter; nothing is installed in it"),
    "--no-cache": _switch("neither use nor store remembered results"),
    "--jobs": _value("N", "workers that run at once (default: the cores, up to 8)", type=_above_zero(int)),
    "--timeout": _value("SECONDS", "for each cell (default 60) or model job (default 600)", type=_above_zero(float)),
    "--verbose": _switch("give the cause and fix of every finding"),
    "--json": _switch("print one JSON document and nothing else"),
    "--report": _many("FILE", "also write a .json, .md, .html or JUnit .xml report"),
}

_FOR_ONE_COMMAND = {("check", "model"): {"nargs": "?"}, ("repair", "model"): {"help": "an ONNX file"}}
_SHORT = {"--output": ["-o"], "--verbose": ["-v"]}
_TAKES = {"run": (".py",), "check": (".onnx", ".xml", ".pt2"), "explain": (".log", ".txt")}
_TARGET = ("--backend", "--device", "--dtype")
_RUN = ("--native", "--python", "--no-cache", "--jobs", "--timeout", "--json", "--report")
_INPUTS = ("--inputs", "--columns", "--samples", "--preprocess", "--shape")
_MODEL = (*_INPUTS, "--task", "--component", "--logits", "--max-drop", "--metric", "--custom-ops", "--trust")
_FOR_ONE_MODEL = ("--against", "--for", *_TARGET, *_MODEL)
_GOAL = ("--goal", "--fidelity", "--bits", "--target", "--budget", "--keep-inputs", "--dry-run")
_RUN_USAGE = "\n       ".join(f"doctor run [options] {way} [ARGS]" for way in ("SCRIPT", "-m MODULE", "-- COMMAND"))
_CELLS = (*_TARGET, "--op", "--mode", "--probes", "--require", "--for", *_RUN)


class Command(NamedTuple):
    usage: str
    summary: str
    arguments: tuple[str, ...]


COMMANDS = {
    "overview": Command(
        "doctor", "run the core matrix, say what is wrong, and pick a path that works", (*_CELLS, "--verbose")
    ),
    "matrix": Command("doctor matrix", "run every cell, or those that the filters choose", _CELLS),
    "check": Command(
        "doctor check [MODEL]",
        "say which paths a model can take here, or hold those in pyproject.toml to their baselines",
        ("model", *_FOR_ONE_MODEL, "--record", "--require", "--probes", *_RUN),
    ),
    "repair": Command(
        "doctor repair MODEL -o FILE",
        "rewrite an ONNX model so that it loads and is right on the target",
        ("model", "--output", *_TARGET, *_INPUTS, "--logits", "--custom-ops", "--trust", *_RUN),
    ),
    "optimize": Command(
        "doctor optimize MODEL -o DIR",
        "build, verify and time the paths for a model, and keep the best",
        (
            "model",
            "--output",
            *_GOAL,
            *_TARGET,
            *_MODEL,
            "--require",
            "--for",
            *(flag for flag in _RUN if flag != "--python"),
        ),
    ),
    "run": Command(
        "doctor run SCRIPT [ARGS]",
        "run a Python program unchanged, go on past each fault, and list them all",
        ("--steps", "--seconds", "--fix", "--for", "--python", "--json", "--report"),
    ),
    "explain": Command(
        "doctor explain FILE",
        "find the causes and fixes of the errors in a log",
        ("log", "--no-run", *(flag for flag in _RUN if flag != "--native")),
    ),
    "history": Command(
        "doctor history CELL", "show what past releases did with a cell", ("cell", "--json", "--report")
    ),
    "diff": Command(
        "doctor diff OLD NEW",
        "compare two JSON reports, and exit 1 if a cell or a path got worse",
        ("old", "new", "--json", "--report"),
    ),
    "reproduce": Command(
        "doctor reproduce CELL",
        "print a script that shows a cell's result without optdoctor",
        ("cell", "--probes", "--python"),
    ),
    "list": Command(
        "doctor list",
        "show the ops, with their backends and dtypes",
        ("--backend", "--dtype", "--op", "--mode", "--probes", "--python", "--json"),
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _first_word(arguments: Sequence[str], ends: Sequence[str] = ()) -> int:
    """The position of the first that is neither a flag nor a flag's value, or is one of ``ends``."""
    takes_value = False
    for position, word in enumerate(arguments):
        if not takes_value and (not word.startswith("-") or word in ends):
            return position
        takes_value = not takes_value and (word == "-o" or "metavar" in ARGUMENTS.get(word, {}))
    return len(arguments)


def _split(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The command's name, and the other arguments."""
    if (position := _first_word(arguments)) == len(arguments):
        return "overview", list(arguments)
    if (word := arguments[position]) not in COMMANDS:
        meant = next((name for name, ends in _TAKES.items() if word.lower().endswith(ends)), None)
        hint = f"Did you mean `doctor {meant} {word}`?" if meant else suggestion(word, COMMANDS, "See `doctor --help`.")
        raise UsageError(f"unknown command '{word}'. {hint}")
    return word, [*arguments[:position], *arguments[position + 1 :]]


def _parser(name: str) -> _Parser:
    command = COMMANDS[name]
    others = "\n".join(f"  {other.usage:<30}{other.summary}" for other in COMMANDS.values() if other is not command)
    parser = _Parser(
        prog="doctor" if name == "overview" else f"doctor {name}",
        usage=_RUN_USAGE if name == "run" else f"{command.usage} [options]",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.",
        epilog=f"Filters can be repeated and take globs.\n\nother commands:\n{others}" if name == "overview" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for argument in command.arguments:
        own = _FOR_ONE_COMMAND.get((name, argument), {})
        parser.add_argument(*_SHORT.get(argument, ()), argument, **{**ARGUMENTS[argument], **own})
    parser.add_argument("--version", action="version", version=f"optdoctor {__version__}")
    parser.set_defaults(command=name, report=[], json=False, verbose=False)
    parser.set_defaults(python=None, no_cache=False, jobs=None, timeout=None, probes=[], machine=None)
    return parser


def settings_for_one_model(options: argparse.Namespace) -> list[str]:
    """The flags of ``check`` that were given, and that pyproject.toml has keys for or no use for."""
    names = {flag: ARGUMENTS[flag].get("dest", flag[2:].replace("-", "_")) for flag in _FOR_ONE_MODEL}
    return [flag for flag, name in names.items() if getattr(options, name)]


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    name, rest = _split(arguments)
    parser = _parser(name)
    end = _first_word(rest, ("-m", "--")) if name == "run" else len(rest)  # what follows is the program's own
    options, unknown = parser.parse_known_args(rest[:end], argparse.Namespace(program=rest[end:]))
    if unknown:
        hint = suggestion(unknown[0].partition("=")[0], COMMANDS[name].arguments, f"See `{parser.prog} --help`.")
        raise UsageError(f"`{parser.prog}` does not take '{unknown[0]}'. {hint}")
    return options
