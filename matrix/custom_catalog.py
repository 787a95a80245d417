"""The ops that files and packages add. They are read in the interpreter under test, which has what they import."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from matrix.cache import CacheFile
from matrix.errors import UsageError
from matrix.jobs import Call
from probes import plugins
from probes.api.faults import SourceLine
from probes.plugins import Source
from probes.runtime.cells import describe_ops


def _digest(files: Sequence[str]) -> str:
    digest = blake2b(digest_size=12)
    for path in files:
        digest.update(path.encode(errors="replace"))
        with suppress(OSError), open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


def entries(files: Sequence[str], cache: CacheFile, run: Callable[[Call[Any]], Any]) -> dict[str, dict[str, Any]]:
    """As the catalogue has them, each with its ``source``, and a ``code_key`` of all the files that it came of."""
    found: dict[str, dict[str, Any]] = {}
    for source in dict.fromkeys([*plugins.declared(plugins.OPS_GROUP).values(), *map(Source, files)]):
        known = cache.get(key := repr(source))
        if not known or known["code_key"] != _digest(known["files"]):
            described = run(Call(describe_ops, source))
            known = cache.added[key] = {**described._asdict(), "code_key": _digest(described.files)}
        for name, entry in known["entries"].items():
            if name in found and found[name]["where"] != entry["where"]:
                places = [SourceLine(*one["where"]).place for one in (entry, found[name])]
                raise UsageError(f"{places[0]}: there is an op called '{name}' already, at {places[1]}")
            found[name] = {**entry, "source": source, "code_key": known["code_key"]}
    return found
