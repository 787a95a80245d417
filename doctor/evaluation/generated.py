"""What a result writes when it is left to itself, beside the original, and how soon its first token comes."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile, zip_longest
from typing import Any

import numpy as np

from doctor.evaluation.benchmark import BenchmarkError, Timing, benchmark
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.manifest import StoredModel
from doctor.models.dataset import Dataset
from doctor.models.generation import OWN_PROMPTS_SOURCE, unverified_window
from doctor.models.model import reader
from doctor.report import Finding, Severity
from doctor.reports.summary import duration
from doctor.wording import count, gist, listed
from probes.api.tasks import RECORDING, TEXT
from probes.api.trials import TrialRequest
from probes.prediction.loop import NO_TOKEN
from probes.runtime import npz
from probes.tasks import metrics, prompts

_SHOWN, _ROUNDS = 3, 3
_MOST_WORD_ERRORS = 0.1
Figures = dict[str, Any]


def _token_lists(tokens: np.ndarray) -> list[list[int]]:
    return [row[row != NO_TOKEN].tolist() for row in tokens]


def _shared(own: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip_longest(own, other)))


def _continuations(evaluator: Evaluator, result: Evaluation) -> list[tuple[list[int], list[int]]]:
    """The original's tokens and the result's, for each prompt that it was verified on."""
    assert result.run and result.model
    dataset = evaluator.dataset
    forced = dataset.held_out(result.target)
    free = dataset.redirected([sample._replace(inputs=sample.free) for sample in forced])
    request = TrialRequest(result.run.config, result.target, free, records=True)
    if error := evaluator.trials.submit(request, result.model.isolation).error:
        raise BenchmarkError(result.run.config, error)
    originals = [row for sample in forced for row in _token_lists(npz.load(sample.inputs)["continuation"])]
    results = [row for sample in free for row in _token_lists(npz.load(sample.expected)["tokens"])]
    return list(zip(originals, results, strict=True))


def _texts(evaluator: Evaluator, pairs: Sequence[tuple[list[int], list[int]]]) -> Figures:
    processing = evaluator.dataset.processing
    if not processing.reads:
        return {}
    with reader(evaluator.session, f"cannot decode for {evaluator.model.name}") as executor:
        originals, results = (
            executor.run(prompts.texts_of, processing, list(rows)) for rows in zip(*pairs, strict=True)
        )
    texts = list(zip(originals, results, strict=True))
    # The one that differs the soonest comes first, and the others are as they come.
    soonest = min(range(len(pairs)), key=lambda row: (pairs[row][0] == pairs[row][1], _shared(*pairs[row])))
    shown = list(dict.fromkeys([texts[soonest], *texts]))[:_SHOWN]
    figures: Figures = {"examples": [{"original": original, "result": result} for original, result in shown]}
    if processing.reads == RECORDING:
        figures["word_error_rate"] = metrics.error_rate([(result, original) for original, result in texts])
    return figures


def tokens_per_second(dataset: Dataset, timing: Timing) -> float:
    return 1000 * int(npz.load(dataset.timed.inputs)["max_new_tokens"]) / timing.milliseconds


def _speed(evaluator: Evaluator, result: Evaluation) -> Figures:
    assert result.run and evaluator.reference.run
    if result.is_machine_busy or not result.timing:
        return {}
    call = npz.load(evaluator.dataset.timed.inputs)
    rate = tokens_per_second(evaluator.dataset, result.timing)
    first = evaluator.dataset.new_sample({**call, "min_new_tokens": np.array(1), "max_new_tokens": np.array(1)})
    original, own = benchmark(evaluator.session, [evaluator.reference.run.config, result.run.config], first, _ROUNDS)
    return {
        "new_tokens": int(call["max_new_tokens"]),
        "tokens_per_second": {"original": round(rate / result.timing.speedup, 1), "result": round(rate, 1)},
        "first_token_ms": {"original": round(original.milliseconds, 2), "result": round(own.milliseconds, 2)},
    }


def measure(evaluator: Evaluator, result: Evaluation) -> Figures:
    """As the JSON report has them. Raises ``BenchmarkError`` if the result fails on the way."""
    pairs = _continuations(evaluator, result)
    diverging = [_shared(*pair) + 1 for pair in pairs if pair[0] != pair[1]]
    return {
        "prompts": len(pairs),
        "tokens": sum(len(original) for original, _ in pairs),
        "errors": {score.name: round(score.error, 6) for score in result.scores},
        "diverging_prompts": len(diverging),
        "first_divergence": {"earliest": min(diverging), "median": statistics.median_low(diverging)}
        if diverging
        else None,
        **_texts(evaluator, pairs),
        **_speed(evaluator, result),
    }


def in_words(figures: Mapping[str, Any]) -> Iterator[str]:
    if rate := figures.get("tokens_per_second"):
        first = {name: duration(milliseconds) for name, milliseconds in figures["first_token_ms"].items()}
        yield (
            f"It generates {rate['result']:g} tokens a second, end to end, and the first after {first['result']}. "
            f"The original's generate() gives {rate['original']:g}, and the first after {first['original']}."
        )
    same = figures["prompts"] - figures["diverging_prompts"]
    told = f"Left to itself, it gives the original's greedy tokens for {same} of {count(figures['prompts'], 'input')}."
    if first := figures["first_divergence"]:
        told += (
            f" The others first differ at token {first['median']} (the median; the earliest is {first['earliest']})."
        )
    if figures.get("word_error_rate") is not None:
        told += f" Its word error rate against the original's transcripts is {figures['word_error_rate']:.1%}."
    yield told
    for example in figures.get("examples", ()):
        if example["original"] == example["result"]:
            yield f"Both:     {gist(example['original'], 300)}"
        else:
            yield f"Original: {gist(example['original'], 300)}"
            yield f"Result:   {gist(example['result'], 300)}"


def _other_text(evaluator: Evaluator, result: Evaluation) -> str:
    """What the gate cannot see, since it feeds the original's tokens and language."""
    figures = result.generated or {}
    if (rate := figures.get("word_error_rate") or 0) > _MOST_WORD_ERRORS:
        return f"Its word error rate against the original's transcripts is {rate:.0%}"
    if figures["diverging_prompts"] and evaluator.criteria.is_exact(evaluator.model, result.target):
        return f"In full precision, its text is not the original's for {count(figures['diverging_prompts'], 'input')}"
    return ""


def caveats(evaluator: Evaluator, result: Evaluation) -> Iterator[Finding]:
    generation = evaluator.model.generation
    assert generation
    if title := _other_text(evaluator, result):
        cause = "It passes when it is fed the original's tokens. Left to itself, it chose others."
        yield Finding("text-differs", Severity.WARNING, title, cause, "Read the texts side by side before you use it.")
    if generation.why_no_cache:
        title = "The result has no key-value cache, so it reads all its tokens again for each new one"
        cause = f"The model cannot be cached here: {gist(generation.why_no_cache)}. Its speed-up falls as a text grows."
        yield Finding("no-cache", Severity.WARNING, title, cause, "For long texts, keep the original's generate().")
    if not evaluator.dataset.processing.reads:
        title = "The result has no tokenizer, so its `generate` takes no prompts"
        cause = "It was verified and timed on tokens. Its plain call with arrays works."
        yield Finding("no-tokenizer", Severity.WARNING, title, cause, "Save the tokenizer beside the model.")
    if evaluator.dataset.source == OWN_PROMPTS_SOURCE:
        title, cause = "The result was verified on none of your prompts", "On other kinds of text it may lose more."
        yield Finding("few-inputs", Severity.INFO, title, cause, "Give a file of prompts with --inputs.")
    if window := unverified_window(generation, evaluator.dataset):
        title = f"No prompt went past the sliding window of {window:,} tokens"
        cause = "What the result does with a longer text was not verified."
        yield Finding("not-examined", Severity.WARNING, title, cause, "Give such a prompt with --inputs.")
    if longest := generation.limits.get("sequence"):
        title = f"The result takes {longest:,} tokens in all, and the original may take more"
        cause = "Past that length its rotary embeddings change their frequencies, and an export keeps the first ones."
        yield Finding("shorter-context", Severity.WARNING, title, cause, "For longer texts, keep the original.")
    if generation.rules_not_followed:
        title = f"The result does not follow {listed(generation.rules_not_followed)} of the generation config"
        cause = "It chooses a token at a time, greedily or by sampling. The original was run with one beam."
        yield Finding("generation-config", Severity.WARNING, title, cause, "Compare the texts on your own task.")


def other_settings(evaluator: Evaluator, stored: StoredModel) -> list[str]:
    """Where a result reads a prompt or chooses a token otherwise than this original. No gate on logits shows that."""
    original, own, theirs = evaluator.reference.model.generation, stored.processing, evaluator.dataset.processing
    assert original and stored.config.generation
    of_result, of_original = (
        {**settings["rules"], "the start tokens": settings["start"]}
        for settings in (stored.config.generation, json.loads(json.dumps(original.settings)))
    )
    found = [name for name in {**of_result, **of_original} if of_result.get(name) != of_original.get(name)]
    if own and own.reads == theirs.reads == TEXT and not own.encoding.get("trust"):
        with reader(evaluator.session, f"cannot tokenize for {evaluator.model.name}") as executor:
            found += [] if executor.run(prompts.reads_alike, own, theirs) else ["the tokenizer or its chat template"]
    return found


def judged_as_one_pass(why: str) -> Finding:
    title = "Only one forward pass was judged, and not how it generates"
    cause = f"Generation was not tried: {why}. A pass without a cache says nothing of how fast the model generates."
    return Finding("one-forward-pass", Severity.WARNING, title, cause, "To generate, keep the original's generate().")
