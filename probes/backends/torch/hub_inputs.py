"""The inputs of transformers' and diffusers' models, for one forward pass with no key-value cache."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from probes.backends.torch.hub import network, read_json, refusal
from probes.backends.torch.subject import Subject
from probes.models.signature import Port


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


def _as_processed(port: Port, target: str) -> Port:
    """A model that interpolates its positions may have been trained at another size than its processor gives."""
    dims = list(port.dims or ())
    if port.name != "pixel_values" or isinstance(dims[-1], str):
        return port
    processor = read_json(target, "preprocessor_config.json") or {}
    size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    if isinstance(size, dict) and {"height", "width"} <= set(size):
        return port._replace(dims=[*dims[:2], size["height"], size["width"]])
    return port


def _transformers_subject(model: Any, source: dict[str, Any]) -> Subject:
    parameters = inspect.signature(model.forward).parameters
    fixed = {"use_cache": False} if "use_cache" in parameters else {}
    ports = [_as_processed(port, source["target"]) for port in _transformers_ports(model)]
    if (
        source["component"] == "decoder" and "encoder_hidden_states" in parameters
    ):  # without them it would skip its attention
        width = getattr(model.config, "cross_attention_hidden_size", None) or model.config.hidden_size
        ports.append(Port("encoder_hidden_states", "float32", ["batch", "encoder_sequence", width]))
    return Subject(model, ports, lambda module, tensors: module(**tensors, **fixed))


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


def load(source: dict[str, Any]) -> Subject:
    model = network(source)
    if type(model).__module__.startswith("diffusers"):
        return _diffusers_subject(model)
    return _transformers_subject(model, source)
