"""Find and load a model of transformers or diffusers, on the hub or in a folder."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from probes.api.errors import refusal, stage
from probes.api.models import HubModel
from probes.runtime.hub_files import pretrained, read_json
from probes.tasks import SPEECH, TASKS, is_timm_classifier, task_of_class

_AUTO_CLASSES = {name: task.auto_class for name, task in TASKS.items() if task.auto_class}
#: Weights that no forward pass in evaluation mode reads.
_FOR_TRAINING = ("masked_spec_embed", "mask_token")
_NO_FORWARD_PASS = ("Tokenizer", "Scheduler", "Processor", "Extractor", "SafetyChecker")


def _pipeline(hub_model: HubModel) -> dict[str, list[str]]:
    """The library and class of each network in a diffusers pipeline. Empty for any other model."""
    index = (None if read_json(hub_model, "config.json") else read_json(hub_model, "model_index.json")) or {}
    parts = {name: entry for name, entry in index.items() if isinstance(entry, list) and all(entry) and name[:1] != "_"}
    return {name: entry for name, entry in parts.items() if not any(word in entry[1] for word in _NO_FORWARD_PASS)}


def components(hub_model: HubModel) -> list[str]:
    """The denoiser comes first."""
    with stage("build"):
        return sorted(_pipeline(hub_model), key=lambda name: name not in ("unet", "transformer"))


def _weights(kind: Any, hub_model: HubModel, subfolder: str, **given: Any) -> tuple[Any, list[str]]:
    """The model in float32 whatever its config says, and the weights that its checkpoint lacks.

    Without --trust only safetensors load: the other format is a pickle.
    """
    options: dict[str, Any] = {"torch_dtype": torch.float32}
    if kind.__module__.startswith("transformers"):
        is_renamed = int(import_module("transformers").__version__.partition(".")[0]) >= 5
        options = {"trust_remote_code": hub_model.trust, **({"dtype": torch.float32} if is_renamed else options)}
    try:
        model, loading = pretrained(
            kind,
            hub_model,
            subfolder=subfolder,
            use_safetensors=None if hub_model.trust else True,
            output_loading_info=True,
            **options,
            **given,
        )
    except OSError as error:
        hint = "" if hub_model.trust else " Weights that are a pickle (.bin) load only with --trust."
        said = str(error).splitlines()[0].partition(" Please ")[0]  # its advice is for its own arguments
        raise refusal(f"{said}{hint} If it has only ONNX files, download one and name that.") from error
    parameters = dict(model.named_parameters(remove_duplicate=False))
    missing = [name for name in loading["missing_keys"] if name in parameters and not name.endswith(_FOR_TRAINING)]
    if missing and all(name.startswith("pooler.") for name in missing):  # such a model runs without it
        model.pooler, missing = None, []
    return model.float().eval(), sorted(missing)


def _whole(model: Any, missing: list[str]) -> Any:
    """The library fills a missing weight with random numbers, and any export of that would be "right"."""
    if missing:
        names = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if missing[3:] else "")
        raise refusal(f"its checkpoint lacks weights that a {type(model).__name__} needs: {names}")
    return model


def task_of(model: Any) -> str:
    """That of its class. A class with no head gives features."""
    library, name = import_module("transformers"), type(model).__name__
    first = "text2text-generation"  # BART also fills masks
    for task, auto in ((first, _AUTO_CLASSES[first]), *_AUTO_CLASSES.items(), (SPEECH, "AutoModelForCTC")):
        classes = getattr(getattr(library, auto, None), "_model_mapping", {})
        if type(model.config) in classes and classes[type(model.config)] is type(model):
            return task
    return task_of_class(name)


def _transformers_class(hub_model: HubModel, config: dict[str, Any]) -> Any:
    library, task = import_module("transformers"), hub_model.task
    if task and task not in _AUTO_CLASSES:
        raise refusal(f"unknown task '{task}'. Known: {', '.join(_AUTO_CLASSES)}")
    own = (config.get("architectures") or [""])[0]
    if "auto_map" in config and not hasattr(library, own) and not hub_model.trust:
        raise refusal("it runs code of its own, which is loaded only with --trust")
    if task == SPEECH and not config.get("is_encoder_decoder"):
        return library.AutoModelForCTC
    if not (task or own) and is_timm_classifier(config):
        return library.AutoModelForImageClassification
    remote = next((name for name in config.get("auto_map", ()) if name.startswith("AutoModel")), "AutoModel")
    return getattr(library, _AUTO_CLASSES[task] if task else own or remote, None) or getattr(library, remote)


def float32_bytes(hub_model: HubModel) -> int:
    """Of a generative model's weights, from its config alone. Zero for any other model, or if that does not tell."""
    try:
        library = import_module("transformers")
        kind = getattr(library, read_json(hub_model, "config.json")["architectures"][0])
        if not kind.can_generate():
            return 0
        with torch.device("meta"):
            return 4 * kind(pretrained(library.AutoConfig, hub_model, trust_remote_code=False)).num_parameters()
    except Exception:  # loading it will say what is wrong
        return 0


def _part(model: Any, name: str) -> Any:
    if name in ("encoder", "decoder") and getattr(model.config, "is_encoder_decoder", False):
        return getattr(model, f"get_{name}")()
    parts = {path: part for path, part in model.named_modules() if path and hasattr(part, "main_input_name")}
    if name not in parts:
        raise refusal(f"it has no component '{name}'" + (f". It has: {', '.join(parts)}" if parts else ""))
    return parts[name]


def network(hub_model: HubModel, **options: Any) -> Any:
    """``options`` are for transformers' ``from_pretrained``."""
    component, pipeline = hub_model.component, _pipeline(hub_model)
    if pipeline and component not in pipeline:
        raise refusal(f"it has no component '{component}'. It has: {', '.join(pipeline)}")
    subfolder = component if pipeline else ""
    config = read_json(hub_model, f"{subfolder}/config.json".lstrip("/"))
    if config is None:
        raise refusal("it has no config.json and no model_index.json")
    if "_class_name" in config:
        return _whole(*_weights(getattr(import_module("diffusers"), config["_class_name"]), hub_model, subfolder))
    model, missing = _weights(_transformers_class(hub_model, config), hub_model, subfolder, **options)
    if missing and not hub_model.task:  # the config may name a head that was never saved
        model, missing = _weights(import_module("transformers").AutoModel, hub_model, subfolder)
    model = _whole(model, missing)
    model = _part(model, component) if component and not pipeline else model
    model.config.use_cache = False
    return model
