"""Has multiprocessing's "spawn" take its new interpreters from the warm parents."""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import util
from typing import Any

from instep.check.launch import fork_requests
from instep.check.probes import journal
from instep.torch_compat import patch

_CHILD_FLAG = "--multiprocessing-fork"


def install(parents: list[int]) -> None:
    for descriptor in parents:
        os.set_inheritable(descriptor, False)
    patch.wrap(util, "spawnv_passfds", partial(_spawn, parents))


def _spawn(parents: list[int], original: Callable[..., int], path: Any, args: list[Any], passed: Sequence[int]) -> int:
    """The caller must be able to wait for its child, so it gets one that stands in for the real process."""
    if args[-1] != _CHILD_FLAG or len(passed) + len(parents) + 4 > fork_requests.MOST_DESCRIPTORS:
        return original(path, args, passed)
    lineage = journal.lineage.next_child()
    # The script may fix the hash seed of its children, which it cannot do for itself.
    parent = 0 if "PYTHONHASHSEED" in os.environ else int(lineage.rpartition("/")[2]) % len(parents)
    if stand_in := journal.lineage.fork_aside():
        return stand_in
    status = 1
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        wanted = fork_requests.request("command", args[-2:], os.environ, lineage)
        wanted.parents = parents
        child = fork_requests.Fork(parents[parent], wanted, {each: each for each in (0, 1, 2, *parents, *passed)})
        os.closerange(3, child.line.fileno())
        os.closerange(child.line.fileno() + 1, 4096)
        status = child.poll(None) or 0
        if status < 0:
            os.kill(os.getpid(), -status)
    finally:
        os._exit(abs(status))
