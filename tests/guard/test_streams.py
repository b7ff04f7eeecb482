"""Collectives that return at once, as NCCL's do."""

import pytest
from support.guarded_jobs import JOB, PRELUDE

ON_NCCL = (
    PRELUDE.replace('"gloo"', '"nccl"')
    + JOB
    + """\
from support.gpu_like.nccl import Options
stream = torch.cuda.current_stream()
def run_ahead(*groups):
    for group in (None, *groups):
        dist.barrier(group)
    Options.runs_ahead = True
"""
)


@pytest.fixture
def streamed(guarded_like_gpu):
    return lambda source, **options: guarded_like_gpu(source, prelude=ON_NCCL, **options)


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.usefixtures("short_grace")
def test_a_rank_that_ran_ahead_of_one_that_left(streamed, hosts):
    source = """
    model = DDP(nn.Linear(4, 1))
    run_ahead()
    for step in range(8):
        if step == 5 and rank == 1:
            break
        model(torch.ones(4)).sum().backward()
    stream.synchronize()
    """
    streamed(source, hosts=hosts).assert_blames("split-branch", "if step == 5")


def test_two_groups_in_either_order_on_one_stream(streamed):
    outcome = streamed("""
    groups = dist.new_group(), dist.new_group()
    run_ahead(*groups)
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=groups[0])
        dist.all_reduce(torch.ones(2), group=groups[1])
    else:
        dist.all_reduce(torch.ones(2), group=groups[1])
        dist.all_reduce(torch.ones(1), group=groups[0])
    stream.synchronize()
    """)
    outcome.assert_blames("split-branch", "if rank == 0")


def test_a_mismatch_that_the_backend_would_not_notice(streamed):
    outcome = streamed("""
    run_ahead()
    for step in range(50):
        dist.all_reduce(torch.ones(3 + (step == 7) * rank))
    stream.synchronize()
    """)
    outcome.assert_blames("mismatched-payload", "all_reduce")


SYNCED = """
from torch.utils.checkpoint import checkpoint
class Synced(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient.clone())
        return gradient
def block(x):
    return x.tanh() if x.ndim else x
first, second = nn.Linear(4, 4), nn.Linear(4, 1)
"""


def test_the_graph_is_still_known_after_many_steps_with_branches_in_backward(streamed):
    source = """
for step in range(60):
    features, x = Synced.apply(first(torch.ones(4))), torch.ones(4, requires_grad=True)
    if step != 50 or rank == 0:
        x = x + features
    checkpoint(block, second(x), use_reentrant=False).sum().backward()
    dist.all_reduce(second.weight.grad[0, :2])
    if step == 45:
        assert len(job().backward._slots) <= 2
stream.synchronize()
"""
    outcome = streamed(SYNCED + source)
    outcome.assert_blames("skipped-backward", "if step != 50")


def test_a_gradient_bucket_is_traced_to_the_line_of_its_own_backward(streamed):
    outcome = streamed("""
    model = DDP(nn.Linear(4, 1))
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
    if rank == 0:
        model(torch.ones(4)).mean().backward()
    """)
    (waiting,) = [each for each in outcome.finding.details if "a gradient bucket of DDP" in each]
    assert waiting.endswith(f"train.py:{len(ON_NCCL.splitlines()) + 6}")


BATCHES = """
def exchange(*operations):
    for work in dist.batch_isend_irecv([dist.P2POp(each, torch.ones(4), 1 - rank) for each in operations]):
        work.wait()
dist.barrier()
"""


@pytest.mark.parametrize("order", ["dist.irecv, dist.isend", "dist.isend, dist.irecv"])
def test_a_deadlock_in_batches_is_proven(streamed, order):
    outcome = streamed(f"{BATCHES}for each in {order}:\n    exchange(each)\ntorch.ones(1).item()")
    outcome.assert_blames("circular-wait", "batch_isend_irecv")


def test_a_receive_and_a_send_in_one_batch_are_healthy(streamed):
    source = "time.sleep(rank)\nexchange(dist.irecv, dist.isend)\nstream.synchronize()"
    streamed(BATCHES + source).assert_clean()


def test_sends_that_are_buffered_may_come_first_on_both_ranks(streamed):
    source = "Options.buffers_sends = True\nexchange(dist.isend)\ntime.sleep(2.5)\nexchange(dist.irecv)"
    streamed(BATCHES + source).assert_clean()


def test_an_empty_collective_is_dropped(streamed):
    streamed("if rank:\n    dist.all_reduce(torch.ones(0))\ndist.all_reduce(torch.ones(1))").assert_clean()


CROSSED = """
side, loss = dist.new_group(backend="gloo"), torch.ones(1)
run_ahead()
if rank == 0:
    dist.all_reduce(torch.ones(1))
    {between}
    dist.barrier(side)
else:
    dist.barrier(side)
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("between", ["float(loss)", "if loss > 0: pass", "dist.barrier()"])
def test_a_host_that_waits_for_its_device_cannot_reach_another_group(streamed, between):
    outcome = streamed(CROSSED.format(between=between))
    outcome.assert_blames("split-branch", "if rank == 0")


def test_a_host_that_is_only_busy_may_yet_reach_another_group(streamed):
    streamed(CROSSED.format(between="time.sleep(2.5)  # loss.item()")).assert_clean()


def test_the_first_call_on_each_of_two_groups_in_either_order(streamed):
    outcome = streamed("""
    groups = dist.new_group(), dist.new_group()
    for group in groups[:: 1 if rank else -1]:
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
    """)
    assert outcome.finding.kind == "hang" and outcome.halted


def test_a_group_that_is_split_off_needs_the_ranks_that_are_not_in_it(streamed):
    outcome = streamed(
        """
    sys.modules["instep.torch_compat.c10d"].splits_for_new_groups = lambda: True
    if rank < 2:
        dist.new_group([0, 1])
        job().journal.wait_for_watcher(30)  # as NCCL's split does
    dist.barrier()
    torch.ones(1).item()
    """,
        world=3,
    )
    outcome.assert_blames("split-branch", "if rank < 2")


def test_a_rank_that_the_watchdog_ends_is_not_blamed_for_waiting(streamed):
    outcome = streamed("""
    from datetime import timedelta
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.barrier(group)
    if rank == 1:
        time.sleep(30)  # loading
    dist.all_reduce(loss := torch.ones(1), group=group)
    loss.item()
    """)
    assert outcome.statuses[0] == -6 and not outcome.report.findings
    assert "the cause is rank 1" in outcome.notices[0] and "# loading" in outcome.notices[0]
    assert "rank 0 was ended while it waited for rank 1" in outcome.report.not_checked[0].reason


def test_a_rank_that_ran_ahead_into_a_hang_may_finish_its_checkpoint(streamed, tmp_path):
    outcome = streamed("""
    run_ahead()
    if rank == 0:
        dist.all_reduce(torch.ones(1))
        for _ in range(30):
            time.sleep(0.05)
        open("checkpoint", "w").close()
    else:
        time.sleep(0.2)
        dist.all_reduce(torch.ones(2))
    stream.synchronize()
    """)
    assert outcome.halted and (tmp_path / "checkpoint").exists()


def test_symmetric_memory_is_reported_as_not_checked(streamed):
    outcome = streamed("""
    import contextlib
    from torch.distributed import _symmetric_memory
    with contextlib.suppress(Exception):  # there is none without a GPU
        _symmetric_memory.rendezvous(torch.ones(1), dist.group.WORLD)
    dist.barrier()
    """)
    assert "symmetric memory" in outcome.report.not_checked[0].reason


def test_a_host_far_ahead_of_a_slow_rank_is_healthy(streamed):
    source = """
    groups = dist.new_group(), dist.new_group()
    run_ahead(*groups)
    for step in range(600):
        if rank == 1 and step in (0, 300):
            time.sleep(0.7)
        dist.all_reduce(torch.ones(2), group=groups[step % 2])
    stream.synchronize()
    """
    streamed(source).assert_clean()
