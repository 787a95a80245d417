"""A model that generates text, and its dataset: prompts with the original's own continuations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from doctor.models import synthetic
from doctor.models.dataset import TEXTS_IN_A_CALL, Dataset, Origin, load_dataset
from doctor.models.edge_cases import Feeds
from doctor.models.inputs import Inputs
from doctor.models.model import Model, reader
from doctor.models.readers import Amount, CallReader
from doctor.wording import gist
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.behaviour import Behaviour
from probes.api.errors import BackendError
from probes.api.models import Generation, HubModel
from probes.api.tasks import TEXT
from probes.api.trials import Sample
from probes.backends.torch import BACKEND as TORCH
from probes.prediction.generator import prompt_problem, room_after
from probes.prediction.loop import NO_TOKEN
from probes.runtime import cores, npz
from probes.tasks import GENERATING, SPEECH

MOST_PROMPTS, NEW_TOKENS = 32, 32
#: The length of the long prompt, and the longest sliding window that it goes past.
_LONG_PROMPT, _LONGEST_WINDOW = 300, 4096
_TOKENS_AFTER_AN_EDGE_CASE = 8
OWN_PROMPTS_SOURCE = "optdoctor's own prompts"
_OWN_PROMPTS = (
    "Explain why the sky is blue.",
    "The harbour was quiet that morning, and",
    "Write a short poem about a lighthouse.",
    "What are three things to pack for a week in the mountains?",
    "translate English to German: The train leaves at nine.",
    "def mean(values):",
    "Summarize: The council met on Monday and voted to repair the old bridge before winter.",
    "How do I boil an egg?",
    "In 1969, the first people landed on",
    "Give me a name for a bakery, and say why it fits.",
    "translate English to French: My sister plays the piano every evening.",
    "A shop sells 12 apples for 3 euros. What do 20 apples cost?",
    "Dear neighbour, I am writing because",
    "What is the difference between a virus and a bacterium?",
    "The best way to learn a language is",
    "Tell a story about a fox who is afraid of the dark.",
)


def may_generate(model: Model) -> bool:
    is_ctc = model.task == SPEECH and all(spec.name != "decoder_input_ids" for spec in model.inputs)
    return isinstance(model.spec, HubModel) and model.task in GENERATING and not (model.spec.component or is_ctc)


def as_generative(session: Session, model: Model, inputs: Inputs, is_scored: bool, why_not: str = "") -> Model:
    """With its ``generation``, or with the reason why it gets none. A model that does not generate is as it was."""
    if not (may_generate(model) and isinstance(spec := model.spec, HubModel)):
        return model
    try:
        generation = session.executor(TORCH.name, "Reading").run(TORCH.generation, spec)
    except BackendError as error:
        return replace(model, why_one_pass=gist(error.message, 200))
    if is_scored or inputs.shapes:
        why_not = "--metric and --max-drop score one pass" if is_scored else "--shape names the size of one pass"
    if generation is None or why_not:
        return replace(model, why_one_pass=why_not if generation else "")
    return replace(
        model, generation=generation, behaviour=Behaviour(architecture=generation.architecture, task=model.task)
    )


def _prompts_of(call: Feeds, is_continued: bool) -> Feeds:
    """Without the decoder's inputs. Tokens that are to be continued get their padding on the left."""
    prompts = {name: values for name, values in call.items() if name != "decoder_input_ids"}
    if not (is_continued and "attention_mask" in call):
        return prompts
    longest = max(call["attention_mask"].sum(axis=1).max(), 1)
    order = np.argsort(call["attention_mask"], axis=1, kind="stable")[:, -longest:]
    return {name: np.take_along_axis(values, order, axis=1) for name, values in prompts.items()}


def _single_prompts(prompts: Feeds) -> Iterator[Feeds]:
    """Each by itself, with no padding."""
    for row in range(len(next(iter(prompts.values())))):
        real = prompts["attention_mask"][row] == 1 if "attention_mask" in prompts else slice(None)
        yield {name: values[row][real][None] for name, values in prompts.items()}


def _length(prompt: Feeds) -> int:
    return prompt["input_ids"].shape[1] if "input_ids" in prompt else 1


def _with_tokens(prompt: Feeds, tokens: np.ndarray) -> Feeds:
    return {
        name: tokens[None] if name == "input_ids" else np.full((1, len(tokens)), values[0, 0])
        for name, values in prompt.items()
    }


class _Continuer:
    """Lets the original continue prompts."""

    def __init__(self, session: Session, model: Model, dataset: Dataset) -> None:
        assert model.generation
        self._session, self._model, self._dataset, self._settings = session, model, dataset, model.generation.settings
        self._is_continued = not self._settings["start"]

    def _room(self, prompt_tokens: int) -> int:
        if problem := prompt_problem(self._settings, prompt_tokens, 1):
            raise UsageError(f"cannot use {self._dataset.source}: {problem}.")
        return room_after(self._settings, prompt_tokens) or NEW_TOKENS

    def _free_call(self, prompts: Feeds, most: int, is_exact: bool = False) -> Feeds:
        room = np.array(min(most, *(self._room(_length(row)) for row in _single_prompts(prompts))))
        return {**prompts, "max_new_tokens": room, **({"min_new_tokens": room} if is_exact else {})}

    def _continued(self, call: Feeds) -> Sample:
        """A sample that forces the tokens which the original gives for this call."""
        free, model = self._dataset.new_sample(call), self._model
        assert isinstance(model.spec, HubModel)
        with reader(self._session, f"{model.name} does not generate", model.spec) as executor:
            executor.run(TORCH.generate, model.spec, self._settings, cores.threads(), free)
        found = npz.load(free.expected)
        forced = {name: values for name, values in call.items() if not name.endswith("_new_tokens")}
        forced["continuation"] = found["tokens"][:, (found["tokens"] != NO_TOKEN).any(axis=0)]
        forced.update({} if self._is_continued else {"decoder_input_ids": found["start"]})
        return self._dataset.new_sample(forced)._replace(free=free.inputs)

    def _edge_prompts(self, rows: Sequence[Feeds]) -> Iterator[tuple[str, Feeds]]:
        if "input_ids" not in rows[0]:
            yield "in a batch of two", {name: np.vstack([rows[0][name], rows[-1][name]]) for name in rows[0]}
            return
        tokens, settings = np.hstack([row["input_ids"][0] for row in rows]), self._settings
        window = settings["window"] or 0
        length = max(_LONG_PROMPT, window + NEW_TOKENS if window <= _LONGEST_WINDOW else 0)
        if limit := settings["context" if self._is_continued else "source_context"]:
            length = max(min(length, limit - _TOKENS_AFTER_AN_EDGE_CASE), 1)
        yield "after a prompt of one token", _with_tokens(rows[0], tokens[:1])
        long = _with_tokens(rows[0], np.resize(tokens, length))
        if "attention_mask" in long:
            long = {name: np.vstack([values, values]) for name, values in long.items()}
            long["attention_mask"][1, _length(rows[0]) :] = 0
        yield f"after a prompt of {length:,} tokens", _prompts_of(long, self._is_continued)

    def dataset(self) -> Dataset:
        given = self._dataset
        prompts = [_prompts_of(npz.load(sample.inputs), self._is_continued) for sample in given.samples]
        calls = [self._free_call(one, NEW_TOKENS) for one in prompts]
        samples = [
            self._continued(call)._replace(name=sample.name, group=sample.group, items=sample.items)
            for sample, call in zip(given.samples, calls, strict=True)
        ]
        rows = sorted((row for one in prompts for row in _single_prompts(one)), key=_length)
        edge_cases = [
            self._continued(self._free_call(one, _TOKENS_AFTER_AN_EDGE_CASE, True))._replace(stress=description)
            for description, one in self._edge_prompts(rows)
        ]
        typical = rows[len(rows) // 2]
        start = (
            {} if self._is_continued else {"decoder_input_ids": npz.load(samples[0].inputs)["decoder_input_ids"][:1]}
        )
        edge_cases.append(given.new_sample({**typical, **start})._replace(stress="in one forward pass"))
        if self._is_continued and "attention_mask" in prompts[0]:
            padded = max(prompts, key=lambda one: (one["attention_mask"] == 0).sum())
            edge_cases.append(given.new_sample(padded)._replace(stress="in one forward pass of a padded batch"))
        lengths = [(npz.load(sample.inputs)["continuation"] != NO_TOKEN).sum(axis=1) for sample in samples]
        # Few tokens of a continuation say little of its speed. The length of a transcript or a translation is given.
        usual = NEW_TOKENS if self._is_continued else int(np.median(np.hstack(lengths)))
        timed = given.new_sample(self._free_call(typical, usual, True))
        return replace(given, samples=samples, edge_cases=edge_cases, timed_generation=timed)


def load_prompts(session: Session, model: Model, inputs: Inputs, most: int = MOST_PROMPTS) -> Dataset:
    """Without any, a model with a tokenizer gets a few of our own, since random tokens are nothing like text."""
    inputs, amount = inputs._replace(most=inputs.most or most), Amount(most, TEXTS_IN_A_CALL)
    if not inputs.name and CallReader(session, model, inputs, amount, True).processing().reads == TEXT:
        dataset = load_dataset(session, model, inputs._replace(items=_OWN_PROMPTS), amount)
        dataset = replace(dataset, source=OWN_PROMPTS_SOURCE, notes=())
    else:
        dataset = load_dataset(session, model, inputs, amount, needs_processing=True)
    if dataset.origin is Origin.SYNTHETIC:
        dataset = dataset.with_more_made_up(model)
    return _Continuer(session, model, dataset).dataset()


def unverified_window(generation: Generation, dataset: Dataset) -> int | None:
    """A sliding window that a text may go past, and that no prompt did."""
    window, context = generation.settings["window"], generation.settings["context"]
    if not window or (context and window >= context):
        return None
    prompts = (npz.load(sample.inputs) for sample in (*dataset.everything, *dataset.edge_cases))
    return window if max(map(_length, prompts)) <= window else None


def with_a_short_generation(dataset: Dataset, generation: Mapping[str, Any]) -> Dataset:
    """For a result without its original: an edge case in which it uses its cache."""
    prompts = _prompts_of(npz.load(dataset.samples[0].inputs), not generation["start"])
    if "input_ids" in prompts:
        prompts = {name: values[:, -_TOKENS_AFTER_AN_EDGE_CASE:] for name, values in prompts.items()}
    new_tokens = min(room_after(generation, _length(prompts)) or NEW_TOKENS, _TOKENS_AFTER_AN_EDGE_CASE)
    call = {**prompts, **dict.fromkeys(("min_new_tokens", "max_new_tokens"), np.array(new_tokens))}
    return replace(dataset, edge_cases=[*dataset.edge_cases, dataset.new_sample(call, "a short generation")])


def made_up_continuation(model: Model, typical: Feeds) -> Feeds:
    """A short call like that one, with none of its prompt or its text."""
    shapes = {spec.name: (1, *typical[spec.name].shape[1:]) for spec in model.inputs if spec.name in typical}
    if "input_ids" in typical:
        length = min(shapes["input_ids"][1], _TOKENS_AFTER_AN_EDGE_CASE)
        shapes = dict.fromkeys(shapes, (1, length))
    call = synthetic.make([spec for spec in model.inputs if spec.name in typical], shapes)
    call.update({name: np.ones_like(values) for name, values in call.items() if name == "attention_mask"})
    call.update({name: values[:1] for name, values in typical.items() if name == "decoder_input_ids"})
    # No vocabulary ends before the highest token that the model wrote.
    highest = min(int(typical["continuation"].max()), 1000)
    new_tokens = min(typical["continuation"].shape[1], _TOKENS_AFTER_AN_EDGE_CASE)
    return {**call, "continuation": np.random.default_rng(0).integers(highest + 1, size=(1, new_tokens))}


def networks_of(session: Session, model: Model, dataset: Dataset) -> dict[str, tuple[Model, Dataset]]:
    """Each with the calls that it is converted with and calibrated on."""
    spec, generation = model.spec, model.generation
    assert generation and isinstance(spec, HubModel)
    calls = dataset.samples[0].inputs, [sample.inputs for sample in dataset.calibration]
    with reader(session, f"cannot run {model.name}", spec) as executor:
        recorded = executor.run(TORCH.record_networks, spec, generation.settings, *calls, session.workspace())
    found = {}
    for name, network in generation.networks.items():
        own_spec = replace(spec, network=name, has_cache=not generation.why_no_cache)
        own = Dataset(session.workspace(), dataset.origin, dataset.source)
        samples = [own.new_sample(npz.load(paths[name])) for paths in recorded]
        found[name] = (
            Model(model.name, own_spec, *network, model.dtype, model.weight_bytes, commit=model.commit),
            replace(own, samples=samples[:1], calibration=samples[1:]),
        )
    return found
