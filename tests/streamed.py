"""A backend that behaves as NCCL does, on a CPU: a call returns at once, and the host blocks later if at all.

Calls queue on one stream. As on NCCL they are matched by their order alone. Once `run_ahead` is called no values are
exchanged any more, but for integers, which DDP reads back at once.
"""

import queue
import threading

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


class Stream:
    def __init__(self):
        self.runs_ahead = False
        self._tasks = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        for task in iter(self._tasks.get, None):
            task()

    def put(self, task):
        self._tasks.put(task)

    @property
    def synchronize(self):
        """A function in C, so that the caller's frame is on top as it blocks, as with `.item()`."""
        done = threading.Lock()
        done.acquire()
        self.put(done.release)
        return done.acquire


def _finished(tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future).boxed()


def _queue(group, tensors, exchange):
    backend = dist.ProcessGroup.unbox(group)._get_backend(torch.device("cpu"))
    if stream.runs_ahead and tensors[0].is_floating_point():
        stream.put(lambda: backend.barrier().wait())
    else:
        stream.put(lambda: exchange(backend).wait())
        stream.synchronize()
    return _finished(tensors)


def _all_reduce(tensors, group, *_):
    return tensors, _queue(group, tensors, lambda backend: backend.allreduce(tensors))


def _broadcast(tensors, group, root, *_):
    return tensors, _queue(group, tensors, lambda backend: backend.broadcast(tensors[0], root))


def run_ahead():
    stream.runs_ahead = True


stream = Stream()
dist.Backend.register_backend("streamed", dist.ProcessGroupGloo, devices=["cpu"])
library = torch.library.Library("c10d", "IMPL")
library.impl("allreduce_", _all_reduce, "CPU")
library.impl("broadcast_", _broadcast, "CPU")
