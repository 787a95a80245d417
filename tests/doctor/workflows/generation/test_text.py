"""Models that generate text, from ``optimize`` and ``check`` to ``generate``."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import soundfile
import torch
import transformers

import doctor as library

EXACT = ("--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32")
BY_THE_BUILDER = "by onnxruntime-genai's builder"
UNSEEN = ["blue", "red green é two one six", "four five " * 12]
CHAT = "<s>{% for m in messages %} {{ m.role }} : {{ m.content }} {{ eos_token }}{% endfor %} assistant :"
WITHOUT_LIBRARIES = """
import json, runpy, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "doctor", "probes"]))
print(json.dumps(runpy.run_path(sys.argv[1])["load"]().generate(json.load(sys.stdin), 12)))
"""


def generated_alone(folder, prompts):
    command = [sys.executable, "-c", WITHOUT_LIBRARIES, folder / "run.py"]
    return json.loads(
        subprocess.run(command, input=json.dumps(prompts), capture_output=True, text=True, check=True).stdout
    )


def assert_as_one_pass(model, folder, snr, **more):
    ids = np.arange(3, 15).reshape(2, 6)
    feeds = {"input_ids": ids, "attention_mask": np.array([[1] * 6, [0, 0, 1, 1, 1, 1]]), **more}
    with torch.no_grad():
        true = model(**{name: torch.tensor(values) for name, values in feeds.items()}, use_cache=False)
    found = library.load(folder)(**feeds)
    assert list(found) == list(true)
    assert all(snr(true[name][:, 2:], found[name][:, 2:]) > 60 for name in found)


def assert_its_cache_holds(original, model):
    """Over a padded batch of several chunks, past the cache's spare room, and for two streams in turn."""
    long = ["red green two " * 90, "six one " * 10]
    assert model.generate(long, 6) == [original.text(prompt, 6) for prompt in long]
    call = {"input_ids": np.array([[4, 9, 5]]), "min_new_tokens": 140, "max_new_tokens": 140}
    own = original.model.generate(**{**call, "input_ids": torch.tensor(call["input_ids"])}, do_sample=False)
    assert model.loop(call)["tokens"].tolist() == own[:, 3:].tolist()
    in_turns = itertools.zip_longest(*(model.stream(prompt, 12) for prompt in UNSEEN), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*in_turns, strict=True)] == model.generate(UNSEEN, 12)


@pytest.mark.parametrize(
    ("architecture", "backend", "rules"),
    [
        ("MistralForCausalLM", "onnxruntime", {"repetition_penalty": 1.5}),
        ("GPT2LMHeadModel", "torch", {"no_repeat_ngram_size": 2, "min_new_tokens": 5, "suppress_tokens": [0]}),
        ("T5ForConditionalGeneration", "openvino", {"forced_bos_token_id": 5, "bad_words_ids": [[7], [5, 6]]}),
    ],
)
def test_in_float32_the_greedy_text_is_the_originals(saved, optimize, tmp_path, snr, architecture, backend, rules):
    original = saved(architecture, rules=rules)
    said = optimize("--backend", backend, "--device", "cpu", "--dtype", "float32")
    texts = [original.text(prompt, 12) for prompt in UNSEEN]
    assert any(texts)
    assert library.load(tmp_path / "out").generate(UNSEEN, max_new_tokens=12) == texts
    figures = said["chosen"]["generation"]
    assert (figures["prompts"], figures["diverging_prompts"]) == (16, 0)
    assert said["chosen"]["metrics"]["kl_divergence"]["result"] < 1e-6
    assert not {"no-cache", "text-differs", "not-examined"} & set(said.blamed)
    more = {"decoder_input_ids": np.arange(8).reshape(2, 4)} if "T5" in architecture else {}
    assert_as_one_pass(original.model, tmp_path / "out", snr, **more)
    if "Mistral" in architecture:
        assert said["chosen"]["steps"] == [BY_THE_BUILDER]
        assert_its_cache_holds(original, library.load(tmp_path / "out"))


def test_a_chat_model_with_no_inputs(saved, optimize, run, tmp_path):
    original = saved("LlamaForCausalLM", CHAT, {"eos_token_id": [1, 9]})
    said = optimize(*EXACT, inputs=None)
    assert "own prompts" in said["notes"][0]
    exec(said["chosen"]["code"], {})
    talk = [{"role": role, "content": "red one"} for role in ("user", "assistant", "user")]
    asked = [*UNSEEN, talk]
    assert generated_alone(tmp_path / "out", asked) == [original.text(prompt, 12) for prompt in asked]

    model = library.load(tmp_path / "out")
    assert model.generate(talk, 12) == ["".join(model.stream(talk, 12))] == [original.text(talk, 12)]
    samples = [model.generate(UNSEEN, 12, temperature=2.0, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert model.generate(UNSEEN, 12, temperature=2.0, top_k=1) == model.generate(UNSEEN, 12)
    assert model.generate(UNSEEN, 12, temperature=0, top_p=0.9) == model.generate(UNSEEN, 12)
    assert model.generate(["one " * 87, "blue"])[1] == model.generate("blue")[0]
    with pytest.raises(ValueError, match="a prompt of 93 tokens and 5 new ones do not fit the model's context of 96"):
        model.generate(["one " * 87], 5)
    with pytest.raises(ValueError, match="use `generate`"):
        model.predict(["one"])
    printed = subprocess.run(
        [sys.executable, "-X", "utf8", tmp_path / "out" / "run.py", "--generate", "blue"],
        capture_output=True,
        check=True,
    )
    assert printed.stdout.decode().splitlines() == model.generate("blue")
    against = run("check", tmp_path / "out", "--against", original.folder)
    assert against["chosen"]["metrics"]["top1_agreement"]["result"] == 1


def test_the_claimed_divergence_is_that_of_the_folder(saved, optimize, prompts, tmp_path):
    original = saved("LlamaForCausalLM")
    said = optimize("--backend", "onnxruntime", "--dtype", "int4", "--goal", "size", "--fidelity", "22")
    chosen, model, divergences = said["chosen"], library.load(tmp_path / "out"), []
    assert chosen["id"] == "onnxruntime/cpu/int4#weights"
    assert 0 < len(chosen["int8_layers"]) < 10
    verified = [prompt for number, prompt in enumerate(prompts.read_text().splitlines()) if number % 8 < 4]
    for prompt in verified if "GPTQ" in chosen["reason"] else prompts.read_text().splitlines():
        inputs = original.encoded(prompt)
        tokens = original.model.generate(**inputs, max_new_tokens=32, do_sample=False)[:, :-1]
        first = inputs["input_ids"].shape[1] - 1
        true = original.model(tokens).logits[0, first:].log_softmax(-1)
        found = model(input_ids=tokens.numpy(), attention_mask=np.ones_like(tokens))["logits"][0, first:]
        divergences += (true.exp() * (true - torch.tensor(found).log_softmax(-1))).sum(-1).tolist()
    assert chosen["metrics"]["kl_divergence"]["result"] == pytest.approx(np.mean(divergences), rel=0.1)
    assert "examples" in chosen["generation"]
    assert "examples" not in (tmp_path / "out" / "manifest.json").read_text()


def test_a_model_with_no_cache_is_told_so(saved, optimize, tmp_path):
    original = saved("OpenAIGPTLMHeadModel")
    assert "no-cache" in optimize(*EXACT).blamed
    assert library.load(tmp_path / "out").generate(UNSEEN, 12) == [original.text(prompt, 12) for prompt in UNSEEN]


def test_one_forward_pass_claims_nothing_of_generation(saved, optimize, tmp_path):
    saved("GPT2LMHeadModel")
    said = optimize(*EXACT, "--shape", "input_ids=2x8")
    assert "--shape" in said.finding("one-forward-pass")["cause"]
    assert "in one forward pass" in said["verdict"]
    with pytest.raises(ValueError, match="cannot generate"):
        library.load(tmp_path / "out").generate(["one"])


def test_where_no_route_exports_a_cache_one_pass_is_judged(saved, optimize, in_workers, monkeypatch):
    saved("GPT2LMHeadModel")
    hook = in_workers("""
        import torch
        real = torch.onnx.export
        def export(*arguments, input_names, **options):
            if "past_key_0" in input_names:
                raise RuntimeError("no cache today")
            return real(*arguments, input_names=input_names, **options)
        torch.onnx.export = export
    """)
    monkeypatch.setenv("PYTHONPATH", hook["PYTHONPATH"])
    said = optimize(*EXACT, "--no-cache")
    assert "no route exports it with a cache" in said.finding("one-forward-pass")["cause"]
    assert "in one forward pass" in said["verdict"]


def test_other_text_in_full_precision_gets_a_warning(saved, optimize):
    """The original obeys a rule that the result does not follow."""
    saved("GPT2LMHeadModel", rules={"sequence_bias": [[[5], 50.0]]})
    said = optimize("--backend", "torch", "--device", "cpu", "--dtype", "float32")
    assert {"text-differs", "generation-config"} <= said.blamed.keys()
    assert said["chosen"]["generation"]["diverging_prompts"]


def test_a_tokenizer_with_steps_of_its_own_and_an_original_that_changed(saved, word_tokenizer, optimize, run, tmp_path):
    """BART's class also fills masks."""
    original = saved("BartForConditionalGeneration")
    original.tokenizer = word_tokenizer(split_special_tokens=True)
    original.tokenizer.save_pretrained(original.folder)
    assert optimize("--backend", "torch", "--device", "cpu", "--dtype", "float32")["task"] == "text2text-generation"
    model, prompts = library.load(tmp_path / "out"), ["one <s> two </s>", "<pad> red"]
    assert model.generate(prompts, 8, do_sample=False) == [original.text(prompt, 8) for prompt in prompts]
    original.model.generation_config.repetition_penalty = 1.3
    original.model.save_pretrained(original.folder)
    word_tokenizer(dict(reversed(original.tokenizer.special_tokens_map.items()))).save_pretrained(original.folder)
    said = run("check", tmp_path / "out", "--against", original.folder, "--trust")
    assert said.code == 1
    assert "repetition_penalty and the tokenizer" in said.finding("text-differs")["cause"]


def test_check_generates(saved, run, prompts):
    """The builder's attention takes no heads so narrow, so an export steps in."""
    said = run("check", saved("LlamaForCausalLM", head_dim=8).folder, "--inputs", prompts, *EXACT)
    assert "tokens a second" in said["chosen"]["reason"]
    assert "through ONNX" in said["chosen"]["reason"]
    assert said["chosen"]["metrics"]["top1_agreement"]["result"] == 1


def test_what_cannot_fit_is_refused_with_its_figures(saved, refused, tmp_path, monkeypatch, capsys):
    command = "optimize", saved("GPT2LMHeadModel").folder, "-o", tmp_path / "out", "--inputs", tmp_path / "long.txt"
    (tmp_path / "long.txt").write_text("one two\n" + "one " * 600)
    capsys.readouterr()  # saving shows a progress bar
    assert "a prompt of 600 tokens leaves no room in the model's context of 96" in refused(*command)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000, available=100_000))
    assert "this machine has 100 kB" in refused(*command)
    monkeypatch.setattr("doctor.models.model.system_file", {"/sys/fs/cgroup/memory.max": "50000\n"}.get)
    assert "this machine has 50 kB" in refused(*command)


def test_whisper_takes_sound_files(optimize, word_tokenizer, tmp_path):
    torch.manual_seed(0)
    tags = ["<|start|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|translate|>", "<|notimestamps|>"]
    tokenizer = word_tokenizer(more=tags, extra_special_tokens=tags)
    start, english, german, transcribe, translate, untimed = tokenizer.convert_tokens_to_ids(tags)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    ids = {"pad_token_id": 1, "eos_token_id": 1, "bos_token_id": 1, "decoder_start_token_id": start}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=20,
        init_std=0.5,
        begin_suppress_tokens=None,
        **sizes,
        **ids,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        no_timestamps_token_id=untimed,
        task_to_id={"transcribe": transcribe, "translate": translate},
        forced_decoder_ids=[[1, None], [2, transcribe]],
        suppress_tokens=list(range(start, untimed + 1)),
        begin_suppress_tokens=[1],
        **ids,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "in").mkdir()
    sounds = [0.5 * np.sin(np.arange(6000 + 1500 * step) * (0.05 + 0.4 * step)).astype("float32") for step in range(6)]
    for number, sound in enumerate(sounds):
        soundfile.write(tmp_path / ("in" if number < 4 else "") / f"{number}.wav", sound, 16000, "FLOAT")
    said = optimize(*EXACT, inputs=tmp_path / "in")
    assert said["chosen"]["generation"]["word_error_rate"] == 0
    features = extractor(sounds[4:], sampling_rate=16000, return_tensors="pt")
    texts = tokenizer.batch_decode(model.generate(**features, max_new_tokens=10), skip_special_tokens=True)
    result = library.load(tmp_path / "out")
    assert all(texts)
    assert result.generate([tmp_path / "4.wav", tmp_path / "5.wav"], 10) == texts
    with pytest.raises(ValueError, match="longer than the 1 s"):
        result.generate([np.tile(sounds[0], 3)])
