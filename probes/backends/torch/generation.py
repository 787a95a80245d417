"""How a transformers model generates: its settings, its own ``generate``, and the calls that its networks get."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from probes.api.behaviour import TRACE_DB
from probes.api.errors import message_of, refusal, stage
from probes.api.models import Generation, HubModel, Network
from probes.api.trials import Sample
from probes.backends.torch import loaders, networks
from probes.backends.torch.adapter import ModuleAdapter
from probes.backends.torch.runner import Runner
from probes.prediction.loop import DECODER, ENCODER, NO_TOKEN, DecoderState, Loop, cache_names, past_name, positions_of
from probes.runtime import npz
from probes.runtime.fidelity import snr

#: The settings of a generation config that ``TokenChooser`` follows, each with the value at which it does nothing.
_RULES = {
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ()),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
    "repetition_penalty": 1.0,
}
_RULES_NOT_FOLLOWED = {
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "stop_strings", "watermarking_config"), None),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    "encoder_no_repeat_ngram_size": 0,
}
_CONTROL_TOKENS = 3


def _settings_in_use(config: Any, idle: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: getattr(config, name, None) for name in idle}
    return {name: value for name, value in found.items() if value not in (None, [], idle[name])}


def _stop_tokens(model: Any) -> list[int]:
    stop = model.generation_config.eos_token_id
    return [] if stop is None else np.ravel(stop).tolist()


def _tensors(model: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {
        name: torch.tensor(values, device=model.device, dtype=model.dtype if values.dtype.kind == "f" else None)
        for name, values in arrays.items()
    }


def _as_original(adapter: ModuleAdapter, threads: int, generation: Mapping[str, Any]) -> OriginalRunner:
    settings = {"device": "cpu", "dtype": "float32", "threads": threads, "inputs": adapter.module.names}
    return OriginalRunner(adapter, settings, generation)


def _generated(model: Any, inputs: Mapping[str, np.ndarray], least: int, most: int) -> np.ndarray:
    """Greedy, with the tokens that the decoder began with."""
    options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "use_cache": True, "max_new_tokens": most}
    if least:
        options["min_new_tokens"] = least
    if model.config.model_type == "whisper":  # it would strip its start, and go on where it meets a timestamp
        options["force_unique_generate_call"] = True
    with torch.no_grad():
        return model.generate(**_tensors(model, inputs), **options).cpu().numpy()


class OriginalRunner:
    """Answers as a ``Loop`` does, by the model's own ``generate`` and by forward passes with no cache."""

    def __init__(self, adapter: ModuleAdapter, settings: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
        module = adapter.moved(settings["device"], settings["dtype"])
        self._model, self._names, self._generation = module.model, module.names, generation
        self._forward = Runner(module.named, settings, ())

    def _free(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: inputs[name] for name in self._names if name != "decoder_input_ids"}
        whole = _generated(self._model, given, int(inputs.get("min_new_tokens", 0)), int(inputs["max_new_tokens"]))
        start, tokens = np.hsplit(whole, [len(self._generation["start"]) or given["input_ids"].shape[1]])
        stops = np.isin(tokens, _stop_tokens(self._model))
        return {"tokens": np.where(stops.cumsum(axis=1) - stops > 0, NO_TOKEN, tokens), "start": start}

    def _forced(self, inputs: Mapping[str, Any]) -> np.ndarray:
        continuation, arrays = inputs["continuation"], {name: inputs[name] for name in self._names}
        read = "decoder_input_ids" if self._generation["start"] else "input_ids"
        arrays[read] = np.hstack([arrays[read], np.maximum(continuation[:, :-1], 0)])
        if read == "input_ids" and "attention_mask" in arrays:
            arrays["attention_mask"] = np.hstack([arrays["attention_mask"], np.ones_like(continuation[:, :-1])])
            if networks.takes(self._model, "position_ids"):
                arrays["position_ids"] = positions_of(arrays["attention_mask"])
        kept = {"logits_to_keep": continuation.shape[1]} if networks.takes(self._model, "logits_to_keep") else {}
        with torch.no_grad():
            logits = self._model(**_tensors(self._model, arrays), **kept, use_cache=False).logits
        return logits[:, -continuation.shape[1] :].float().cpu().numpy()[continuation != NO_TOKEN]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if "continuation" in inputs:
            return {"logits": self._forced(inputs)}
        return self._free(inputs) if "max_new_tokens" in inputs else self._forward(inputs)


def generate(hub_model: HubModel, generation: Mapping[str, Any], threads: int, sample: Sample) -> None:
    runner = _as_original(loaders.load(hub_model), threads, generation)
    with stage("run"):
        npz.save(sample.expected, runner(npz.load(sample.inputs)))


def _decoder_start(model: Any, example: Mapping[str, np.ndarray]) -> dict[str, Any]:
    if not model.config.is_encoder_decoder:
        return {"start": [], "languages": []}
    start, config = _generated(model, example, 1, 1)[0, :-1].tolist(), model.generation_config
    languages = sorted(getattr(config, "lang_to_id", {}).values())
    named = [token for _, token in getattr(config, "forced_decoder_ids", None) or ()]
    if getattr(config, "language", None) or set(named) & set(languages) or not set(start) & set(languages):
        return {"start": start, "languages": []}
    return {"start": [NO_TOKEN if token in languages else token for token in start], "languages": languages}


def _limits(config: Any) -> dict[str, int]:
    """Where rotary embeddings change their frequencies at a length, an export keeps only the first ones."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("longrope", "dynamic"):
        return {}
    return {"sequence": rope.get("original_max_position_embeddings") or config.max_position_embeddings}


def _contexts(config: Any) -> dict[str, int | None]:
    decoder = config.get_text_config(decoder=True)
    lengths = [getattr(decoder, name, None) for name in ("max_target_positions", "max_position_embeddings")]
    lengths += _limits(decoder).values()
    source = getattr(getattr(config, "encoder", config), "max_position_embeddings", None)
    windows = [getattr(decoder, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")]
    return {
        "context": min((length for length in lengths if length and length > 0), default=None),
        "source_context": source if config.is_encoder_decoder else None,
        "window": max(filter(None, windows), default=None),
    }


def _outputs(adapter: ModuleAdapter, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    with torch.no_grad():
        return {name: tensor.numpy() for name, tensor in adapter.module.named(*adapter.tensors(feeds)).items()}


class _Recorder:
    """A loop around the networks in torch, which keeps the last call of each."""

    def __init__(self, model: Any, settings: Mapping[str, Any], has_cache: bool) -> None:
        names = [DECODER, ENCODER] if model.config.is_encoder_decoder else [DECODER]
        self.adapters = {name: networks.adapter_for(model, name, has_cache) for name in names}
        self.calls: dict[str, Mapping[str, np.ndarray]] = {}
        ports = {name: {"inputs": adapter.module.names, "outputs": []} for name, adapter in self.adapters.items()}
        dims = {spec.name: spec.dims or () for spec in self.adapters[DECODER].inputs}
        cache = {name: list(dims[past_name(name)][1::2]) for name in cache_names(dims)}
        self.settings: dict[str, Any] = {**settings, "networks": ports, "cache": cache}
        self.loop = Loop({name: partial(self._run, name) for name in names}, self.settings)

    def _run(self, name: str, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.calls[name], outputs = feeds, _outputs(self.adapters[name], feeds)
        self.settings["networks"][name]["outputs"] = list(outputs)
        return outputs


def _controlled(model: Any, settings: Mapping[str, Any], has_cache: bool, call: Mapping[str, Any], true: Any) -> Any:
    """A recorder whose loop gives the original's logits, so that no runtime is blamed for the loop."""
    recorder = _Recorder(model, settings, has_cache)
    if (snr_db := snr(true, recorder.loop(dict(call))["logits"])) < TRACE_DB:
        raise ValueError(f"a token at a time it gives other logits than in one pass ({snr_db:.0f} dB)")
    return recorder


def describe(hub_model: HubModel) -> Generation | None:
    """None for a model that does not generate text. Raises ``BackendError`` for one that no loop here can drive."""
    adapter = loaders.load(hub_model)
    original, names = adapter.module.model, adapter.module.names
    if not (hasattr(original, "generation_config") and original.can_generate()):
        return None
    with stage("build"):
        if not hasattr(import_module("transformers").DynamicCache(), "layers"):
            raise refusal("that needs transformers 5, as in optdoctor's `generate` extra")
        if not {"input_ids", "input_features"} & set(names) or {"pixel_values", "input_values"} & set(names):
            raise refusal("it reads neither tokens alone nor a spectrogram")
        example = networks.small_call(spec for spec in adapter.inputs if spec.name != "decoder_input_ids")
        config = original.generation_config
        rules = {**_settings_in_use(config, _RULES), "eos_token_id": _stop_tokens(original)}
        settings = {
            "input": names[0],
            "rules": rules,
            **_decoder_start(original, example),
            **_contexts(original.config),
        }
        runner = _as_original(adapter, torch.get_num_threads(), settings)
        free = runner({**example, "min_new_tokens": _CONTROL_TOKENS, "max_new_tokens": _CONTROL_TOKENS})
        call = {**example, "continuation": free["tokens"]}
        call.update({"decoder_input_ids": free["start"]} if settings["start"] else {})
        true, model, why_no_cache = runner(call)["logits"], networks.with_plain_attention(hub_model), ""
        try:
            recorder = _controlled(model, settings, True, call, true)
        except Exception as error:  # each model class has kinds of its own
            recorder, why_no_cache = _controlled(model, settings, False, call, true), message_of(error)
        recorder.settings["one_pass_skips_padding"] = False
        if not settings["start"] and "attention_mask" in example:
            example["attention_mask"][:, 0] = 0
            own, counted = (run(example)["logits"][:, 1:] for run in (runner, recorder.loop))
            recorder.settings["one_pass_skips_padding"] = snr(own, counted) < TRACE_DB
    found = {
        name: Network(tuple(one.inputs), tuple(recorder.settings["networks"][name]["outputs"]))
        for name, one in recorder.adapters.items()
    }
    not_followed = list(_settings_in_use(config, _RULES_NOT_FOLLOWED))
    is_llama_like = bool(getattr(original.config, "rope_parameters", None)) and not (settings["start"] or why_no_cache)
    architecture, limits = type(original).__name__, _limits(original.config)
    return Generation(recorder.settings, found, architecture, why_no_cache, not_followed, limits, is_llama_like)


def _whole_texts(recorder: _Recorder, call: Mapping[str, np.ndarray]) -> Iterator[tuple[DecoderState, np.ndarray, int]]:
    """For each prompt by itself: a new state, all its real tokens, and how many of those the prompt has."""
    for row in range(len(call["continuation"])):
        own = {name: values[[row]] for name, values in call.items()}
        state, tokens, mask = recorder.loop.begin(own)
        whole = np.hstack([tokens[mask == 1], own["continuation"][own["continuation"] != NO_TOKEN]])
        yield state, whole[None], int(mask.sum())


def record_calls(
    hub_model: HubModel, settings: Mapping[str, Any], typical: str, calibration: Sequence[str], folder: str
) -> list[dict[str, str]]:
    """By network, the file of a call. The first is to export with, and the others read one whole text each."""
    found: list[dict[str, str]] = []

    def save() -> None:
        found.append({name: os.path.join(folder, f"{name} {len(found)}.npz") for name in recorder.calls})
        for name, path in found[-1].items():
            npz.save(path, recorder.calls[name])

    with stage("build"):
        recorder = _Recorder(networks.with_plain_attention(hub_model), settings, bool(settings["cache"]))
        state, tokens, _ = next(_whole_texts(recorder, npz.load(typical)))
        # Several tokens after a cache, since an exporter takes a size of 1 for a fixed one.
        for half in np.hsplit(np.resize(tokens, (1, max(tokens.size, 5))), [2]):
            state.all_logits(half)
        save()
        for call in map(npz.load, calibration):
            for state, tokens, prompt in _whole_texts(recorder, call):
                state.all_logits(tokens)
                last = recorder.calls[DECODER]
                recorder.calls[DECODER] = {**last, "wanted": last["wanted"][prompt - tokens.size - 1 :]}
                save()
    return found
