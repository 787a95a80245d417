"""Small pieces of language that findings and reports share."""

import os
import re
import shlex
import sys
from collections.abc import Iterable

from matrix.environment import Environment
from probes import dtypes
from probes.api.models import Target
from probes.api.outcome import Basis
from probes.backends import BACKENDS
from probes.wording import count as count
from probes.wording import listed as listed

_SHORT_NAMES = ("f64", "f32", "f16", "bf16", "i64", "i32", "i8", "u8", "bool", "e4m3", "e5m2", "i4")
SHORT = dict(zip(dtypes.KNOWN, _SHORT_NAMES, strict=True))
_METRIC_TITLES = {
    "ndcg": "NDCG@10",
    "auc": "AUC",
    "entity_f1": "entity F1",
    "spearman": "Spearman",
    "kl_divergence": "KL divergence",
    "top1_agreement": "top-1 agreement",
}


def some(names: Iterable[str], shown: int = 3) -> str:
    """``conv2d, layer_norm, +5``."""
    unique = list(dict.fromkeys(names))
    return ", ".join(unique if len(unique) <= shown + 1 else [*unique[:shown], f"+{len(unique) - shown}"])


def place(device: str) -> str:
    return "the CPU" if device == "cpu" else device


def proof(verified: bool, basis: str) -> str:
    """What stands behind a fallback."""
    if basis == Basis.DECLARED:
        return "declared, and not run"
    return ("checked" if verified else "converts") + (" there" if basis == Basis.REPORTED else "")


def gist(message: str, limit: int = 200) -> str:
    """A library's message on one line, without the places in its own source that it names."""
    text = " ".join(message.split())
    text = re.sub(r"\w+: \[ONNXRuntimeError\] : \d+ : ", "", text)
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+: ?", "", text)
    text = re.sub(r"\S+\.(cc|h):\d+ [^()]*?onnxruntime::[^(]*\([^)]*\)( const)? ", "", text)
    text = text.rpartition("Summary: -- ")[2]
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def typed(path: str) -> str:
    """A path as one word of a command. Reports show the home folder as ``~``, which must stay unquoted."""
    if sys.platform == "win32":  # no shell there expands it, and a relative path does not name the user
        own = os.path.join(os.path.expanduser("~"), "")
        if path.startswith(own) and os.path.join(os.getcwd(), "").startswith(own):
            path = os.path.relpath(path)
        return f'"{path}"' if " " in path else path
    home = os.path.expanduser("~").rstrip("/")
    return f"~/{shlex.quote(path[len(home) + 1 :])}" if home and path.startswith(f"{home}/") else shlex.quote(path)


def size(number: float) -> str:
    """Of a file, in powers of 1000."""
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if number >= 0.9995 * pair[1])
    return f"{number / (scale or 1):.3g} {unit}"


def title_of(target: Target) -> str:
    backend = BACKENDS[target.backend]
    return backend.title if len(backend.devices) == 1 else f"{backend.title} on {place(target.device)}"


def literal(path: str) -> tuple[str, str]:
    """A path in Python code: the import that it needs, and the expression. Reports show the home folder as ``~``."""
    home = os.path.expanduser("~").rstrip("/\\")
    if home and path.startswith(home + os.sep):
        return "import os\n", f"os.path.expanduser({'~' + path[len(home) :]!r})"
    return "", repr(path)


def pip(environment: Environment, arguments: str) -> str:
    """A pip command for the interpreter under test. Environments that uv made have no pip."""
    python = typed(environment.stack.executable)
    if "pip" in environment.stack.packages:
        return f"{python} -m pip {arguments}"
    return f"uv pip {arguments.replace('uninstall -y', 'uninstall')} --python {python}"


def title_of_metric(name: str) -> str:
    return _METRIC_TITLES.get(name, name.replace("_", " "))
