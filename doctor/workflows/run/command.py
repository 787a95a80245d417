"""From what the user typed to the command that starts the program."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from doctor import files
from matrix import stack
from matrix.errors import UsageError

_MENTIONS_PYTHON = re.compile(r"(^|[\s/\\])(python|pypy)[\d.]*w?(\.exe)?($|\s)|\.py($|\s)|^py(\.exe)?$", re.IGNORECASE)


class Command(NamedTuple):
    argv: Sequence[str]
    #: What the report calls the program.
    name: str
    #: The value of ``PATH`` for it.
    search_path: str


def _interpreter(python: str | None) -> str:
    """Examined first, so that a wrong one is named as such."""
    return stack.examine(python).command if python else sys.executable


def _search_path(python: str | None) -> str:
    """The tools of an interpreter that was named come first, and those of ours last."""
    folders = os.get_exec_path()
    own = os.path.dirname(_interpreter(python))
    return os.pathsep.join([own, *folders] if python and own else [*folders, own])


def _is_python_program(path: str) -> bool:
    """A package's command is a Python script, or on Windows a launcher with one inside."""
    with open(path, "rb") as file:
        start = file.read(1 << 18)
    return (
        b"python" in start[:300].lower() if start.startswith(b"#!") else start[:2] == b"MZ" and b"__main__.py" in start
    )


def _mentions_python(word: str) -> bool:
    """In itself, or in the shell script that it names."""
    is_shell_script = word.lower().endswith((".sh", ".bash", ".bat", ".cmd", ".ps1")) and os.path.isfile(word)
    return bool(_MENTIONS_PYTHON.search(files.read_text(word) if is_shell_script else word))


def of_script(python: str | None, script: str, arguments: Sequence[str]) -> Command:
    if os.path.isdir(script):
        if not os.path.isfile(os.path.join(script, "__main__.py")):
            raise UsageError(f"{script} is a folder with no __main__.py. Name the script in it.")
    elif not os.path.exists(script) and shutil.which(script, path=_search_path(python)):
        raise UsageError(f"there is no script {script}. For the command of that name: doctor run -- {script} ...")
    else:
        source = files.read_bytes(script)
        if not script.lower().endswith((".py", ".pyw", ".pyz", ".pyc")) and not _is_python_program(script):
            _ensure_python(script, source)
    return Command([_interpreter(python), script, *arguments], script, os.environ.get("PATH", os.defpath))


def _ensure_python(script: str, source: bytes) -> None:
    hint = " Turn it into one: jupyter nbconvert --to script" if script.endswith(".ipynb") else ""
    if script.endswith(".sh"):
        hint = f" To watch the Python that it starts: doctor run -- bash {script}"
    try:
        compile(source, script, "exec", dont_inherit=True)
        if not (hint or source.startswith(b"#!")):
            return
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"{script} is not a Python script.{hint}")


def of_module(python: str | None, module: str, arguments: Sequence[str]) -> Command:
    return Command([_interpreter(python), "-m", module, *arguments], module, os.environ.get("PATH", os.defpath))


def of_words(python: str | None, words: Sequence[str]) -> Command:
    if words[0].lower().endswith(".py"):
        return of_script(python, words[0], words[1:])
    search_path = _search_path(python)
    if not (program := shutil.which(words[0], path=search_path)):
        raise UsageError(f"there is no command '{words[0]}'.")
    if not (any(map(_mentions_python, words)) or _is_python_program(program)):
        raise UsageError(f"'{words[0]}' is not a Python program, and the command names none. Only those are watched.")
    script = next((word for word in words if word.lower().endswith(".py") and " " not in word), words[0])
    return Command([program, *words[1:]], script, search_path)
