"""The inputs of transformers' and diffusers' models, for one forward pass with no key-value cache."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from probes.api.errors import refusal
from probes.api.models import HubModel, TensorSpec
from probes.backends.torch.adapter import ModuleAdapter
from probes.backends.torch.hub import network, task_of
from probes.runtime.standalone_pipeline import decodes
from probes.tasks.processors import processed_size


def _side(config: Any, name: str, default: int) -> list[int]:
    size = getattr(config, name, None) or default
    return list(size) if isinstance(size, (list, tuple)) else [size, size]


def _token_inputs(config: Any, parameters: Any) -> list[TensorSpec]:
    limit = getattr(config, "max_position_embeddings", None) or 512
    dims = ("batch", "sequence" if limit >= 34 else limit)
    specs = [
        TensorSpec("input_ids", "int64", dims, table_size=getattr(config, "vocab_size", None)),
        TensorSpec("attention_mask", "int64", dims),
    ]
    if getattr(config, "type_vocab_size", 0) > 1:
        specs.append(TensorSpec("token_type_ids", "int64", dims))
    return [spec for spec in specs if spec.name in parameters or spec.name == "input_ids"]


def transformers_inputs(model: Any) -> list[TensorSpec]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    vision, text = (getattr(config, name, None) or config for name in ("vision_config", "text_config"))
    if "pixel_values" in parameters and hasattr(getattr(config, "encoder", None), "image_size"):
        vision = config.encoder
    takes_tokens = "input_ids" in parameters or not {"pixel_values", "input_features", "input_values"} & set(parameters)
    specs = _token_inputs(text, parameters) if takes_tokens else []
    if "pixel_values" in parameters:
        side = _side(vision, "image_size", 0)
        if (timm_config := getattr(config, "pretrained_cfg", None) or {}).get("fixed_input_size"):
            side = list(timm_config["input_size"][1:])
        channels, sides = getattr(vision, "num_channels", 3), side if side[0] else ["height", "width"]
        specs.append(TensorSpec("pixel_values", "float32", ("batch", channels, *sides)))
    if "input_features" in parameters:
        specs.append(
            TensorSpec("input_features", "float32", ("batch", config.num_mel_bins, 2 * config.max_source_positions))
        )
    if "input_values" in parameters:
        specs.append(TensorSpec("input_values", "float32", ("batch", "samples")))
    if "decoder_input_ids" in parameters:
        vocabulary = getattr(getattr(config, "decoder", None) or config, "vocab_size", None)
        specs.append(TensorSpec("decoder_input_ids", "int64", ("batch", "decoder_sequence"), table_size=vocabulary))
    return specs


def _as_processed(spec: TensorSpec, hub_model: HubModel) -> TensorSpec:
    """A model that interpolates its positions may have been trained at another size than its processor gives."""
    dims = list(spec.dims or ())
    if spec.name == "pixel_values" and isinstance(dims[-1], int) and (size := processed_size(hub_model)):
        return spec._replace(dims=(*dims[:2], *size))
    return spec


def _transformers_adapter(model: Any, hub_model: HubModel) -> ModuleAdapter:
    parameters = inspect.signature(model.forward).parameters
    fixed = {"use_cache": False} if "use_cache" in parameters else {}
    specs = [_as_processed(spec, hub_model) for spec in transformers_inputs(model)]
    if (
        hub_model.component == "decoder" and "encoder_hidden_states" in parameters
    ):  # without them it would skip its attention
        width = getattr(model.config, "cross_attention_hidden_size", None) or model.config.hidden_size
        specs.append(TensorSpec("encoder_hidden_states", "float32", ("batch", "encoder_sequence", width)))
    return ModuleAdapter(model, specs, lambda module, tensors: module(**tensors, **fixed))


def _unet_adapter(model: Any) -> ModuleAdapter:
    config = model.config
    conditional = "encoder_hidden_states" in inspect.signature(model.forward).parameters
    side: list[Any] = ["height", "width"] if conditional else _side(config, "sample_size", 32)
    specs = [
        TensorSpec("sample", "float32", ("batch", config.in_channels, *side)),
        TensorSpec("timestep", "float32", ("batch",)),
    ]
    if conditional:
        width = config.get("encoder_hid_dim") or config.cross_attention_dim
        width = width if isinstance(width, int) else width[0]
        specs.append(TensorSpec("encoder_hidden_states", "float32", ("batch", "sequence", width)))
    extra = ("text_embeds", "time_ids") if config.get("addition_embed_type") == "text_time" else ()
    if extra:
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        specs.append(TensorSpec("text_embeds", "float32", ("batch", pooled)))
        specs.append(TensorSpec("time_ids", "float32", ("batch", 6)))

    def call(module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        added = {"added_cond_kwargs": {name: tensors[name] for name in extra}} if extra else {}
        return module(**{name: tensor for name, tensor in tensors.items() if name not in extra}, **added)

    return ModuleAdapter(model, specs, call)


def _diffusers_adapter(model: Any) -> ModuleAdapter:
    if type(model).__name__ in ("UNet2DModel", "UNet2DConditionModel"):
        return _unet_adapter(model)
    if decodes(model):
        spec = TensorSpec("latents", "float32", ("batch", model.config.latent_channels, "height", "width"))
        return ModuleAdapter(model, [spec], lambda module, tensors: module.decode(tensors["latents"]))
    raise refusal(
        f"the inputs of a {type(model).__name__} are not known here; give it as file.py:function with example inputs"
    )


def load(hub_model: HubModel) -> ModuleAdapter:
    model = network(hub_model)
    if type(model).__module__.startswith("diffusers"):
        return _diffusers_adapter(model)
    adapter = _transformers_adapter(model, hub_model)
    adapter.task = hub_model.task or task_of(model)
    return adapter
