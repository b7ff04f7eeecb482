import textwrap

import pytest


def loop(before="", after="", setup="", steps=12, width=4):
    return f"""
model = DDP(nn.Sequential(*(nn.Linear({width}, {width}) for _ in range(12))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
{setup}
for step in range({steps}):
    optimizer.zero_grad()
    model(torch.ones({width}) * rank).sum().backward()
{textwrap.indent(before, "    ")}
    optimizer.step()
{textwrap.indent(after, "    ")}
"""


SCALED = "for p in model.parameters():\n    p.grad.div_(1 + (step > 4) * (rank == 2))"
ONCE = "if rank == 2 and step == 4:\n    "
FAULTS = {
    "gradients-differ": ("p.grad.div_", loop(before=SCALED)),
    "hyperparameters-differ": ('["lr"]', loop(after=ONCE + 'optimizer.param_groups[0]["lr"] /= 2')),
    "weights-changed": ("p.data.mul_", loop(after=ONCE + "for p in model.parameters(): p.data.mul_(0.5)")),
    "skipped-step": ("if rank == 2", loop(before="if rank == 2 and step == 5:\n    continue")),
    "optimizer-state-differs": (
        "load_state_dict",
        loop(setup="saved = optimizer.state_dict()", after=ONCE + "optimizer.load_state_dict(saved)"),
    ),
}


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("slug", FAULTS)
def test_names_the_stage_and_the_line(guarded, slug, hosts):
    text, source = FAULTS[slug]
    outcome = guarded(source, world=3, hosts=hosts)
    outcome.assert_blames(slug, text)
    assert outcome.finding.ranks == [2] and outcome.finding.step == 5
    assert outcome.statuses == [0, 0, 0] and not outcome.halted


def test_one_ulp_in_a_large_model_is_seen(guarded):
    nudge = "if rank and step == 5:\n    model.module[7].weight.data.view(torch.int32)[100, 3] += 1"
    outcome = guarded(loop(after=nudge, width=128, steps=80).replace("lr=0.01", "lr=0.0"))
    assert "`7.weight`" in outcome.finding.message


def test_a_network_that_is_reduced_by_hand_and_frozen_before_its_step(guarded):
    outcome = guarded("""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        model.requires_grad_(True)(torch.ones(4) * rank).square().backward()
        model.requires_grad_(False)
        dist.all_reduce(model.bias.grad)
        optimizer.step()
    """)
    assert outcome.finding.kind == "drift" and "weight" in outcome.finding.message


def test_the_job_can_be_stopped_at_once(guarded):
    outcome = guarded(loop(before=SCALED, after="time.sleep(0.01)", steps=5000), world=3, stop_on_drift=True)
    assert outcome.halted and outcome.finding.kind == "drift"


@pytest.mark.parametrize("slug", FAULTS)
@pytest.mark.parametrize("freed", [False, True], ids=["kept", "freed before the end"])
def test_drift_in_the_last_step_is_seen(guarded, slug, freed):
    text, source = FAULTS[slug]
    source = source.replace("range(12):", "range(5):" if slug == "weights-changed" else "range(6):")
    guarded(source + "del model, optimizer" * freed, world=3).assert_blames(slug, text)


def test_a_write_to_one_tensor_is_named_however_late_its_slice_comes_up(guarded):
    after = """\
if rank == 1 and step == 70:
    model.module[3].weight.data.mul_(2)
if rank == 0:
    shadow.weight.data.lerp_(model.module[0].weight.data, 0.1)"""
    outcome = guarded(loop(setup="shadow = nn.Linear(4, 4)", after=after, steps=150).replace("lr=0.01", "lr=1e-5"))
    outcome.assert_blames("weights-changed", "mul_(2)")
    assert "`3.weight`" in outcome.finding.message


def test_one_gradient_that_is_no_longer_reduced_is_not_taken_for_local_sgd(guarded):
    outcome = guarded("""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in range(160):
        optimizer.zero_grad()
        model(torch.ones(4) * rank).sum().backward()
        reduced = [each.grad for each in model.parameters()][: 24 if step < 70 else 22]
        dist.all_reduce_coalesced(reduced)
        optimizer.step()
    """)
    assert outcome.finding.kind == "drift" and "`11.weight`" in outcome.finding.message


CODEBOOK = """
class Net(nn.Sequential):
    def forward(self, x):
        self.codebook.data.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.codebook)
model = Net(nn.Linear(4, 4), nn.BatchNorm1d(4))
model.register_buffer("codebook", torch.zeros(4))
model = DDP(model, broadcast_buffers={broadcast})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    model(torch.randn(3, 4) + rank).square().sum().backward()
    optimizer.step()
"""


def test_a_learned_buffer_is_compared_and_running_statistics_are_not(guarded):
    outcome = guarded(CODEBOOK.format(broadcast=False))
    outcome.assert_blames("buffers-differ", "lerp_")
    assert "`codebook`" in outcome.finding.message and "running" not in str(outcome.finding)


def test_buffers_that_ddp_broadcasts_are_no_drift(guarded):
    outcome = guarded(CODEBOOK.format(broadcast=True))
    outcome.assert_clean()
    assert outcome.report.examined["drift"] == "2 ranks, 7 weight comparisons, the last complete"


def test_models_that_were_never_meant_to_be_equal_are_not_passed(guarded):
    outcome = guarded("""
    torch.manual_seed(rank)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    """)
    outcome.assert_clean()
    assert "drift" not in outcome.report.passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", ["model.module[7].weight.data.mul_(2)", "list(map(torch.Tensor.neg_, [model.module[7].weight.data]))"]
)
def test_the_text_of_a_write_after_training_decides_nothing(guarded, write):
    outcome = guarded(loop(steps=70).replace("lr=0.01", "lr=1e-4") + f"if rank == 0:\n    {write}")
    assert outcome.finding.severity == "warning", outcome


TRAINS = """
optimizer = torch.optim.SGD([*net.parameters()], lr=0.01)
for step in range(4):
    net(torch.ones(4) * (rank + 1)).sum().backward()  # calls
    optimizer.step()
"""
OUTSIDE_DDP = {
    "only a container is wrapped": ("bypassed-wrapper", "# calls", """
def adapt(block, x):
    return block.adapter(x)
class Block(nn.Module):
    def forward(self, x):
        return x + adapt(self, x)
net = nn.Sequential(Block())
net[0].adapter = nn.Linear(4, 4)
wrapped = DDP(nn.ModuleList([net[0].adapter]))
"""),
    "a module that holds the wrapper goes past it": ("bypassed-wrapper", "self.inner.module(x)", """
class Outer(nn.Module):
    def forward(self, x):
        return self.inner.module(x)
net = Outer()
net.inner = DDP(nn.Linear(4, 4))
"""),
    "a model is wrapped in part": ("unowned-parameter", "self.scale =", """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = DDP(nn.Linear(4, 4))
        self.scale = nn.Parameter(torch.ones(()))
    def forward(self, x):
        return self.tower(x) * self.scale
net = Scaled()
"""),
    "a runner builds the modules": ("unowned-parameter", "self.head =", """
class Head(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 1))
class Runner:
    def __init__(self):
        self.body = DDP(nn.Linear(4, 4))
        self.head = Head()
net = nn.Sequential(*vars(Runner()).values())
"""),
    "a module steps in its forward": ("unowned-parameter", "self.optimizer.step()", """
class Codes(nn.Module):
    def forward(self, x):
        (self.codes[0] - x.detach()).square().sum().backward()
        self.optimizer.step()
        return x
net, codes = nn.Sequential(DDP(nn.Linear(4, 4)), Codes()), nn.ParameterList([torch.zeros(4)])
vars(net[1]).update(codes=codes, optimizer=torch.optim.SGD(codes.parameters(), lr=0.1))
"""),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTSIDE_DDP)
def test_names_the_line_that_leaves_a_parameter_outside_ddp(guarded, name):
    slug, text, source = OUTSIDE_DDP[name]
    guarded(source + TRAINS).assert_blames(slug, text)
