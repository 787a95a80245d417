"""Models of transformers and diffusers, as one forward pass with no key-value cache."""

from __future__ import annotations

import inspect
import json
import os
from importlib import import_module
from typing import Any

import torch

from probes.backends.torch.subject import Subject
from probes.models.signature import Port
from probes.outcome import UNSUPPORTED
from probes.stages import Stopped, stage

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


def refusal(why: str) -> Stopped:
    return Stopped(UNSUPPORTED, "build", why)


def _is_out_of_reach(hub: Any, target: str, name: str) -> bool:
    """For a file that is not cached, the hub's client would go on trying for half a minute."""
    if hub.try_to_load_from_cache(target, name) is not None:
        return False
    for _ in range(2):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(target, name))
        except Exception as error:
            if "Connect" in type(error).__name__:
                continue
        return False
    return True


def _json(target: str, *parts: str) -> dict[str, Any] | None:
    path = os.path.join(target, *parts)
    if not os.path.isdir(target):
        hub = import_module("huggingface_hub")
        try:
            name = "/".join(parts)
            path = hub.hf_hub_download(target, name, local_files_only=_is_out_of_reach(hub, target, name))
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
        return dict(json.loads(file.read()))


def _pipeline(target: str) -> dict[str, list[str]]:
    """The library and class of each network in a diffusers pipeline. Empty for any other model."""
    index = (None if _json(target, "config.json") else _json(target, "model_index.json")) or {}
    parts = {
        name: entry
        for name, entry in index.items()
        if isinstance(entry, list) and all(entry) and not name.startswith("_")
    }
    return {name: entry for name, entry in parts.items() if not any(word in entry[1] for word in _NO_FORWARD_PASS)}


def components(source: dict[str, Any]) -> list[str]:
    """The denoiser comes first."""
    with stage("build"):
        return sorted(_pipeline(source["target"]), key=lambda name: name not in ("unet", "transformer"))


def _side(config: Any, name: str, default: int) -> list[int]:
    size = getattr(config, name, None) or default
    return list(size) if isinstance(size, (list, tuple)) else [size, size]


def _token_ports(config: Any, parameters: Any) -> list[Port]:
    limit = getattr(config, "max_position_embeddings", None) or 512
    dims: list[int | str] = ["batch", "sequence" if limit >= 34 else limit]
    ports = [
        Port("input_ids", "int64", dims, below=getattr(config, "vocab_size", None)),
        Port("attention_mask", "int64", dims),
    ]
    ports += [Port("token_type_ids", "int64", dims)] * (getattr(config, "type_vocab_size", 0) > 1)
    return [port for port in ports if port.name in parameters or port.name == "input_ids"]


def _transformers_ports(model: Any) -> list[Port]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    vision, text = (getattr(config, name, None) or config for name in ("vision_config", "text_config"))
    vision = (
        getattr(config, "encoder", None)
        if "pixel_values" in parameters and hasattr(getattr(config, "encoder", None), "image_size")
        else vision
    )
    ports = (
        _token_ports(text, parameters)
        if "input_ids" in parameters or not {"pixel_values", "input_features", "input_values"} & set(parameters)
        else []
    )
    if "pixel_values" in parameters:
        side = _side(vision, "image_size", 0)
        ports.append(
            Port(
                "pixel_values",
                "float32",
                ["batch", getattr(vision, "num_channels", 3), *(side if side[0] else ("height", "width"))],
            )
        )
    if "input_features" in parameters:
        ports.append(Port("input_features", "float32", ["batch", config.num_mel_bins, 2 * config.max_source_positions]))
    if "input_values" in parameters:
        ports.append(Port("input_values", "float32", ["batch", "samples"]))
    if "decoder_input_ids" in parameters:
        vocabulary = getattr(getattr(config, "decoder", None) or config, "vocab_size", None)
        ports.append(Port("decoder_input_ids", "int64", ["batch", "decoder_sequence"], below=vocabulary))
    return ports


def _transformers_subject(model: Any) -> Subject:
    parameters = inspect.signature(model.forward).parameters
    fixed = {"use_cache": False} if "use_cache" in parameters else {}
    return Subject(model, _transformers_ports(model), lambda module, tensors: module(**tensors, **fixed))


def _unet_subject(model: Any) -> Subject:
    config = model.config
    conditional = "encoder_hidden_states" in inspect.signature(model.forward).parameters
    side: list[Any] = ["height", "width"] if conditional else _side(config, "sample_size", 32)
    ports = [Port("sample", "float32", ["batch", config.in_channels, *side]), Port("timestep", "float32", ["batch"])]
    if conditional:
        width = config.get("encoder_hid_dim") or config.cross_attention_dim
        ports.append(
            Port(
                "encoder_hidden_states", "float32", ["batch", "sequence", width if isinstance(width, int) else width[0]]
            )
        )
    extra = ("text_embeds", "time_ids") if config.get("addition_embed_type") == "text_time" else ()
    if extra:
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        ports += [Port("text_embeds", "float32", ["batch", pooled]), Port("time_ids", "float32", ["batch", 6])]

    def call(module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        added = {"added_cond_kwargs": {name: tensors[name] for name in extra}} if extra else {}
        return module(**{name: tensor for name, tensor in tensors.items() if name not in extra}, **added)

    return Subject(model, ports, call)


def _diffusers_subject(model: Any) -> Subject:
    if type(model).__name__ in ("UNet2DModel", "UNet2DConditionModel"):
        return _unet_subject(model)
    if hasattr(model, "decode") and "latent_channels" in model.config:  # a pipeline only decodes with it
        port = Port("latents", "float32", ["batch", model.config.latent_channels, "height", "width"])
        return Subject(model, [port], lambda module, tensors: module.decode(tensors["latents"]))
    raise refusal(
        f"the inputs of a {type(model).__name__} are not known here; give it as file.py:function with example inputs"
    )


def _weights(kind: Any, source: dict[str, Any], subfolder: str) -> Any:
    """Without --trust only safetensors load: the other format is a pickle."""
    options = {"trust_remote_code": source["trust"]} if kind.__module__.startswith("transformers") else {}
    try:
        return (
            kind.from_pretrained(
                source["target"], subfolder=subfolder, use_safetensors=None if source["trust"] else True, **options
            )
            .float()
            .eval()
        )
    except OSError as error:
        hint = "" if source["trust"] else " Weights that are a pickle (.bin) load only with --trust."
        raise refusal(f"{str(error).splitlines()[0]}{hint}") from error


def _transformers_class(source: dict[str, Any], config: dict[str, Any]) -> Any:
    library, task = import_module("transformers"), source["task"]
    if task and task not in TASKS:
        raise refusal(f"unknown task '{task}'. Known: {', '.join(TASKS)}")
    own = (config.get("architectures") or [""])[0]
    if "auto_map" in config and not hasattr(library, own) and not source["trust"]:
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


def network(source: dict[str, Any]) -> Any:
    target, component = source["target"], source["component"]
    pipeline = _pipeline(target)
    if pipeline and component not in pipeline:
        raise refusal(f"it has no component '{component}'. It has: {', '.join(pipeline)}")
    subfolder = component if pipeline else ""
    config = _json(target, *filter(None, (subfolder, "config.json")))
    if config is None:
        raise refusal("it has no config.json and no model_index.json")
    if "_class_name" in config:
        return _weights(getattr(import_module("diffusers"), config["_class_name"]), source, subfolder)
    model = _weights(_transformers_class(source, config), source, subfolder)
    model = _part(model, component) if component and not pipeline else model
    model.config.use_cache = False
    return model


def load(source: dict[str, Any]) -> Subject:
    model = network(source)
    return _diffusers_subject(model) if type(model).__module__.startswith("diffusers") else _transformers_subject(model)
