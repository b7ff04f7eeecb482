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
