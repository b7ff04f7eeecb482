"""Runs a function on real gloo ranks, forked from this process so that none has to import torch again."""

import os
import tempfile
import threading

import torch
import torch._dynamo  # every optimizer imports it, which takes seconds
import torch.distributed as dist
from support.forking import forked


def join_group(store, rank, count):
    dist.init_process_group("gloo", store, rank=rank, world_size=count)


def on_ranks(count, function, *arguments, join=True, seconds=240):
    """Each rank's result, or None from one that called os._exit. With `join=False` no process group is started."""

    def work():
        rank = int(os.environ["RANK"])
        torch.set_num_threads(1)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        if join:
            join_group(f"file://{folder}/store", rank, count)
            dist.barrier()  # or a rank that ends at once breaks a connection that its peer is still making
        return function(*arguments)

    with tempfile.TemporaryDirectory() as folder:
        return forked(work, count, seconds, may_exit=True, at_exit=_finish_sending_failures)


def agreed(count, function, *arguments, **options):
    """The result, which must be equal on all ranks."""
    first, *others = on_ranks(count, function, *arguments, **options)
    assert first is not None and all(other == first for other in others), (first, others)
    return first


def _finish_sending_failures():
    """A real process waits for these threads in an exit hook."""
    for thread in [each for each in threading.enumerate() if "_send_failure" in each.name]:
        thread.join(5)
