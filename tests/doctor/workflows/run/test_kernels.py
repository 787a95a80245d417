"""`doctor run`: the calls that torch refuses."""

import pytest
import torch


def test_each_fault_is_told_once_and_hides_no_other(script):
    program = script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.Sequential(nn.Linear(8, 8))
            def forward(self, x):
                h = self.inner(x)  # fault: dtype-mismatch
                far = torch.cdist(h, h)  # fault: no-kernel
                return far.masked_fill(far >= 0, -1e9).softmax(-1) @ h  # fault: float16-overflow
        net = Net().half()
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for step in range(int(sys.argv[1])):
            loss = F.cross_entropy(net(torch.randn(4, 8)), torch.ones(4, dtype=torch.int32))  # fault: dtype-mismatch
            loss.backward()
            optimizer.step()
            loss.bfloat16().numpy()  # fault: not-for-numpy
        print("done", loss.isfinite().item())
    """)
    result = program.assert_faults(arguments=[10**9])
    assert (result.json["ended"], result.json["steps"]) == ("steps", 3)
    assert result.json["findings"][0]["nodes"] == ["Net.inner.0"]
    assert ".detach().float()" in result.findings["not-for-numpy"]["fix"]
    fixed = program.run("--fix", arguments=[5])
    assert (fixed.code, fixed.json["steps"], len(fixed.json["repairs"])) == (0, 5, 5)
    assert "done True" in fixed.err


@pytest.mark.parametrize("options", [(), ("--fix",)])
def test_a_kernel_that_only_the_backward_pass_lacks(script, options):
    program = script("""
        class Odd(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, gradient: torch.fft.fft(gradient).real)  # fault: no-kernel
        weight = torch.ones(4, 4, dtype=torch.half, requires_grad=True)
        for _ in range(2):
            Odd.apply(weight * 2).sum().backward()
        print("done", weight.grad.dtype)
    """)
    result = program.run(*options) if options else program.assert_faults()
    assert "done torch.float16" in result.err
    assert [one["where"][0]["line"] for one in result.json["repairs"]] == ([6] if options else [])


def test_an_error_that_the_program_catches_reaches_it(script):
    program = script("""
        import contextlib
        x = torch.ones(2, 2).half()
        def far():
            return torch.cdist(x, x)
        try:
            far()
            print("no error")
        except (KeyError, RuntimeError):
            print("caught")
        with contextlib.suppress(RuntimeError):
            far()
            print("no error")
        try:
            torch.cdist(x, x)  # fault: no-kernel
        except KeyError:
            pass
        try:
            later = lambda: torch.cdist(x, x)  # fault: no-kernel
        except RuntimeError:
            pass
        later()
        try:
            try:
                far()
            except RuntimeError as error:
                raise KeyError("no kernel") from error
        except KeyError:
            print("caught")
        try:
            torch.cdist(x, x)  # fault: no-kernel
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
        try:
            torch.cdist(x, x)  # fault: no-kernel
        except Exception:
            sys.exit(3)
        finally:
            print("done")
    """)
    assert program.assert_faults().err.split() == ["caught", "caught", "done"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine with no GPU")
def test_a_device_that_is_not_there(script):
    result = script("""
        net = nn.Linear(2, 2).cuda()  # fault: device-unavailable
        print(net(torch.ones(2, device="cuda:0")).to(torch.device("cuda")).shape)
        with torch.autocast("cuda"):
            F.binary_cross_entropy(torch.rand(2), torch.ones(2))  # fault: autocast-refuses
            with torch.autocast("cuda", enabled=False):
                F.binary_cross_entropy(torch.rand(2), torch.ones(2))
        with torch.cuda.amp.autocast(enabled=False):
            F.binary_cross_entropy(torch.rand(2), torch.ones(2))
        torch.cuda.set_device(0), torch.cuda.synchronize()
    """).assert_faults()
    assert "optdoctor_probes" not in result.err
    assert "torch.Size([2])" in result.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine with no GPU")
def test_a_gpu_that_this_build_cannot_use(script, nvidia_smi):
    environment = nvidia_smi("NVIDIA GeForce RTX 3060, 535.54, 12288")
    asks = script('device = "cuda" if torch.cuda.is_available() else "cpu"').run(env=environment)
    (finding,) = asks.json["findings"]
    assert (asks.code, finding["title"], finding["where"][0]["line"]) == (1, "torch cannot use your GPU", 3)
    content = script("torch.ones(2)").run(env=environment)
    assert (content.code, content.json["findings"][0]["severity"]) == (0, "warning")


def test_an_uncaught_error_is_explained_with_what_was_seen(script):
    result = script("""
        net = nn.Sequential(nn.Linear(3, 2))
        net(torch.ones(5, 4))  # fault: uncaught-error
    """).assert_faults()
    assert "linear in Sequential.0 got float32 5x4 on cpu, float32 2x3" in result.findings["uncaught-error"]["cause"]
    assert "Traceback" in result.err
    assert "optdoctor_probes" not in result.err
    known = script("""raise RuntimeError("\\"slow_conv2d_cpu\\" not implemented for 'Half'")""", head="").run()
    assert "uncaught-error" not in known.findings
    assert "float32" in known.json["findings"][0]["fix"]


def test_a_half_vae_on_the_2023_stack(script, stack):
    program = script("""
        from diffusers import AutoencoderKL, UNet2DModel
        vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, latent_channels=4).half().requires_grad_(False)
        unet = UNet2DModel(8, 4, 4, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
                           block_out_channels=(8,), norm_num_groups=4, layers_per_block=1)
        optimizer = torch.optim.AdamW(unet.parameters())
        for step in range(5):
            latents = vae.encode(torch.randn(1, 3, 8, 8).half()).latent_dist.sample()  # fault: no-kernel
            F.mse_loss(unet(latents.float(), 1).sample, latents.float()).backward()
            optimizer.step()
    """)
    finding = program.assert_faults("--python", stack("2023")).findings["no-kernel"]
    assert all(f"{op} in AutoencoderKL." in finding["cause"] for op in ("conv2d", "silu", "linear"))
    assert "AutoencoderKL.encoder.conv_in" in finding["nodes"]
    fixed = program.run("--fix", "--python", stack("2023"))
    assert (fixed.code, fixed.json["steps"]) == (0, 5)


def test_a_repair_keeps_the_values(script):
    result = script("""
        print(nn.Linear(2, 1).half()(torch.full((2,), 1e6)).isfinite().item())  # fault: dtype-mismatch
        torch.zeros(2).half().index_add_(0, torch.tensor([0]), torch.ones(1))  # fault: dtype-mismatch
        torch.full((2,), 300, dtype=torch.uint8)  # fault: uncaught-error
    """).assert_faults()
    assert result.err.startswith("True")
    assert ["float16" in one["fix"] for one in result.json["findings"][:2]] == [False, True]
