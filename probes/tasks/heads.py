"""What a model's own files say of its outputs: its pooling, its classes or its alphabet."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import Any

from probes.api.errors import BackendError, message_of, refusal
from probes.api.models import HubModel
from probes.api.tasks import PICTURE, RECORDING
from probes.runtime import hub_files, npz

_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("identity", "sigmoid", "tanh")
_DENSE_WEIGHTS = "dense.npz"
_LEAST_BOX_SCORE = 0.5


class NoAnswers(Exception):
    """The model runs, but its outputs cannot be turned into answers here."""


class Source:
    """The files that came with a model, if any did. What a result needs of them is written to ``folder``."""

    def __init__(self, model: HubModel | None, reads: str, folder: str) -> None:
        self.model, self.reads, self.folder = model, reads, folder
        #: What was assumed.
        self.notes: list[str] = []

    def file(self, name: str) -> Any:
        """A JSON file's content, or None."""
        try:
            return self.model and hub_files.read_json(self.model, name)
        except hub_files.OutOfReach:
            if (note := f"The hub is out of reach, so {name} is taken to be absent.") not in self.notes:
                self.notes.append(note)
            return None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.file("config.json") or {}

    def load(self, kind: str, **options: Any) -> Any:
        """One of transformers' Auto classes."""
        assert self.model
        auto = getattr(import_module("transformers"), kind)
        try:
            return hub_files.pretrained(auto, self.model, trust_remote_code=self.model.trust, **options)
        except Exception as error:
            raise refusal(f"the model's {kind[4:]} does not load: {message_of(error)}") from error

    @cached_property
    def full_config(self) -> Any:
        """With the defaults that the file leaves out. None if transformers does not read it."""
        with suppress(BackendError, ImportError):
            return self.load("AutoConfig") if self.config else None
        return None

    @cached_property
    def labels(self) -> list[str]:
        names = self.config.get("id2label") or getattr(self.full_config, "id2label", None) or {}
        by_index = {int(index): str(name) for index, name in names.items()}
        return [by_index.get(index, str(index)) for index in range(max(by_index, default=-1) + 1)]


def nothing(source: Source) -> dict[str, Any]:
    return {}


def _activation(path: str) -> str:
    """From the name of one of torch's classes."""
    if (name := path.rpartition(".")[2].lower()) not in _ACTIVATIONS:
        raise NoAnswers(f"its activation {path} is not known here")
    return name


def _dense(source: Source, path: str, number: int) -> tuple[str, dict[str, Any]]:
    assert source.model
    config, file = source.file(f"{path}/config.json"), hub_files.fetch(source.model, f"{path}/model.safetensors")
    if not (config and file) or config.get("use_residual"):
        raise NoAnswers(f"its module {path} is no plain Dense layer with safetensors weights")
    tensors = import_module("safetensors.numpy").load_file(file)
    weights = {f"{number}.{name.rpartition('.')[2]}": values.astype("float32") for name, values in tensors.items()}
    return _activation(config["activation_function"]), weights


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [
        mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")
    ]
    return [modes] if isinstance(modes, str) else list(modes) or ["mean"]


def pooling(source: Source) -> dict[str, Any]:
    """The modules that sentence-transformers runs after the network."""
    if source.reads in (PICTURE, RECORDING):
        return {"outputs": ["image_embeds", "pooler_output", "last_hidden_state"], "pooling": ["mean"]}
    settings: dict[str, Any] = {"outputs": ["text_embeds", "last_hidden_state"], "pooling": ["mean"], "steps": []}
    modules, weights = source.file("modules.json"), {}
    if not modules:
        source.notes.append("It names no pooling, so a text's embedding is the mean of its tokens, not normalized.")
    for module in modules or ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            if (config := source.file(f"{module['path']}/config.json")) is None:
                raise NoAnswers(f"it lacks {module['path']}/config.json, which says how it pools")
            if not config.get("include_prompt", True) and default_prompt(source):
                raise NoAnswers("its pooling leaves out the prompt, which is not known here")
            settings["pooling"] = _pooling_modes(config)
        elif kind == "Dense":
            activation, own = _dense(source, module["path"], len(settings["steps"]))
            settings["steps"].append(activation)
            weights.update(own)
        elif kind == "Normalize":
            settings["steps"].append("normalize")
        elif kind not in ("Transformer", "Dropout"):
            raise NoAnswers(f"its sentence-transformers module {kind} is not known here")
    if weights:
        npz.save(os.path.join(source.folder, _DENSE_WEIGHTS), weights)
        settings["weights"] = _DENSE_WEIGHTS
    return settings


def default_prompt(source: Source) -> str:
    """What sentence-transformers puts before every text."""
    config = source.file("config_sentence_transformers.json") or {}
    return (config.get("prompts") or {}).get(config.get("default_prompt_name"), "")


def _synsets(labels: list[str]) -> dict[str, list[str]]:
    """ImageNet's folders are named by ids, which timm has."""
    with suppress(ImportError):
        imagenet = import_module("timm.data").ImageNetInfo() if len(labels) == 1000 else None
        if imagenet and imagenet.index_to_description(0).split(",")[0] == labels[0].split(",")[0]:
            return {"label_ids": list(imagenet.label_names())}
    return {}


def classes(source: Source) -> dict[str, Any]:
    """A model with no config may end in a softmax of its own, so its scores stay as they are."""
    if not source.config:
        return {"activation": "identity"}
    by_problem = {"multi_label_classification": "sigmoid", "regression": "identity"}
    activation = by_problem.get(
        source.config.get("problem_type", ""), "sigmoid" if len(source.labels) == 1 else "softmax"
    )
    return {"activation": activation, "labels": source.labels, **_synsets(source.labels)}


def relevance(source: Source) -> dict[str, Any]:
    """With the activation that sentence-transformers' CrossEncoder would apply."""
    config = source.config
    own = source.file("config_sentence_transformers.json") if source.file("modules.json") else None
    named = (own or {}).get("activation_fn") or config.get("sentence_transformers", {}).get("activation_fn")
    named = named or config.get("sbert_ce_default_activation_function")
    return {"activation": _activation(named) if named else classes(source)["activation"]}


def tags(source: Source) -> dict[str, Any]:
    if not os.path.isfile(os.path.join(source.folder, "tokenizer.json")) and source.reads:
        raise NoAnswers("its tokenizer does not say where in the text a token lies")
    return {"labels": source.labels}


def detection(source: Source) -> dict[str, Any]:
    if not source.labels:
        source.notes.append("It names no classes. If it gives logits for its boxes, the last is taken as no object.")
    return {"labels": source.labels, "threshold": _LEAST_BOX_SCORE}


def alphabet(source: Source) -> dict[str, Any]:
    """The text that each of a CTC head's classes stands for."""
    if source.config.get("is_encoder_decoder"):
        raise NoAnswers("it generates its transcript token by token")
    if not source.config:
        raise NoAnswers("it has no tokenizer with its alphabet")
    try:
        tokenizer = source.load("AutoTokenizer")
    except BackendError as error:
        raise NoAnswers(error.message) from None
    space = getattr(tokenizer, "word_delimiter_token", None) or "▁"
    tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
    pieces = ["" if token == tokenizer.pad_token else token.replace(str(space), " ") for token in tokens]
    return {"pieces": [piece.lower() for piece in pieces] if getattr(tokenizer, "do_lower_case", False) else pieces}
