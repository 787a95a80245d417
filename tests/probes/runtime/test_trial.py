"""What is kept of the original's outputs, for other paths to be held against."""

import numpy as np
import pytest

from probes.api.models import RunnerConfig, Target
from probes.api.trials import Sample, TrialRequest
from probes.runtime import noise_floor, npz, trial

SIGNAL = np.linspace(0.1, 1, 16, dtype=np.float32)


@pytest.fixture
def record(tmp_path):
    """``record(line, ...)`` runs a function of ``x`` on a usual call, and on one 100 times as large."""

    def sample(name, x, **fields):
        npz.save(str(tmp_path / f"{name}.inputs.npz"), {"x": x})
        return Sample(str(tmp_path / f"{name}.inputs.npz"), str(tmp_path / f"{name}.npz"), **fields)

    def run(*lines, resized=False):
        script = tmp_path / "run.py"
        script.write_text("\n    ".join(["import numpy as np\nload = lambda: model\ndef model(x):", *lines]))
        config = RunnerConfig("onnxruntime", None, {}, ("y",), str(script))
        usual, loud = sample("usual", SIGNAL), sample("loud", 100 * SIGNAL, stress="loud", resized=resized)
        trial.run(TrialRequest(config, Target("onnxruntime", "cpu", "float32"), [usual], [loud], records=True))

    return run


def test_a_call_on_which_the_original_dies_when_nudged_is_not_kept(record, tmp_path):
    with pytest.raises(SystemExit):
        record("if x.max() > 50 and x[0] != 10:", "    raise SystemExit", "return {'y': x}")
    assert ((tmp_path / "usual.npz").exists(), (tmp_path / "loud.npz").exists()) == (True, False)


@pytest.mark.parametrize("resized", [False, True])
def test_a_huge_output_is_kept_only_if_the_input_was_resized(record, tmp_path, resized):
    record("return {'y': np.zeros(round(float(x.max())) * 210_000, bool)}", resized=resized)
    assert (tmp_path / "loud.npz").exists() == resized


def test_a_file_that_was_not_written_to_its_end_is_absent(tmp_path, monkeypatch):
    def ended(file, *_, **__):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(np.lib.format, "write_array", ended)
    with pytest.raises(KeyboardInterrupt):
        npz.save(str(tmp_path / "outputs.npz"), {"y": SIGNAL})
    assert not (tmp_path / "outputs.npz").exists()


def test_outputs_are_kept_as_they_were_before_the_model_reused_their_memory(record, tmp_path):
    record("model.y = getattr(model, 'y', x.copy())", "model.y[:] = x", "return {'y': model.y}")
    assert np.array_equal(npz.load(str(tmp_path / "loud.npz"))["y"], 100 * SIGNAL)


def test_a_nudged_size_does_not_excuse_a_signal_of_few_values():
    def repeated(call):
        return {"y": np.repeat(call["x"], int(call["times"].prod()))}

    call = {"x": SIGNAL[:4], "times": np.float32([2, 3, 4])}
    nudged = noise_floor.when_nudged(repeated, call, call, repeated(call))["y"]
    assert 0 < np.abs(nudged - repeated(call)["y"]).max() < 1e-5
