"""`preflight` and `best_dtype` on live torch models."""

import dataclasses
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import doctor

X = torch.linspace(0.5, 2, 32).reshape(4, 8)


def blamed(result):
    return {finding.id: set(finding.nodes) for finding in result.findings}


def test_a_healthy_model_passes(chain):
    model = chain(a=nn.Linear(8, 8), b=nn.LayerNorm(8))
    result = doctor.preflight(
        model, X, torch.float16, "cpu", backward=True, optimizer=torch.optim.SGD(model.parameters())
    )
    assert (result.ok, result.findings) == (True, [])
    result.require()


def test_every_failure_and_overflow_is_named_in_one_pass(chain):
    passes = []
    model = chain(
        count=lambda x: passes.append(1) or x,
        far=lambda x: torch.cdist(x, x),
        inner=chain(big=lambda x: x * 3e5, back=lambda x: x / 3e5),
        spectrum=lambda x: torch.fft.rfft(x).abs(),
        fits=nn.Linear(3, 3),
        in_place=lambda x: x.tanh().add_(20).exp_().t().log(),
        fill=lambda x: x.masked_fill(x > 20, -1e9).softmax(-1),
    )
    result = doctor.preflight(model, X, "fp16")
    assert blamed(result) == {"no-kernel": {"far", "spectrum"}, "float16-overflow": {"inner.big", "in_place", "fill"}}
    assert "far (cdist)" in result.findings[0].evidence
    assert len(passes) == 1
    with pytest.raises(doctor.Incompatible, match="5 modules to blame"):
        result.require()


def test_masks_are_no_overflow_and_hide_none(chain):
    hidden = torch.arange(8) > 5

    def masked(value):
        return lambda x: (x * -20 + torch.zeros_like(x).masked_fill(hidden, value)).softmax(-1)

    assert doctor.preflight(chain(lowest=masked(-65504.0), infinite=masked(-torch.inf)), X, "fp16").ok
    model = chain(mask=lambda x: x.masked_fill(hidden, -torch.inf), big=lambda x: x * 6e4, soft=nn.Softmax(-1))
    assert blamed(doctor.preflight(model, X, "fp16")) == {"float16-overflow": {"big"}}


def test_a_weight_or_an_input_that_does_not_fit(chain):
    model = chain(a=nn.Linear(8, 8), b=nn.LayerNorm(8))
    assert blamed(doctor.preflight(model, X * 1e5, "fp16")) == {"float16-overflow": {"(model)"}}
    model.a.bias.data[0] = 1e6
    assert blamed(doctor.preflight(model, X, "fp16")) == {"float16-overflow": {"a"}}


def test_nan_from_an_epsilon_that_vanishes(chain):
    model = chain(fine=lambda x: x * 0, norm=lambda x: x / (x.sum() + 1e-12), after=nn.Tanh())
    assert doctor.preflight(model, X).ok
    assert blamed(doctor.preflight(model, X, "fp16")) == {"not-finite": {"norm"}}


@pytest.mark.parametrize("layer", [nn.Linear(8, 8), nn.LSTM(8, 8), nn.Conv1d(4, 4, 1), nn.PReLU()])
@pytest.mark.parametrize("example", [X.double(), X.half()])
def test_inputs_of_another_dtype(chain, layer, example):
    assert blamed(doctor.preflight(chain(a=layer), example)) == {"dtype-mismatch": {"a"}}


def test_a_mismatch_hides_nothing_after_it(chain):
    table = torch.ones(8, 8)
    model = chain(a=nn.Linear(8, 8), stray=lambda x: x @ table, far=lambda x: torch.cdist(x, x)).half()
    assert blamed(doctor.preflight(model, X, "fp16")) == {"dtype-mismatch": {"a", "stray"}, "no-kernel": {"far"}}


def test_a_mismatch_that_torch_takes_is_a_warning():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(8).half())

        def forward(self, x):
            return x * self.gain

    (finding,) = doctor.preflight(Scale(), X).findings
    assert (finding.id, finding.severity) == ("dtype-mismatch", "warning")


def test_devices_that_differ(chain):
    model = chain(a=nn.Linear(8, 8), stray=lambda x: x + torch.ones(8))
    assert blamed(doctor.preflight(model, X, device="meta")) == {"device-mismatch": {"stray"}}
    assert "device-mismatch" in blamed(doctor.preflight(model, X.to("meta")))
    assert blamed(doctor.preflight(model[:1].to("meta"), X, device="cpu")) == {"device-mismatch": {"a"}}
    assert not doctor.preflight(model[:1], X.to("meta"), device="cpu").ok


def test_an_absent_device_is_a_finding_and_an_unknown_one_bad_usage():
    absent = "xpu" if torch.backends.mps.is_available() else "mps"
    assert "device-unavailable" in blamed(doctor.preflight(nn.ReLU(), X, device=absent))
    with pytest.raises(doctor.UsageError, match="Did you mean 'cuda'"):
        doctor.preflight(nn.ReLU(), X, device="cudaa")
    with pytest.raises(doctor.UsageError, match="no dtype to run"):
        doctor.preflight(nn.ReLU(), X, "int8")
    with pytest.raises(doctor.UsageError, match="got a str"):
        doctor.preflight("model.onnx", X)


@pytest.mark.skipif(torch.version.cuda is not None, reason="it needs a CPU build of torch")
def test_the_cpu_build_is_named_when_there_is_a_gpu(chain, nvidia_smi, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi("NVIDIA GeForce RTX 4090, 550.54")["PATH"])
    assert "torch-cpu-build" in blamed(doctor.preflight(chain(far=lambda x: torch.cdist(x, x)), X, "fp16"))


def test_only_an_error_that_escapes_is_a_failure(chain):
    def careful(x):
        try:
            return x @ x
        except RuntimeError:
            return x

    result = doctor.preflight(chain(careful=careful, wrong=nn.Linear(7, 7)), X)
    assert blamed(result) == {"run-failure": {"wrong"}}


def test_backward_finds_what_only_training_meets(chain):
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return torch.fft.fft(gradient).real

    model = chain(
        a=nn.Linear(8, 8), odd=Odd.apply, small=lambda x: x * 1e-6, up=lambda x: x * 1e3, more=lambda x: x * 1e3
    )
    assert doctor.preflight(model, X, "fp16").ok
    assert blamed(doctor.preflight(model, X, "fp16", backward=True)) == {
        "no-kernel": {"odd"},
        "float16-overflow": {"up"},
        "epsilon-vanishes": {"(model)"},
    }
    overwritten = chain(a=nn.Linear(8, 8), b=lambda x: x.sigmoid().mul_(2))
    assert blamed(doctor.preflight(overwritten, X, backward=True)) == {"run-failure": {"b"}}
    assert "no-gradient" in blamed(doctor.preflight(chain(a=nn.Linear(8, 8), b=torch.detach), X, backward=True))


def test_keywords_torchscript_and_lazy_modules():
    keywords = {"query": X, "key": X.numpy(), "value": X, "need_weights": False}
    assert doctor.preflight(nn.MultiheadAttention(8, 2), keywords, "bf16").ok
    scripted = torch.jit.script(nn.Linear(8, 8))
    assert doctor.preflight(scripted, X, "bf16", backward=True).ok
    assert (scripted.weight.dtype, scripted.weight.grad) == (torch.float32, None)
    lazy = nn.LazyLinear(2)
    assert doctor.preflight(lazy, X, "fp16").ok
    assert lazy.has_uninitialized_params()
    assert lazy(X[:, :3]).shape == (4, 2)


def test_two_arguments_with_the_same_keys():
    class Pair(nn.Module):
        def forward(self, one, other):
            return one["x"] @ other["x"]

    assert doctor.preflight(Pair(), ({"x": X}, {"x": X.t()}), "bf16").ok


CALLS = {
    "forward": lambda model, x: doctor.preflight(model, x, "fp16"),
    "backward": lambda model, x: doctor.preflight(model, x, backward=True),
    "export": lambda model, x: doctor.preflight(model, x, backend="onnxruntime"),
    "best_dtype": doctor.best_dtype,
    "calibration": lambda model, x: doctor.check_calibration(model, [x], lambda item: model.drop(item).mul_(2)),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_nothing_that_is_handed_in_changes(chain, state_of, call, fails):
    outside = torch.ones(8, requires_grad=True)

    def last(x):
        model.calls.append(random.random() + np.random.rand())
        model.total += 1
        if fails:
            raise KeyboardInterrupt
        return x * outside

    layers = {"norm": nn.BatchNorm1d(8), "drop": nn.Dropout(), "linear": nn.utils.weight_norm(nn.Linear(8, 8))}
    model = chain(first=nn.LeakyReLU(inplace=True), **layers, last=last)
    model.calls, model.total, model.lock = [], torch.zeros(1), threading.Lock()
    model.norm.register_forward_hook(lambda *_: None)
    model.norm.weight.grad = torch.ones(8)
    model.linear.eval()
    bound = model.norm.forward
    model.norm.forward = lambda x: bound(x)
    x, before = X - 1, state_of(model)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            CALLS[call](model, x)
    else:
        CALLS[call](model, x)
    assert state_of(model) == before
    assert (model.calls, model.total.item(), outside.grad) == ([], 0, None)
    assert x.equal(X - 1)


def test_an_export_is_run_and_compared(chain):
    result = doctor.preflight(chain(a=nn.Linear(8, 8), b=nn.LayerNorm(8)), X, backend="openvino")
    assert result.ok
    assert result.paths[0].snr_db > 80


def test_every_op_that_the_exporter_lacks_is_named(chain):
    model = chain(fine=nn.ReLU(), one=torch.special.bessel_j0, two=torch.special.airy_ai)
    assert blamed(doctor.preflight(model, X, backend="ort")) == {
        "converter-lacks-op": {"one (aten::special_bessel_j0)", "two (aten::special_airy_ai)"}
    }


def slow_in(*dtypes):
    """Far more work in these dtypes, so that no CPU's own speeds decide."""
    work = torch.ones(2_000_000)
    return lambda x: x + 0 * float(work.cumsum(0)[0]) if x.dtype in dtypes else x


@pytest.mark.parametrize(
    ("slow", "step", "best"),
    [
        ((torch.float32, torch.bfloat16), torch.tanh, torch.float16),
        ((torch.float32, torch.float16), torch.tanh, torch.bfloat16),
        ((torch.float16, torch.bfloat16), torch.tanh, torch.float32),
        ((torch.float32,), lambda x: (x * 1e5).tanh(), torch.bfloat16),
        ((torch.float32,), lambda x: (x + 100) - 100 - 1.25, torch.float16),
        ((torch.float32,), lambda x: torch.cdist(x, x), torch.float32),
    ],
)
def test_best_dtype_is_the_fastest_that_is_native_and_accurate(chain, slow, step, best):
    assert doctor.best_dtype(chain(work=slow_in(*slow), step=step), X, device="cpu") is best


def test_best_dtype_of_a_model_that_never_runs():
    with pytest.raises(doctor.Incompatible, match="cannot be multiplied"):
        doctor.best_dtype(nn.Linear(7, 7), X)


def test_names_stay_text_in_a_terminal_and_a_notebook(chain, monkeypatch):
    result = doctor.preflight(chain(**{"<b>\x1b[2J": lambda x: x * 1e5}), X, "fp16")
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert "<b>\\x1b[2J" in str(result)
    monkeypatch.setattr(sys, "stdout", type("Console", (), {"encoding": "ascii"}))
    assert repr(result).startswith("x Sequential does not run")


def test_a_half_unet_on_the_2023_stack(script, stack):
    code = """
import contextlib, sys, diffusers, doctor, torch
unet = diffusers.UNet2DConditionModel(
    8, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=16,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
)
sample, text = torch.randn(1, 4, 8, 8), torch.randn(1, 7, 16)
true = unet(sample, 10, text).sample
(finding,) = doctor.preflight(unet, (sample, 10, text), "fp16").findings
layers = (torch.nn.Conv2d, torch.nn.Linear, torch.nn.GroupNorm, torch.nn.LayerNorm)
assert {name for name, module in unet.named_modules() if isinstance(module, layers)} < set(finding.nodes)
unet.half().enable_gradient_checkpointing()
with doctor.fallbacks() as used:
    got = unet(sample.half(), 10, text.half()).sample
    got.square().mean().backward()
assert got.dtype == unet.conv_in.weight.grad.dtype == torch.float16
assert (got - true).abs().max() < 0.02
norm, control, x = torch.nn.BatchNorm2d(4).half(), torch.nn.BatchNorm2d(4), sample + 3
with doctor.fallbacks():
    norm(x.half()), control(x)
assert torch.allclose(norm.running_mean.float(), control.running_mean, atol=1e-3)
with doctor.fallbacks(), contextlib.suppress(RuntimeError):
    sample.half() @ sample
    sys.exit("half times float32 is no missing kernel")
mixed = doctor.preflight(torch.nn.Linear(8, 8, bias=False), sample.half())
assert [finding.id for finding in mixed.findings] == ["dtype-mismatch"]
print(used)
"""
    assert {"conv2d", "group_norm", "layer_norm", "linear"} < set(script(stack("2023"), code).split())


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    seen: list
    noise: torch.Generator


class TakesBatch(nn.Linear):
    def forward(self, batch):
        batch.seen.append(torch.rand(1, generator=batch.noise))
        return super().forward(batch.x.mul_(0.5))


def test_an_object_among_the_inputs_is_converted_and_left_as_it_was():
    batch = Batch(X.clone(), [], torch.Generator())
    state = batch.noise.get_state()
    assert doctor.preflight(TakesBatch(8, 8), batch, "float16").ok
    doctor.best_dtype(TakesBatch(8, 8), {"batch": batch})
    assert (batch.x.equal(X), batch.seen, batch.noise.get_state().equal(state)) == (True, [], True)


def test_outputs_are_found_inside_any_object(chain):
    policy = chain(a=nn.Linear(8, 8), b=lambda x: (torch.distributions.Normal(x, 1.0), None))
    assert doctor.preflight(policy, X, backward=True).ok
    assert blamed(doctor.preflight(chain(a=lambda x: types.SimpleNamespace(y=(-x).sqrt())), X)) == {"not-finite": {"a"}}


def test_a_number_names_a_gpu():
    assert doctor.preflight(nn.Linear(8, 8), X, device=99).findings[0].id == "device-unavailable"


def test_an_epsilon_that_float16_loses_before_a_logarithm():
    class Log(nn.Module):
        def forward(self, x):
            return (x.relu() + 1e-9).log()

    model = nn.Sequential(Log())
    assert blamed(doctor.preflight(model, X - 1, "float16")) == {"not-finite": {"0"}}
    assert doctor.preflight(model, X - 1, "float32").ok and doctor.preflight(model, X, "float16").ok


def test_a_dtype_that_loses_accuracy_fails_and_names_the_module(chain):
    model = chain(before=nn.Linear(8, 8), angles=lambda x: (x * 900).sin(), after=nn.Linear(8, 8))
    assert blamed(doctor.preflight(model, X, "bfloat16")) == {"inaccurate": {"angles"}}
    assert doctor.preflight(chain(before=nn.Linear(8, 8), angles=torch.sin), X, "bfloat16").ok
