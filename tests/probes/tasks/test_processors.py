"""What a result does to an item is what the model's own processor does."""

import json

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

from probes.api.models import HubModel, TensorSpec
from probes.api.tasks import Processing
from probes.prediction.pictures import open_picture
from probes.prediction.predictor import ENCODERS
from probes.prediction.sound import open_recording
from probes.prediction.texts import TextEncoder
from probes.tasks import processors

VOCABULARY = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one"])}
TOKENS = [TensorSpec("input_ids", "int64", ("batch", "sequence"))]


@pytest.fixture
def encoder(tmp_path):
    def described(reads, inputs, *saved):
        for part in saved:
            part.save_pretrained(tmp_path / "model")
        (tmp_path / "kept").mkdir()
        known = Processing("", reads, {"input": inputs[0].name}, folder=str(tmp_path / "kept"))
        found = processors.describe(HubModel(str(tmp_path / "model")), known, inputs)
        assert not any(str(tmp_path) in file.read_text("utf-8") for file in (tmp_path / "kept").iterdir())
        return ENCODERS[reads](
            found.folder, json.loads(json.dumps(found.encoding)), [spec._asdict() for spec in inputs]
        )

    return described


@pytest.mark.parametrize(("family", "length"), [("Bert", 40), ("Roberta", 38)])
def test_only_a_model_that_reserves_positions_loses_them(encoder, family, length):
    config = getattr(transformers, f"{family}Config")(max_position_embeddings=40, num_hidden_layers=1)
    encode = encoder("text", TOKENS, config, transformers.BertTokenizer(vocab=VOCABULARY))
    assert encode(["one " * 99])[0]["input_ids"].shape == (1, length)


def test_a_decoder_gets_its_own_start_token(encoder):
    inputs = [*TOKENS, TensorSpec("decoder_input_ids", "int64", ("batch", "decoder_sequence"))]
    config = transformers.BartConfig(decoder_start_token_id=4, pad_token_id=0)
    encode = encoder("text", inputs, config, transformers.BertTokenizer(vocab=VOCABULARY))
    assert encode(["one"])[0]["decoder_input_ids"].tolist() == [[4, 2, 5]]


@pytest.mark.parametrize(
    ("kind", "is_plain"),
    [("ViT", True), ("ConvNext", True), ("CLIP", True), ("Detr", True), ("MobileViT", True), ("Donut", False)],
)
def test_pictures(encoder, kind, is_plain):
    options = (
        {"size": {"height": 96, "width": 64}}
        if kind == "Donut"
        else {"size": {"shortest_edge": 224}}
        if kind == "ConvNext"
        else {}
    )
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    encode = encoder("picture", [TensorSpec("pixel_values", "float32", ("batch", 3, "height", "width"))], processor)
    assert ("processor" not in encode.settings) == is_plain
    for size in ((301, 517), (640, 481)):
        picture = Image.fromarray(np.random.default_rng(1).integers(0, 256, (40, 30, 3), np.uint8)).resize(size)
        found, own = encode([picture])[0]["pixel_values"], np.asarray(processor(images=picture)["pixel_values"][0])
        assert found.shape[1:] == own.shape
        assert np.abs(found[0] - own).mean() < 0.01


@pytest.mark.parametrize(
    ("name", "dtype", "top"), [("a.png", "uint16", 65535), ("a.tif", "uint16", 65535), ("a.tif", "float32", 1)]
)
def test_deep_pictures_are_not_white(tmp_path, name, dtype, top):
    ramp = np.tile(np.arange(256), (4, 1))
    Image.fromarray((ramp * top / 255).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(open_picture(tmp_path / name), ramp)


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 8000, 1), ("a.flac", 44100, 2), ("a.mp3", 48000, 2)])
def test_sound_is_resampled_and_mixed(tmp_path, name, rate, channels):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / name, np.tile(tone[:, None], channels), rate)
    samples = open_recording(tmp_path / name, 16000)
    assert samples.shape == (16000,)
    assert np.abs(np.fft.rfft(samples)).argmax() == 440
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)


def test_a_result_tidies_spaces_as_its_tokenizer_does(tmp_path):
    words = ["[UNK]", "it", "is", "n't", ",", ".", "?", "'", "'s"]
    tokenizer = transformers.BertTokenizer(vocab=dict(zip(words, range(9), strict=True)))
    tokenizer.backend_tokenizer.decoder = None
    tokenizer.save_pretrained(tmp_path)
    settings, tokens = {"most_tokens": None, "tidies_spaces": True}, [1, 2, 3, 4, 1, 8, 7, 2, 5, 6]
    own = tokenizer.decode(tokens, clean_up_tokenization_spaces=True)
    assert TextEncoder(str(tmp_path), settings, ()).text(tokens) == own == "it isn't, it's'is.?"
