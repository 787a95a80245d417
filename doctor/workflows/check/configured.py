"""The models that ``[tool.optdoctor.models]`` names, each with what is asked of it."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, NamedTuple

from doctor import config as configs
from doctor.config import MODELS, Config
from doctor.evaluation.criteria import gate_of
from doctor.models.inputs import Inputs
from doctor.models.spec import function_named, is_hub_id, missing
from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.selection import Filters, checked
from probes import dtypes
from probes.backends import BACKENDS

_PARTS = ("backend", "device", "dtype")
#: Each key with its types. A list is one of texts.
_KEYS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("model", "inputs", "baseline", "task", "component", "preprocess"), (str,)),
    **dict.fromkeys(("require", "shape", "columns", "logits", "custom-ops"), (list,)),
    **dict.fromkeys(("trust", "native"), (bool,)),
    "fidelity": (str, int, float),
    "max-slowdown": (int, float),
    "samples": (int,),
}
_IN_WORDS = {str: "a text in quotes", bool: "true or false", int: "a whole number", float: "a number"}


class ConfiguredModel(NamedTuple):
    """Its paths are as the user would type them in this folder."""

    name: str
    model: str
    inputs: Inputs
    require: Sequence[str]
    baseline: str
    #: The config names the baseline, so it must be there.
    needs_baseline: bool
    fidelity: str | float | None
    max_slowdown: float
    component: str | None
    logits: Sequence[str]
    custom_ops: Sequence[str]
    trust: bool
    native: bool

    @property
    def allows_drift(self) -> bool:
        """Its gate then holds for the drift even in full precision. A stricter level must not loosen that."""
        return self.fidelity is not None and str(self.fidelity).strip().lower() not in ("strict", "default")

    @property
    def record_command(self) -> str:
        return f"doctor check {self.name} --record"

    def baseline_error(self, why: str) -> UsageError:
        return UsageError(f"the baseline {self.baseline} {why}. To record it, type: {self.record_command}")

    def asks_for(self, path: str) -> bool:
        return not self.require or any(fnmatchcase(path, glob) for glob in self.require)

    def filters(self) -> Filters:
        """Only what is required is tried, if anything is."""
        parts = [glob.split("/") if glob.count("/") == 2 else ["*", "*", "*"] for glob in self.require]
        backends = [name for name in BACKENDS if any(_could_match(glob, name) for glob in self.require)]
        devices, in_dtypes = ([own[position] for own in parts] for position in (1, 2))
        return Filters(backends, [] if "*" in devices else devices, [] if "*" in in_dtypes else in_dtypes)


def _could_match(glob: str, backend: str) -> bool:
    ids = ("/".join(parts) for parts in product([backend], BACKENDS[backend].devices, (*dtypes.ALL, "int4")))
    return any(fnmatchcase(one, re.sub(r"\.\d+/", "/", glob)) for one in ids)


def _required(glob: str, catalog: Catalog) -> str:
    """A model is checked one way for each dtype, so a variant after ``#`` says nothing."""
    parts = glob.strip().partition("#")[0].lower().split("/")
    if len(parts) == len(_PARTS):
        parts = [checked(kind, part, catalog) for kind, part in zip(_PARTS, parts, strict=True)]
    if not any(_could_match("/".join(parts), name) for name in BACKENDS):
        raise UsageError(f"'{glob}' matches no path. A path's id is backend/device/dtype: onnxruntime/cpu/float32.")
    return "/".join(parts)


def _located(config: Config, name: str, may_be_on_the_hub: bool = False) -> str:
    """Of a file, a folder or a function that must be there."""
    path = config.located(name)
    if os.path.exists(path) or (".py:" in name.lower() and function_named(path)):
        return path
    is_in_own_folder = "/" in name and os.path.isdir(os.path.dirname(path))
    if function_named(name) or (may_be_on_the_hub and is_hub_id(name) and not is_in_own_folder):
        return name
    raise missing(path)


def _typed(config: Config, table: str, given: Mapping[str, Any]) -> dict[str, Any]:
    config.ensure_keys(table, given, _KEYS)
    for key, value in given.items():
        if list not in _KEYS[key] and type(value) not in _KEYS[key]:
            raise config.mistake(table, f"takes {key} as {_IN_WORDS[_KEYS[key][-1]]}, not {value!r}.")
    if "model" not in given:
        raise config.mistake(table, 'names no model. Add a line such as: model = "model.onnx"')
    for key, least in (("max-slowdown", 1), ("samples", 0)):
        if not given.get(key, least + 1) > least:
            raise config.mistake(table, f"takes {key} above {least}, not {given[key]}.")
    return {key: config.texts(table, key, value) if list in _KEYS[key] else value for key, value in given.items()}


def _configured(config: Config, name: str, table: Mapping[str, Any], catalog: Catalog) -> ConfiguredModel:
    given = _typed(config, f"{MODELS}.{name}", table)
    try:
        gate_of(given.get("fidelity"))
        source = _located(config, given["inputs"]) if "inputs" in given else None
        if (preprocess := given.get("preprocess", "")) and "=" not in preprocess:
            preprocess = _located(config, preprocess, may_be_on_the_hub=True)
        read_as = given.get("columns", ()), preprocess, given.get("task", ""), given.get("samples")
        return ConfiguredModel(
            name,
            _located(config, given["model"], may_be_on_the_hub=True),
            Inputs(source, given.get("shape", ()), (), *read_as),
            [_required(glob, catalog) for glob in given.get("require", ())],
            config.located(given.get("baseline", os.path.join("baselines", name))),
            "baseline" in given,
            given.get("fidelity"),
            given.get("max-slowdown", 2),
            given.get("component"),
            given.get("logits", ()),
            [os.path.abspath(_located(config, library)) for library in given.get("custom-ops", ())],
            given.get("trust", False),
            given.get("native", False),
        )
    except UsageError as error:
        raise config.mistake(f"{MODELS}.{name}", str(error)) from None


def models(config: Config | None, catalog: Catalog, only: str | None = None) -> list[ConfiguredModel]:
    if not (config and config.model_names()):
        raise UsageError(f"name a model, or list yours in {configs.FILE}: {configs.EXAMPLE}.")
    if unusable := [name for name in config.model_names() if not re.fullmatch(r"\w[\w.-]*", name)]:
        raise config.mistake(MODELS, f"takes letters, digits, dots and dashes in a name, not '{unusable[0]}'.")
    tables = config.table["models"]
    found = [_configured(config, name, tables[name], catalog) for name in tables if only in (None, name)]
    for model in found:
        if (first := next(one for one in found if one.baseline == model.baseline)) is not model:
            raise config.mistake(MODELS, f"gives {first.name} and {model.name} the one baseline {model.baseline}.")
    return found
