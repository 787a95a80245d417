"""Find and load a model of transformers or diffusers, on the hub or in a folder."""

from __future__ import annotations

import json
import os
from importlib import import_module
from typing import Any

from probes.api.errors import BackendError, stage
from probes.api.models import HubModel
from probes.api.outcome import Status

TASKS = {
    "feature-extraction": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "image-classification": "AutoModelForImageClassification",
    "object-detection": "AutoModelForObjectDetection",
    "semantic-segmentation": "AutoModelForSemanticSegmentation",
    "depth-estimation": "AutoModelForDepthEstimation",
    "audio-classification": "AutoModelForAudioClassification",
    "automatic-speech-recognition": "AutoModelForSpeechSeq2Seq",
}
_NO_FORWARD_PASS = ("Tokenizer", "Scheduler", "Processor", "Extractor", "SafetyChecker")


def refusal(why: str) -> BackendError:
    return BackendError(Status.UNSUPPORTED, "build", why)


def read_json(target: str, *parts: str) -> dict[str, Any] | None:
    path = os.path.join(target, *parts)
    if not os.path.isdir(target):
        hub = import_module("huggingface_hub")
        try:
            path = hub.hf_hub_download(target, "/".join(parts))
        except hub.utils.LocalEntryNotFoundError as error:
            raise refusal(
                "it is no file or folder here, and the Hugging Face hub is out of reach or refuses it"
            ) from error
        except hub.utils.EntryNotFoundError:
            return None
        except hub.utils.HfHubHTTPError as error:
            raise refusal(
                "it is no file or folder here, and the Hugging Face hub has no such model, or keeps it private"
            ) from error
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return dict(json.load(file))


def _pipeline(target: str) -> dict[str, list[str]]:
    """The library and class of each network in a diffusers pipeline. Empty for any other model."""
    index = (None if read_json(target, "config.json") else read_json(target, "model_index.json")) or {}
    parts = {name: entry for name, entry in index.items() if isinstance(entry, list) and all(entry) and name[:1] != "_"}
    return {name: entry for name, entry in parts.items() if not any(word in entry[1] for word in _NO_FORWARD_PASS)}


def components(hub_model: HubModel) -> list[str]:
    """The denoiser comes first."""
    with stage("build"):
        return sorted(_pipeline(hub_model.name), key=lambda name: name not in ("unet", "transformer"))


def _weights(kind: Any, hub_model: HubModel, subfolder: str) -> Any:
    """Without --trust only safetensors load: the other format is a pickle."""
    options = {"trust_remote_code": hub_model.trust} if kind.__module__.startswith("transformers") else {}
    try:
        only_safe = None if hub_model.trust else True
        model = kind.from_pretrained(hub_model.name, subfolder=subfolder, use_safetensors=only_safe, **options)
        return model.float().eval()
    except OSError as error:
        hint = "" if hub_model.trust else " Weights that are a pickle (.bin) load only with --trust."
        raise refusal(f"{str(error).splitlines()[0]}{hint}") from error


def _transformers_class(hub_model: HubModel, config: dict[str, Any]) -> Any:
    library, task = import_module("transformers"), hub_model.task
    if task and task not in TASKS:
        raise refusal(f"unknown task '{task}'. Known: {', '.join(TASKS)}")
    own = (config.get("architectures") or [""])[0]
    if "auto_map" in config and not hasattr(library, own) and not hub_model.trust:
        raise refusal("it runs code of its own, which is loaded only with --trust")
    if task == "automatic-speech-recognition" and not config.get("is_encoder_decoder"):
        return library.AutoModelForCTC
    remote = next((name for name in config.get("auto_map", ()) if name.startswith("AutoModel")), "AutoModel")
    return getattr(library, TASKS[task] if task else own or remote, None) or getattr(library, remote)


def _part(model: Any, name: str) -> Any:
    if name in ("encoder", "decoder") and getattr(model.config, "is_encoder_decoder", False):
        return getattr(model, f"get_{name}")()
    parts = {path: part for path, part in model.named_modules() if path and hasattr(part, "main_input_name")}
    if name not in parts:
        raise refusal(f"it has no component '{name}'" + (f". It has: {', '.join(parts)}" if parts else ""))
    return parts[name]


def network(hub_model: HubModel) -> Any:
    target, component = hub_model.name, hub_model.component
    pipeline = _pipeline(target)
    if pipeline and component not in pipeline:
        raise refusal(f"it has no component '{component}'. It has: {', '.join(pipeline)}")
    subfolder = component if pipeline else ""
    config = read_json(target, *filter(None, (subfolder, "config.json")))
    if config is None:
        raise refusal("it has no config.json and no model_index.json")
    if "_class_name" in config:
        return _weights(getattr(import_module("diffusers"), config["_class_name"]), hub_model, subfolder)
    model = _weights(_transformers_class(hub_model, config), hub_model, subfolder)
    model = _part(model, component) if component and not pipeline else model
    model.config.use_cache = False
    return model
