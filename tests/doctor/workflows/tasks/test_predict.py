"""From raw files to ``predict`` in one command, held against the model's own library."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from safetensors.numpy import save_file

import doctor as library

WORDS = ["one", "two", "three", "four", "five", "##s"]
TEXTS = [" ".join(words) for size in (2, 3) for words in itertools.permutations(WORDS[:5], size)][::2]
UNSEEN = ["five fours, One twos", "three " * 90, "two"]
EXACT = ("--backend", "onnxruntime", "--dtype", "float32")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WITHOUT_LIBRARIES = """
import pickle, runpy, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "doctor", "probes"]))
answers = runpy.run_path(sys.argv[1])["load"]().predict(pickle.load(sys.stdin.buffer))
pickle.dump(answers, sys.stdout.buffer)
"""


@pytest.fixture
def bert(tmp_path):
    def save(head, **options):
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=11, max_position_embeddings=64, initializer_range=0.5, **SMALL, **options
        )
        vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
        parts = (
            getattr(transformers, head)(config).eval(),
            transformers.BertTokenizer(vocab=vocabulary, model_max_length=64),
        )
        for part in parts:
            part.save_pretrained(tmp_path / "model")
        return parts

    return save


@pytest.fixture
def optimized(run, tmp_path):
    """Gives the report and ``predict``, which runs in a process that can import neither torch nor optdoctor."""

    def command(inputs, *arguments):
        said = run(
            "optimize", tmp_path / "model", "--inputs", tmp_path / inputs, "-o", tmp_path / "out", *(arguments or EXACT)
        )
        assert said.code == 0, said["verdict"]
        exec(said["chosen"]["code"], names := {})
        assert len(names["answers"]) == 1

        def predict(items):
            command = [sys.executable, "-c", WITHOUT_LIBRARIES, tmp_path / "out" / "run.py"]
            return pickle.loads(
                subprocess.run(command, input=pickle.dumps(items), stdout=subprocess.PIPE, check=True).stdout
            )

        return said, predict

    return command


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def picture(path, seed, size=(48, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)).resize(size).save(path)
    return str(path)


def test_embeddings_keep_their_pooling_layers_and_norm(bert, optimized, run, tmp_path):
    model, tokenizer = bert("BertModel")
    kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
    modules = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    dense = {"linear.weight": np.random.default_rng(0).normal(0, 0.2, (5, 16)).astype("float32")}
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 12},
        "Pooling/config.json": {"pooling_mode_max_tokens": True},
        "Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }.items():
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text(json.dumps(content))
    save_file(dense, tmp_path / "model" / "Dense" / "model.safetensors")
    write_lines(tmp_path / "t.jsonl", [{"id": at, "text": text} for at, text in enumerate(TEXTS)])
    said, predict = optimized("t.jsonl", "--backend", "openvino", "--dtype", "float32")
    assert "Read 40 texts, from column text." in said["notes"]
    assert said["chosen"]["metrics"] == {"neighbours_kept": {"result": 1}, "cosine": {"result": pytest.approx(1)}}
    for text, found in zip(UNSEEN, predict(UNSEEN), strict=True):
        tokens = model(**tokenizer(text, truncation=True, max_length=12, return_tensors="pt")).last_hidden_state[0]
        vector = np.tanh(dense["linear.weight"] @ tokens.amax(0).detach().numpy())
        assert np.allclose(found, vector / np.linalg.norm(vector), atol=1e-4)
    result = library.load(tmp_path / "out")
    assert list(result(**tokenizer(["one"], return_tensors="np"))) == ["last_hidden_state", "pooler_output"]
    assert np.allclose(result.predict("two"), predict(["two"]))
    again = run("check", tmp_path / "out", "--against", tmp_path / "model", "--inputs", tmp_path / "t.jsonl")
    assert again["verdict"].startswith("out has neighbours kept 1.000, and works")


def test_a_ranker_on_pairs_with_labels(bert, optimized, tmp_path):
    model, tokenizer = bert("BertForSequenceClassification", num_labels=1)

    def scores(pairs):
        inputs = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, truncation=True, return_tensors="pt")
        return model(**inputs).logits[:, 0].sigmoid().detach().numpy()

    rows = []
    for query in TEXTS[:16]:
        pairs = [(query, passage) for passage in TEXTS[20:24]]
        rows += [f"{';'.join(pair)};{int(at == scores(pairs).argmax())}" for at, pair in enumerate(pairs)]
    (tmp_path / "t.csv").write_text("\n".join(["My pairs", "Query;Passage;Label", *rows]))
    said, predict = optimized("t.csv")
    assert "Read 64 pairs with labels, from columns Query, Passage, Label." in said["notes"]
    assert said["chosen"]["metrics"]["ndcg"] == {"original": 1, "result": 1, "error": 0, "drop_error": 0}
    assert "has NDCG@10 1.000 → 1.000" in said["verdict"]
    pairs = list(itertools.permutations(UNSEEN, 2))
    assert np.allclose(predict(pairs), scores(pairs), atol=1e-4)


def test_entities(bert, optimized, tmp_path):
    model, tokenizer = bert("BertForTokenClassification", id2label=dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"])))
    write_lines(
        tmp_path / "t.jsonl", [{"tokens": text.split(), "ner_tags": ["B-PER"] * len(text.split())} for text in TEXTS]
    )
    said, predict = optimized("t.jsonl")
    assert set(said["chosen"]["metrics"]) == {"entity_f1", "matched_entities"}
    own = transformers.pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy="simple")(
        UNSEEN
    )

    def told(answers):
        return [
            [(one["entity_group"], one["start"], one["end"], round(float(one["score"]), 3)) for one in row]
            for row in answers
        ]

    assert any(own)
    assert told(predict(UNSEEN)) == told(own)


def test_pictures_in_class_folders(optimized, tmp_path):
    torch.manual_seed(0)
    labels = {0: "tabby, tabby cat", 1: "red fox", 2: "owl"}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label=labels, initializer_range=0.5, **SMALL)
    model, processor = (
        transformers.ViTForImageClassification(config),
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
    )
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    own, names = (
        transformers.pipeline("image-classification", model.eval(), image_processor=processor),
        ["Tabby", "red_fox"],
    )
    files = [picture(tmp_path / "in" / "val" / names[seed % 2] / f"{seed}.PNG", seed) for seed in range(20)]
    (tmp_path / "in" / "val" / "Tabby" / "._0.PNG").write_bytes(b"\0\5")
    said, predict = optimized("in")
    right = np.mean([found[0]["label"] == labels[seed % 2] for seed, found in enumerate(own(files))])
    assert 0 < said["chosen"]["metrics"]["accuracy"]["original"] == pytest.approx(right)
    assert "Read 20 pictures with labels, from the names of 2 subfolders." in said["notes"]
    unseen = picture(tmp_path / "new.jpg", 99, (90, 33))
    scores = {one["label"]: one["score"] for one in own(unseen)}
    assert np.allclose(predict([unseen]), [[scores[name] for name in library.load(tmp_path / "out").labels]], atol=1e-4)
    printed = subprocess.run(
        [sys.executable, tmp_path / "out" / "run.py", "--predict", unseen], capture_output=True, check=True
    )
    assert json.loads(printed.stdout)["label"] == max(scores, key=scores.get)


def test_boxes(optimized, tmp_path):
    torch.manual_seed(0)
    options = {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 12, "initializer_range": 0.4}
    model = transformers.YolosForObjectDetection(
        transformers.YolosConfig(id2label={0: "cat", 1: "dog"}, **options, **SMALL)
    )
    torch.nn.init.normal_(model.class_labels_classifier.layers[-1].weight, std=0.05)
    model.class_labels_classifier.layers[-1].bias.data = torch.tensor([0.0, 0.0, -3.0])
    processor = transformers.DetrImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    for seed in range(8):
        picture(tmp_path / "in" / ["cat", "dog"][seed % 2] / f"{seed}.jpg", seed)
    said, predict = optimized("in")
    assert said["chosen"]["metrics"]["matched_boxes"] == {"result": 1}
    unseen = picture(tmp_path / "new.png", 99, (200, 120))
    outputs = model.eval()(processor(Image.open(unseen), return_tensors="pt")["pixel_values"])
    (own,), (found,) = processor.post_process_object_detection(outputs, 0.5, [(120, 200)]), predict([unseen])
    assert found
    assert [one["label"] for one in found] == [model.config.id2label[int(index)] for index in own["labels"]]
    assert np.allclose([list(one["box"].values()) for one in found], own["boxes"].detach(), atol=0.05)


def test_speech(optimized, tmp_path):
    torch.manual_seed(0)
    layers = {"conv_dim": (8, 8), "conv_kernel": (40, 8), "conv_stride": (40, 8), "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        vocab_size=6, num_conv_pos_embeddings=4, initializer_range=0.5, **layers, **SMALL
    )
    (tmp_path / "vocab.json").write_text(
        json.dumps({piece: at for at, piece in enumerate(["<pad>", "<unk>", *"|ABC"])})
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"), bos_token=None, eos_token=None)
    model, extractor = transformers.Wav2Vec2ForCTC(config).eval(), transformers.Wav2Vec2FeatureExtractor()
    for part in (model, tokenizer, extractor):
        part.save_pretrained(tmp_path / "model")
    own = transformers.pipeline("automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor)
    (tmp_path / "in").mkdir()
    sounds = [np.random.default_rng(seed).normal(0, 0.1, 9000 + 500 * seed).astype("float32") for seed in range(5)]
    for number, sound in enumerate(sounds[:4]):
        soundfile.write(tmp_path / "in" / f"{number}.wav", sound, 16000, "FLOAT")
        (tmp_path / "in" / f"{number}.txt").write_text(own(sound)["text"].lower())
    said, predict = optimized("in")
    assert said["chosen"]["metrics"]["word_error_rate"]["original"] == 0
    assert predict([sounds[4]]) == [own(sounds[4])["text"]] != [""]
