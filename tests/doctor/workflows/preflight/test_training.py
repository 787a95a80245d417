"""`preflight(..., backward=True)`: the optimizer, the scaler and autocast."""

import copy

import pytest
import torch
from torch import nn

import doctor
from matrix.errors import UsageError

X = torch.linspace(0.5, 2, 32).reshape(4, 8)


def ids(result):
    return [finding.id for finding in result.findings]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"eps": 1e-4}),
        ("RMSprop", {}),
        ("Adagrad", {}),
        ("Adadelta", {}),
        ("SGD", {"momentum": 0.9}),
    ],
)
def test_the_verdict_is_what_a_real_step_does(kind, options):
    model, tokens = nn.Embedding(8, 4), torch.tensor([1, 2])
    trained = copy.deepcopy(model).half()
    trained(tokens).sum().backward()
    getattr(torch.optim, kind)(trained.parameters(), **options).step()
    optimizer, before = getattr(torch.optim, kind)(model.parameters(), **options), model.weight.clone()
    state = copy.deepcopy(optimizer.state_dict()["state"])
    result = doctor.preflight(model, tokens, "fp16", backward=True, optimizer=optimizer)
    assert ids(result) == ([] if trained.weight.isfinite().all() else ["epsilon-vanishes"])
    assert torch.equal(model.weight, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], state)


def test_autocast_keeps_the_weights_wide():
    model = nn.Linear(8, 8)
    assert "default settings was assumed" in repr(doctor.preflight(model, X, "fp16", backward=True))
    result = doctor.preflight(model, X, backward=True, autocast=torch.float16)
    assert (result.ok, result.verdict) == (True, "Linear trains under float16 autocast on the CPU")
    assert ids(doctor.preflight(model, X * 1e6, autocast="fp16")) == ["float16-overflow"]
    assert doctor.preflight(model, X * 1e6, autocast="bf16").ok


def test_a_scaler_saves_small_gradients_and_refuses_narrow_weights(chain):
    model, scaler = chain(a=nn.Linear(8, 8), tiny=lambda x: x.float() * 1e-9), torch.amp.GradScaler("cpu")
    result = doctor.preflight(model, X, backward=True, autocast="fp16")
    assert (ids(result), result.findings[0].nodes) == (["gradients-underflow"], ["tiny"])
    assert doctor.preflight(model, X, backward=True, autocast="fp16", scaler=scaler).ok
    assert doctor.preflight(nn.Linear(8, 8), X, backward=True, autocast="fp16", scaler=scaler).ok
    assert "scaler-with-float16" in ids(doctor.preflight(model, X, "fp16", backward=True, scaler=scaler))


def test_a_loss_that_autocast_refuses_on_cuda(chain):
    model = chain(a=nn.Linear(8, 8), loss=lambda x: nn.functional.binary_cross_entropy(x.sigmoid(), torch.ones(4, 8)))
    assert ids(doctor.preflight(model, X, backward=True, autocast="bf16")) == ["autocast-refuses"]
    assert not doctor.preflight(model, X, backward=True).findings


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"autocast": "float32"}, "float16 or bfloat16"),
        ({"optimizer": torch.optim.Adam, "backward": True}, "one that was made"),
        ({"scaler": torch.amp.GradScaler("cpu")}, "only with backward=True"),
        ({"autocast": "fp16", "backend": "onnxruntime"}, "no export keeps it"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(UsageError, match=words):
        doctor.preflight(nn.Linear(8, 8), X, **options)


def test_only_the_weights_of_the_optimizer_count():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4).half(), torch.nn.Linear(4, 1))
    model[1].register_forward_pre_hook(lambda _, given: given[0].float())
    x = torch.ones(2, 4).half()
    for layer, ids in ((model[0], ["epsilon-vanishes"]), (model[1], [])):
        result = doctor.preflight(model, x, backward=True, optimizer=torch.optim.AdamW(layer.parameters()))
        assert [finding.id for finding in result.findings] == ids


def test_an_optimizer_that_cannot_be_tried_is_not_passed():
    class NeedsClosure(torch.optim.AdamW):
        def step(self, closure):
            return super().step(closure)

    model = torch.nn.Linear(4, 1).half()
    result = doctor.preflight(model, torch.ones(2, 4).half(), backward=True, optimizer=NeedsClosure(model.parameters()))
    assert (result.ok, [finding.id for finding in result.findings]) == (False, ["not-examined"])
