"""``doctor optimize`` on generative models, against their own ``generate()`` and onnxruntime-genai, on unseen inputs.

``generation.py [CASE ...]``. Whisper needs the program ``espeak-ng``.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import samples
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import hf_hub_download
from timing import DOCTOR, table, watched

import doctor

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The model, what comes before a sentence in its prompts, and the command's flags.
CASES = {
    "smol": (SMOL, "Explain this: ", ()),
    "smol-size": (SMOL, "Explain this: ", ("--goal", "size", "--fidelity", "loose")),
    "distilgpt2": ("distilbert/distilgpt2", "", ()),
    "t5": ("google-t5/t5-small", "translate English to German: ", ()),
    "whisper": ("openai/whisper-tiny", None, ()),
}
SEEN, UNSEEN, TIMED, NEW_TOKENS, ROUNDS, RATE = 32, 16, 4, 32, 3, 16000


def spoken(sentences, folder):
    folder.mkdir()
    for number, sentence in enumerate(sentences):
        subprocess.run(["espeak-ng", "-s", "150", "-w", folder / f"{number}.wav", sentence], check=True)
    return sorted(folder.iterdir())


class Original:
    def __init__(self, name):
        config = transformers.AutoConfig.from_pretrained(name)
        self.model = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.extractor = config.model_type == "whisper" and transformers.AutoFeatureExtractor.from_pretrained(name)

    def encoded(self, item):
        if self.extractor:
            sound, rate = soundfile.read(item, dtype="float32")
            return self.extractor(soxr.resample(sound, rate, RATE), sampling_rate=RATE, return_tensors="pt")
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": item}]
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return self.tokenizer(item, return_tensors="pt")

    def continued(self, item, **options):
        """Its inputs, all the decoder's tokens, and how many of those are new."""
        inputs = self.encoded(item)
        tokens = self.model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
        start = 4 if self.extractor else 1 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return inputs, tokens, tokens.shape[1] - start

    def text(self, item):
        _, tokens, new = self.continued(item)
        first = 0 if self.model.config.is_encoder_decoder else -new
        return self.tokenizer.decode(tokens[0, first:], skip_special_tokens=True)

    def forced_call(self, item):
        """One forward pass over its own continuation, with the log-probabilities of the new tokens."""
        inputs, tokens, new = self.continued(item, **({"force_unique_generate_call": True} if self.extractor else {}))
        call = {"input_ids": tokens[:, :-1], "attention_mask": torch.ones_like(tokens[:, :-1])}
        call = {**inputs, "decoder_input_ids": tokens[:, :-1]} if self.model.config.is_encoder_decoder else call
        with torch.no_grad():
            true = self.model(**call).logits[0, -new:].double().log_softmax(-1)
        return {name: tensor.numpy() for name, tensor in call.items()}, true


class GenAi:
    """onnxruntime-genai's builder as it comes, and its own loop."""

    def __init__(self, name, precision, folder):
        import onnxruntime_genai as library

        files = Path(hf_hub_download(name, "config.json")).parent
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", files, "-p", precision, "-e", "cpu"]
        subprocess.run([*builder, "-o", folder, "-c", f"{folder}-cache"], check=True, stdout=sys.stderr)
        self._library, self._model = library, library.Model(str(folder))

    def _fed(self, tokens, length):
        settings = self._library.GeneratorParams(self._model)
        settings.set_search_options(do_sample=False, max_length=length, min_length=length)
        generator = self._library.Generator(self._model, settings)
        generator.append_tokens(np.asarray(tokens, np.int32))
        return generator

    def generate(self, tokens):
        generator = self._fed(tokens, len(tokens) + NEW_TOKENS)
        while not generator.is_done():
            generator.generate_next_token()

    def logits(self, call):
        tokens = call["input_ids"][0]
        return self._fed(tokens, len(tokens) + 1).get_output("logits")


def divergence(logits_of, forced):
    """KL and top-1 agreement over all the new tokens. Worked out here again, to be independent of the product."""
    true = torch.cat([own for _, own in forced])
    found = torch.cat([torch.tensor(logits_of(call)[0, -len(own) :]) for call, own in forced]).double().log_softmax(-1)
    return float((true.exp() * (true - found)).sum(-1).mean()), float(
        (true.argmax(-1) == found.argmax(-1)).double().mean()
    )


def seconds(run, items):
    """For each item, in turn."""
    time.sleep(0.3)  # for the last one's threads to stop spinning
    start = time.perf_counter()
    for item in items:
        run(item)
    return time.perf_counter() - start


def speed_over(ours, theirs, items):
    ratios = [seconds(theirs, items) / seconds(ours, items) for _ in range(ROUNDS + 1)][1:]
    return statistics.median(ratios)


def fixed_length(result, tokens, new_tokens=NEW_TOKENS):
    call = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    result.loop({**call, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens})


def on_growth(original, result):
    """The milliseconds that a further token takes, after a short and a long prompt."""

    def own(tokens, new_tokens):
        original.model.generate(torch.tensor(tokens), min_new_tokens=new_tokens, max_new_tokens=new_tokens)

    def a_token(generate, length):
        tokens = np.resize(original.tokenizer(" ".join(samples.sentences(16)))["input_ids"], (1, length))
        first, whole = (min(seconds(lambda new: generate(tokens, new), [new]) for _ in range(2)) for new in (1, 49))
        return f"{1000 * (whole - first) / 48:.1f}"

    runs = {"ours": lambda *call: fixed_length(result, *call), "original": own}
    told = [f"{name} {a_token(run, 32)} and {a_token(run, 1024)} ms" for name, run in runs.items()]
    return f"A token after prompts of 32 and 1,024: {', '.join(told)}"


def against_genai(case, original, result, folder, chosen, forced, unseen):
    peer = GenAi(SMOL, "int4" if "size" in case else "int8", folder / "genai")
    peer_kl, _ = divergence(peer.logits, forced)
    if "size" in case:
        bits = 8 * chosen["size_bytes"] / original.model.num_parameters()
        share = divergence(lambda call: result(**call)["logits"], forced)[0] / peer_kl
        return [
            f"{case}: {share:.2f} of the KL of onnxruntime-genai's int4 ({peer_kl:.3f}), at {bits:.2f} bits a weight"
        ]
    prompts = [original.encoded(item)["input_ids"].numpy() for item in unseen[:TIMED]]
    ratio = speed_over(lambda tokens: fixed_length(result, tokens), lambda tokens: peer.generate(tokens[0]), prompts)
    return [
        f"{case}: {ratio:.2f}× the tokens a second of onnxruntime-genai's int8 (KL {peer_kl:.4f})",
        on_growth(original, result),
    ]


def compare(case, folder):
    name, before, flags = CASES[case]
    seen, unseen = (samples.sentences(number, is_unseen) for number, is_unseen in ((SEEN, False), (UNSEEN, True)))
    if before is None:
        spoken(seen, inputs := folder / "seen")
        unseen = spoken(unseen, folder / "unseen")
    else:
        (inputs := folder / "prompts.txt").write_text("\n".join(before + one for one in seen), encoding="utf-8")
        unseen = [before + one for one in unseen]
    took, peak, printed = watched(
        [*DOCTOR, "optimize", name, "--inputs", inputs, "-o", folder / "out", *flags, "--json"]
    )
    chosen, original, result = json.loads(printed)["chosen"], Original(name), doctor.load(folder / "out")
    forced = [original.forced_call(item) for item in unseen]
    kl, agreement = divergence(lambda call: result(**call)["logits"], forced)
    speed = speed_over(lambda item: result.generate([item], NEW_TOKENS), original.text, unseen[:TIMED])
    row = (
        case,
        f"`{chosen['id']}`",
        f"{chosen['speedup']:.2f}×, {speed:.2f}×",
        f"{chosen['metrics']['kl_divergence']['result']:.4f}, {kl:.4f}",
        f"{agreement:.1%}",
        f"{took:.0f} s",
        f"{peak / 1e9:.1f} GB",
    )
    return row, against_genai(case, original, result, folder, chosen, forced, unseen) if name == SMOL else []


if __name__ == "__main__":
    results = []
    for wanted in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(compare(wanted, Path(scratch)))
    head = "Case", "Chosen", "Over `generate()`: claimed, measured", "KL claimed, unseen", "Top-1", "Command", "Memory"
    table(head, *(row for row, _ in results))
    print(*(line for _, lines in results for line in lines), sep="\n")
