"""A pipeline whose network passes on each call, while its errors add up over the steps."""

import diffusers
import pytest
import torch

import doctor as library

SMALLEST = ("--backend", "openvino", "--device", "cpu", "--goal", "size", "--fidelity", "30")


@pytest.fixture
def pipeline(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "add_attention": False}
    unet = diffusers.UNet2DModel(8, block_out_channels=(16,), layers_per_block=1, norm_num_groups=4, **blocks)
    made = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())
    made.save_pretrained(tmp_path / "pipe")
    return made


def test_the_network_to_blame_gets_more_precision(pipeline, run, tmp_path, snr):
    said = run("optimize", tmp_path / "pipe", "-o", tmp_path / "out", *SMALLEST, "--dtype", "int8,float32")
    assert "The errors of unet added up, so it got more precision." in said["notes"]
    (own,) = pipeline(generator=torch.Generator().manual_seed(5), output_type="np").images
    (found,) = library.load(tmp_path / "out").generate("", seed=5, output_type="np")
    assert snr(own - 0.5, found - 0.5) > 30


def test_pictures_that_differ_in_full_precision_write_nothing(pipeline, run, tmp_path, in_workers, monkeypatch):
    """The runtime is right on every recorded call, and wrong only inside the pipeline."""
    hook = in_workers("""
        import onnxruntime, traceback
        real = onnxruntime.InferenceSession.run
        def run(self, *arguments):
            is_drawing = any("diffusers" in frame.filename for frame in traceback.extract_stack())
            return [-one if is_drawing else one for one in real(self, *arguments)]
        onnxruntime.InferenceSession.run = run
    """)
    monkeypatch.setenv("PYTHONPATH", hook["PYTHONPATH"])
    exact = "--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32"
    said = run("optimize", tmp_path / "pipe", "-o", tmp_path / "out", *exact, "--no-cache")
    assert (said.code, said["verdict"]) == (1, "pipe makes other pictures than the original")
    assert "No network has more precision" in said.finding("picture-differs")["cause"]
    assert not (tmp_path / "out").exists()
