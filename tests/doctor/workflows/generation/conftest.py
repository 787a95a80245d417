"""Tiny generative models with random weights, and what their own ``generate`` writes."""

import itertools

import pytest
import tokenizers
import torch
import transformers

WORDS = ["one", "two", "three", "four", "five", "six", "red", "green", "blue", "user", "assistant", ":", "é"]
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
IDS = {"vocab_size": len(WORDS) + len(SPECIAL), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 96,
}
T5_LIKE = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART_SIZES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
CONFIGS = {
    "LlamaForCausalLM": {**LLAMA_LIKE, "tie_word_embeddings": True},
    "MistralForCausalLM": {**LLAMA_LIKE, "sliding_window": 6, "max_position_embeddings": 400},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96, "initializer_range": 0.3},
    "T5ForConditionalGeneration": {**T5_LIKE, "initializer_factor": 3.0},
    "BartForConditionalGeneration": {"d_model": 16, "init_std": 0.5, "max_position_embeddings": 96, **BART_SIZES},
    "OpenAIGPTLMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96, "initializer_range": 0.3},
}


class Saved:
    def __init__(self, folder, model, tokenizer):
        self.folder, self.model, self.tokenizer = folder, model.eval(), tokenizer
        for part in (model, tokenizer):
            part.save_pretrained(folder)

    def encoded(self, prompt):
        if not self.tokenizer.chat_template:
            return self.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def text(self, prompt, new_tokens):
        inputs = self.encoded(prompt)
        (tokens,) = self.model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        first = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return self.tokenizer.decode(tokens[first:], skip_special_tokens=True)


@pytest.fixture(scope="session")
def word_tokenizer():
    def make(special=SPECIAL, more=(), **options):
        pieces = [*special.values(), *WORDS, *more]
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(pieces, itertools.count())), "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)

    return make


@pytest.fixture
def saved(tmp_path, word_tokenizer):
    def save(architecture, chat_template=None, rules=(), **options):
        torch.manual_seed(0)
        kind = getattr(transformers, architecture)
        model = kind(kind.config_class(**{**IDS, **CONFIGS[architecture], **options}))
        model.generation_config.update(**dict(rules))
        return Saved(tmp_path / "model", model, word_tokenizer(chat_template=chat_template))

    return save


@pytest.fixture
def prompts(tmp_path):
    texts = [" ".join(words) for size in (1, 2, 3, 5) for words in list(itertools.permutations(WORDS[:6], size))[:4]]
    (tmp_path / "prompts.txt").write_text("\n".join(texts[::2] + texts[1::2]))
    return tmp_path / "prompts.txt"


@pytest.fixture
def optimize(run, tmp_path, prompts):
    def command(*flags, inputs=prompts):
        said = run(
            "optimize", tmp_path / "model", *(("--inputs", inputs) if inputs else ()), "-o", tmp_path / "out", *flags
        )
        assert said.code == 0, (said["verdict"], said["paths"])
        return said

    return command
