"""`doctor run`: NaN and infinity, and the faults of training."""


def test_the_first_op_is_blamed(script):
    result = script("""
        def train(loss_of, dtype=torch.float32):
            net = nn.Linear(4, 4).to(dtype)
            optimizer = torch.optim.SGD(net.parameters(), 0.01)
            loss_of(net(torch.ones(2, 4, dtype=dtype))).backward()
            optimizer.step()
        def forward(y):
            odd = (y - 100).log()  # fault: not-finite
            return (odd * 2).mean()
        def backward(y):
            root = (y * 0).sqrt()  # fault: not-finite
            return root.sum()
        def masked(y):
            scores = y.masked_fill(y < 100, float("-inf"))
            weights = scores.softmax(-1)  # fault: not-finite
            return weights.sum()
        def silent(y):
            big = (y + 400).pow(2)  # fault: float16-overflow
            return (y * big.mean().rsqrt()).sum()
        train(forward), train(backward), train(masked), train(silent, torch.half)
        shown = torch.zeros(2) / 0  # fault: not-finite
        print(shown + 1)
        result = torch.tensor([90.0]).exp()  # fault: not-finite
    """).assert_faults("--steps", 9)
    assert any("sqrt (backward)" in one["title"] for one in result.json["findings"])


def test_what_is_meant_or_dealt_with_is_no_fault(script):
    script("""
        net = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        optimizer = torch.optim.AdamW(net.parameters())
        x = torch.randn(2, 4, 8)
        y = net(x, nn.Transformer.generate_square_subsequent_mask(4))
        scores = (y @ y.mT + torch.ones(4, 4).tril().log()).mul_(2)
        inverse = 1 / torch.tensor([0.0, 2])
        inverse[inverse == float("inf")] = 0
        ratio = torch.where(x > 0, x.sqrt(), 0)
        labels = torch.tensor([1.0, float("nan")])
        (scores.softmax(-1)[..., 0].sum() * inverse.sum() * ratio.sum() * labels.nanmean()).backward()
        optimizer.step()
        h = torch.full((2, 2), 300.0).half()
        print((h * h).clamp(max=60000), torch.nan_to_num(h * h), labels, scores.log_softmax(-1).tolist())
        print((h + torch.tensor([0.0, 1]).half() * -1e9).softmax(-1, dtype=torch.float32))
        def mean_iou():
            import numpy
            return numpy.nanmean((torch.tensor([0.0, 1]) / torch.tensor([0.0, 1])).numpy())
        print(mean_iou(), torch.func.hessian(lambda x: x.sin().sum())(torch.ones(2)))
        for _ in range(20):
            nn.init.normal_(torch.empty(999).half()).sum().item()
    """).assert_faults()


def test_an_epsilon_that_vanishes(script):
    program = script("""
        for options in ({"eps": 1e-4}, {}):
            net = nn.Embedding(8, 4).half()
            optimizer = torch.optim.AdamW(net.parameters(), **options)
            first = net.weight.clone()
            for step in range(3):
                optimizer.zero_grad()
                optimizer.step(lambda: net(torch.tensor([1])).sum().backward())  # fault: epsilon-vanishes
            print(net.weight.dtype, net.weight.isfinite().all().item(), (net.weight != first).any().item())
        optimizer.load_state_dict(optimizer.state_dict())
    """)
    assert program.alone().stdout.splitlines() == ["torch.float16 True True", "torch.float16 False True"]
    assert "eps=1e-08" in program.assert_faults("--steps", 9).findings["epsilon-vanishes"]["cause"]
    assert program.run("--fix").err.splitlines() == ["torch.float16 True True"] * 2


def test_gradients_that_underflow_and_the_faults_around_a_scaler(script):
    script("""
        def train(dtype=torch.float32, scale=2.0**16, weight=1.0, unscale=True, root=False):
            net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(dtype)
            optimizer = torch.optim.SGD(net.parameters(), 0.01)
            scaler = torch.amp.GradScaler("cpu", scale, enabled=scale > 0)
            for step in range(2):
                with torch.autocast("cpu", torch.float16):
                    y = net(torch.randn(2, 4)).float()  # fault: gradients-underflow
                    y = (y * 0).sqrt() if root else y  # fault: not-finite
                optimizer.zero_grad()
                scaler.scale(y.mean() * weight).backward()
                if unscale:
                    scaler.unscale_(optimizer)  # fault: scaler-with-float16
                nn.utils.clip_grad_norm_(net.parameters(), 1.0).item()  # fault: clipped-while-scaled
                scaler.step(optimizer)
                scaler.update()
        train(scale=0, weight=1e-9), train(torch.half, 8.0), train(scale=512.0, unscale=False), train(root=True)
    """).assert_faults("--steps", 9)


def test_fix_scales_a_threshold_that_comes_before_unscaling(script):
    program = script("""
        weight = nn.Parameter(torch.zeros(1))
        optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.amp.GradScaler("cpu", 1024.0)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(5 * weight.sum()).backward()
            nn.utils.clip_grad_norm_([weight], 1.0)
            scaler.step(optimizer)
            scaler.update()
        print(round(weight.item(), 2))
    """)
    assert (program.alone().stdout.split(), program.run("--fix").err.split()) == (["-0.0"], ["-2.0"])


def test_a_scaler_excuses_only_its_own_optimizer(script):
    result = script("""
        first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1).half())
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(first.sum()).backward()
        scaler.step(torch.optim.SGD([first], 1.0))
        ((second * 1e-3).float() * 1e6).sum().backward()  # fault: float16-overflow
        torch.optim.SGD([second], 1.0).step()
        print(second.item())
    """).assert_faults()
    assert result.err.split() == ["1.0"]


HEALTHY = """
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 3)
        def forward(self, x):
            return self.head(checkpoint(self.layer, x, use_reentrant=False).mean(1))
    @torch.jit.script
    def scripted(x):
        with torch.autocast("cpu", enabled=False):
            return x.cumprod(0)
    @torch.compile(backend="eager")  # fault: not-examined
    def doubled(x):
        return 2 * x
    print(doubled(torch.ones(1)).item(), 0)
    net = Net()
    compiled = torch.compile(net.head, backend="eager")  # fault: not-examined
    optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler("cpu", 2.0**20)
    for x, y in DataLoader([(torch.randn(5, 8), number % 3) for number in range(40)], 4, shuffle=True):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(net(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        print(loss.item(), nn.utils.clip_grad_norm_(net.parameters(), 1.0).item(), scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    net.eval()
    with torch.no_grad():
        print(net.layer(x).tolist(), compiled(x).sum().item(), scripted(x).sum().item(), hasattr(compiled, "_orig_mod"))
    print(torch.jit.trace(net.head, x)(x).sum().item(), torch.jit.script(net.layer)(x).sum().item())
    print(torch.export.export(net.head, (x,)).module()(x).sum().item())
    print(torch.func.vmap(torch.func.grad(torch.sum))(x).sum().item())
    torch.set_default_device("cpu")
    print(torch.rand(1).item())
    torch.set_default_device(None)
"""


def test_a_healthy_program_is_left_as_it_is(script):
    program = script(HEALTHY)
    alone = program.alone()
    assert alone.returncode == 0, alone.stderr
    assert any(row.split()[1] in ("inf", "nan") for row in alone.stdout.splitlines()[:4]), "no step was skipped"
    assert program.assert_faults("--steps", 99).json["ended"] == "finished"
    fixed = program.run("--fix")
    assert (fixed.code, fixed.json["repairs"]) == (0, [])
    assert [row for row in fixed.err.splitlines() if row[:1] in "-[0123456789"] == alone.stdout.splitlines()


def test_nan_that_does_harm_without_being_printed(script):
    result = script("""
        net = nn.Linear(2, 2)
        net(torch.ones(2))
        net.weight.data -= torch.zeros(2) / 0  # fault: not-finite
        print(net.weight.isnan().sum())
        nn.BatchNorm1d(2).half()(torch.randn(8, 2).half() * 3000)  # fault: float16-overflow
        picture = (-torch.ones(4)).sqrt()  # fault: not-finite
        print(picture.clamp(0, 1).to(torch.uint8))
        scores = (-torch.ones(4)).log()  # fault: not-finite
        print((scores > 0.5).sum())
        loss = (torch.zeros(1, requires_grad=True) - 1).log().sum()  # fault: not-finite
        print("skipped" if not loss.isfinite() else "")
        hidden = torch.tensor([0.0, 1]) / 0  # fault: not-finite
        assert not hidden.isnan().any()  # fault: uncaught-error
    """).assert_faults()
    assert result.json["steps"] == 0


def test_nan_is_told_where_a_worker_made_it(script):
    script("""
        class Data(torch.utils.data.Dataset):
            __len__ = lambda _: 2
            def __getitem__(self, _):
                return torch.zeros(2) / torch.zeros(2)  # fault: not-finite
        if __name__ == "__main__":
            for x in torch.utils.data.DataLoader(Data(), num_workers=1):
                nn.Linear(2, 1)(x).sum().backward()
    """).assert_faults()


def test_an_optimizer_that_was_not_reached_is_named(script):
    result = script("""
        critic, generator = torch.optim.SGD([torch.ones(1)], 1), torch.optim.Adam([torch.ones(1)])
        for _ in range(5):
            critic.step()
        generator.step()
    """).run()
    assert "one more Adam" in result.findings["not-examined"]["cause"]
