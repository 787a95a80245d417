"""The networks of a generative model, as modules whose key-value cache is in their inputs and outputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch

from probes.api.models import BATCH, HubModel, TensorSpec
from probes.backends.torch import hub, hub_inputs
from probes.backends.torch.adapter import ModuleAdapter
from probes.prediction.loop import ENCODER, ENCODER_STATES, past_name, present_name


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _cache_argument(model: Any) -> str:
    return "past_key_values" if takes(model, "past_key_values") else "cache"


def _new_cache(pairs: Any = None) -> Any:
    return import_module("transformers").DynamicCache(pairs)


def _with_cross_attention(own: Any, cross: Any) -> Any:
    return import_module("transformers").EncoderDecoderCache(own, cross)


def _named(cache: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    return {
        f"{prefix}{kind}_{number}": tensor
        for number, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _cache_of(tensors: Mapping[str, torch.Tensor], prefix: str) -> Any:
    """It keeps every token, also in a layer with a sliding window, whose mask then hides the older ones."""
    layers = range(sum(name.startswith(f"{prefix}key_") for name in tensors))
    pairs = [(tensors[f"{prefix}key_{number}"], tensors[f"{prefix}value_{number}"]) for number in layers]
    cache = _new_cache(pairs)
    for layer, (keys, values) in zip(cache.layers, pairs):  # its own copies would be made at every step
        layer.keys, layer.values = keys, values
    return cache


def _encode(model: Any, tensors: dict[str, torch.Tensor], has_cache: bool) -> dict[str, torch.Tensor]:
    """With the keys and values of the decoder's cross-attention, which no step changes."""
    states = model.get_encoder()(**tensors)[0]
    if not has_cache:
        return {ENCODER_STATES: states}
    start = torch.zeros_like(states[:, :1, 0], dtype=torch.int64)
    cache = _with_cross_attention(_new_cache(), _new_cache())
    model(encoder_outputs=(states,), decoder_input_ids=start, use_cache=True, **{_cache_argument(model): cache})
    return {ENCODER_STATES: states, **_named(cache.cross_attention_cache, "cross_")}


def _decode(model: Any, tensors: dict[str, torch.Tensor], has_cache: bool) -> dict[str, torch.Tensor]:
    own = cache = _cache_of(tensors, past_name("")) if has_cache else None
    if model.config.is_encoder_decoder:
        cache = _with_cross_attention(own, _cache_of(tensors, "cross_")) if has_cache else None
        given = {"decoder_input_ids": tensors["tokens"], "encoder_outputs": (tensors[ENCODER_STATES],)}
        optional = {"attention_mask": tensors.get("encoder_mask")}
    else:
        given = {"input_ids": tensors["tokens"]}
        optional = {"attention_mask": tensors.get("mask"), "position_ids": tensors.get("positions")}
    given.update({name: tensor for name, tensor in optional.items() if tensor is not None})
    given.update({_cache_argument(model): cache} if has_cache else {})
    if takes(model, "logits_to_keep"):
        logits = model(**given, use_cache=has_cache, logits_to_keep=tensors["wanted"]).logits
    else:
        logits = model(**given, use_cache=has_cache).logits[:, tensors["wanted"]]
    presents = _named(own) if has_cache else {}
    return {"logits": logits, **{present_name(name): tensor for name, tensor in presents.items()}}


def _encoder_inputs(model: Any) -> list[TensorSpec]:
    return [spec for spec in hub_inputs.transformers_inputs(model) if spec.name != "decoder_input_ids"]


def small_call(inputs: Iterable[TensorSpec]) -> dict[str, np.ndarray]:
    """Random tokens, and ones for the rest. Each dynamic size is 2."""
    random, found = np.random.default_rng(0), {}
    for spec in inputs:
        shape = [dim if isinstance(dim, int) else 2 for dim in spec.dims or ()]
        found[spec.name] = random.integers(1, spec.table_size or 2, shape).astype(spec.dtype)
    return found


def _cache_inputs(model: Any, encoded: Mapping[str, torch.Tensor]) -> list[TensorSpec]:
    cache = own = _new_cache()
    tokens = torch.ones((2, 2), dtype=torch.int64)
    given: dict[str, Any] = {"input_ids": tokens}
    if encoded:
        cache = _with_cross_attention(own, _new_cache())
        given = {"decoder_input_ids": tokens, "encoder_outputs": (encoded[ENCODER_STATES],)}
    model(**given, use_cache=True, **{_cache_argument(model): cache})
    if not own.layers:
        raise ValueError("its state is no key-value cache")
    return [
        TensorSpec(past_name(name), "float32", (BATCH, tensor.shape[1], "past", tensor.shape[3]))
        for name, tensor in _named(own).items()
    ]


def _decoder_inputs(model: Any, has_cache: bool) -> list[TensorSpec]:
    specs = [TensorSpec("tokens", "int64", (BATCH, "new")), TensorSpec("wanted", "int64", ("wanted",))]
    encoded = {}
    if model.config.is_encoder_decoder:
        source = _encoder_inputs(model)
        encoded = _encode(model, {name: torch.tensor(values) for name, values in small_call(source).items()}, has_cache)
        specs += [
            TensorSpec(name, "float32", (BATCH, *tensor.shape[1:-2], "source", tensor.shape[-1]))
            for name, tensor in encoded.items()
        ]
        if any(spec.name == "attention_mask" for spec in source):
            specs.append(TensorSpec("encoder_mask", "int64", (BATCH, "source")))
    else:
        if takes(model, "attention_mask"):
            specs.append(TensorSpec("mask", "int64", (BATCH, "total")))
        if takes(model, "position_ids"):
            specs.append(TensorSpec("positions", "int64", (BATCH, "new")))
    return specs + (_cache_inputs(model, encoded) if has_cache else [])


def adapter_for(model: Any, network: str, has_cache: bool) -> ModuleAdapter:
    call = _encode if network == ENCODER else _decode
    with torch.no_grad():
        inputs = _encoder_inputs(model) if network == ENCODER else _decoder_inputs(model, has_cache)
    return ModuleAdapter(model, inputs, lambda module, tensors: call(module, tensors, has_cache))


def with_plain_attention(hub_model: HubModel) -> Any:
    """The export of the fused kernel would scale all the cached keys at every step."""
    return hub.network(hub_model, attn_implementation="eager")


def load(hub_model: HubModel) -> ModuleAdapter:
    return adapter_for(with_plain_attention(hub_model), hub_model.network, hub_model.has_cache)
