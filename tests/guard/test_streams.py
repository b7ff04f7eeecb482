"""Collectives that return at once, as NCCL's do."""

import pytest
from guarded_jobs import PRELUDE

ON_NCCL = (
    PRELUDE.replace('"gloo"', '"nccl"')
    + """\
from gpu_like.nccl import Options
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


def test_backward_on_a_thread_of_its_own(streamed):
    outcome = streamed("""
    from concurrent.futures import ThreadPoolExecutor
    class Synced(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        @staticmethod
        def backward(ctx, gradient):
            dist.all_reduce(gradient.clone())
            return gradient
    first, second = nn.Linear(4, 4), nn.Linear(4, 1)
    run_ahead()
    for step in range(6):
        features, x = Synced.apply(first(torch.ones(4))), torch.ones(4)
        if step != 3 or rank == 0:
            x = x + features
        ThreadPoolExecutor(1).submit(second(x).sum().backward).result()
        dist.all_reduce(second.weight.grad[0, :2])
    stream.synchronize()
    """)
    outcome.assert_blames("skipped-backward", "if step != 3")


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
