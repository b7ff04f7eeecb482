"""Runs a function on real gloo ranks, forked from this process so that none has to import torch again."""

import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, which takes seconds
import torch.distributed as dist


def on_ranks(count, function, *arguments, join=True, seconds=120):
    """Each rank's result, or None from one that called os._exit. With `join=False` no process group is started."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        children = [_fork(folder, rank, count, join, lambda: function(*arguments)) for rank in range(count)]
        _wait(children, seconds)
        files = [folder / str(rank) for rank in range(count)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, None) for file in files]
    failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(outcomes) if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]


def agreed(count, function, *arguments, **options):
    """The result, which must be equal on all ranks."""
    first, *others = on_ranks(count, function, *arguments, **options)
    assert first is not None and all(other == first for other in others), (first, others)
    return first


def _fork(folder, rank, count, join, work):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        return child
    try:
        torch.set_num_threads(1)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        if join:
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=count)
            dist.barrier()  # or a rank that ends at once breaks a connection that its peer is still making
        (folder / str(rank)).write_bytes(pickle.dumps((work(), None)))
    except BaseException:
        (folder / str(rank)).write_bytes(pickle.dumps((None, traceback.format_exc())))
    finally:
        # A real process waits for these in an exit hook.
        for thread in [each for each in threading.enumerate() if "_send_failure" in each.name]:
            thread.join(5)
        os._exit(0)


def _wait(children, seconds):
    deadline = time.monotonic() + seconds
    try:
        while children := [child for child in children if not os.waitpid(child, os.WNOHANG)[0]]:
            assert time.monotonic() < deadline, "the ranks hung"
            time.sleep(0.01)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
