"""`fallbacks`, on ops that torch's CPU lacks in 16 bits."""

import sys

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import doctor

X = torch.linspace(0.5, 2, 16).reshape(4, 4) + torch.eye(4)
OPS = {
    "cdist": lambda x: torch.cdist(x, x + 1),
    "quantile": lambda x: x.quantile(0.3, 1),
    "linalg_inv": torch.linalg.inv,
    "linalg_svd": lambda x: torch.linalg.svd(x).S,
    "fft_rfft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2),
    "avg_pool3d": lambda x: functional.avg_pool3d(x.reshape(1, 2, 2, 4), 2),
    "interpolate": lambda x: functional.interpolate(x[None, None], 3, mode="bicubic", antialias=True),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", OPS)
def test_an_op_with_no_kernel_runs_wider_with_its_gradient(name, dtype):
    x, wide = X.to(dtype).requires_grad_(), X.to(dtype).float().requires_grad_()
    with pytest.raises(RuntimeError):
        OPS[name](x)
    with doctor.fallbacks() as used:
        result = OPS[name](x)
    result.sum().backward()
    OPS[name](wide).sum().backward()
    assert result.dtype == dtype
    torch.testing.assert_close(result.float(), OPS[name](wide), atol=0.03, rtol=0.02)
    torch.testing.assert_close(x.grad.float(), wide.grad, atol=0.03, rtol=0.02)
    assert name in used
    assert (used[0].runs_as, used[0].calls) == ("float32", 1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_in_place_and_out(mode):
    with mode():
        whole, out = torch.zeros(2, 4, dtype=torch.half), torch.empty(0, dtype=torch.half)
        whole[1] = torch.tensor([0.5, 1, 2, 3])
        row = whole[1]
        with doctor.fallbacks() as used:
            assert torch.linalg.inv(X.half(), out=out) is out
            assert torch.special.bessel_j0(row, out=row) is row
    torch.testing.assert_close(out, X.half().float().inverse().half())
    torch.testing.assert_close(whole[1], torch.special.bessel_j0(torch.tensor([0.5, 1, 2, 3])).half())
    assert len(used) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_its_ops_again(reentrant):
    x = X.half().requires_grad_()
    with doctor.fallbacks() as used:
        checkpoint(OPS["quantile"], x, use_reentrant=reentrant).sum().backward()
    assert "quantile" in used
    assert x.grad.sum().item() == pytest.approx(4, abs=0.01)


def test_torchscript_and_integers():
    unit = torch.jit.CompilationUnit("def far(x):\n    return torch.cdist(x, x)\n")
    flags = torch.tensor([[False, True], [False, False]])
    with doctor.fallbacks() as used:
        assert unit.far(X.half()).dtype == torch.float16
        assert (flags @ flags.t()).tolist() == [[True, False], [False, False]]
        assert flags.to(torch.uint16).argmax().dtype == torch.int64
    assert [one.runs_as for one in used] == ["float32", "int64", "int64"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: X.half() @ X,
        lambda: X.half() @ X.half()[:3],
        lambda: X.half()[9],
        lambda: X.half().masked_fill(X > 1, -1e9),
        lambda: X.long().softmax(0),
        lambda: X.bfloat16().numpy(),
        lambda: X.half()[:, :3].contiguous().view(torch.int32),
        lambda: X.half() & X.half(),
        lambda: X.half().requires_grad_().add_(1),
    ],
)
def test_any_other_error_passes_through(wrong):
    with pytest.raises((RuntimeError, IndexError, TypeError)) as plain:
        wrong()
    with pytest.raises(plain.type) as caught, doctor.fallbacks() as used:
        wrong()
    assert (caught.type, str(caught.value)) == (plain.type, str(plain.value))
    assert used == []
    with pytest.raises(RuntimeError, match="not implemented"):
        OPS["cdist"](X.half())


def test_an_op_that_a_device_lacks_runs_on_the_cpu(script):
    """The device is a stand-in that holds values, and has no other kernel."""
    code = """
import torch, doctor
torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")

class Toy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="toy:0")
        made.values_ = values
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._to_copy.default:
            values = args[0].values_.to(kwargs.get("dtype") or args[0].dtype, copy=True)
            return values if kwargs.get("device") == torch.device("cpu") else Toy(values)
        if op is torch.ops.aten.copy_.default:
            args[0].values_.copy_(args[1])
            return args[0]
        raise NotImplementedError(f"Could not run '{op}' with arguments from the 'toy' backend.")

library = torch.library.Library("aten", "IMPL", "PrivateUse1")
library.impl("empty_strided", lambda size, stride, dtype=None, **_: Toy(torch.empty(size, dtype=dtype)))
x = Toy(torch.tensor([[0.0, 0.0], [3.0, 4.0]]).half())
with doctor.fallbacks() as used:
    far = torch.cdist(x, x)
    assert x.neg_() is x
print(far.device.type, far.dtype, far.values_[0].tolist(), x.values_[1].tolist())
print(used)
"""
    assert script(sys.executable, code).splitlines() == [
        "toy torch.float16 [0.0, 5.0] [-3.0, -4.0]",
        "cdist in float16 on toy ran in float32 on the CPU (1 call)",
        "neg_ in float16 on toy ran in float16 on the CPU (1 call)",
    ]


def test_a_value_that_does_not_fit_is_no_missing_kernel():
    with doctor.fallbacks() as used, pytest.raises(RuntimeError, match="out of bounds"):
        torch.randint(0, 100_000, (2,), dtype=torch.float16)
    assert not used
