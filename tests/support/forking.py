"""Runs a function in forks of this process."""

import os
import pickle
import signal
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack


def forked(work, count=1, seconds=240, may_exit=False, at_exit=lambda: None):
    """The result of each fork, which finds its number in RANK. With `may_exit`, one that ends early gives None."""
    with ExitStack() as stack:
        # These are already open, so no sandbox can hide them.
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        _wait([_fork(work, rank, file, at_exit) for rank, file in enumerate(files)], seconds)
        outcomes = [_read(file) or (None, None if may_exit else "it ended without a result") for file in files]
    failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(outcomes) if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]


def _fork(work, rank, file, at_exit):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if child := os.fork():
            return child
    try:
        os.environ["RANK"] = str(rank)
        file.write(pickle.dumps((work(), None)))
    except BaseException:
        file.write(pickle.dumps((None, traceback.format_exc())))
    finally:
        try:
            file.flush()
            at_exit()
        finally:
            os._exit(0)


def _read(file):
    file.seek(0)
    return (content := file.read()) and pickle.loads(content)


def _wait(children, seconds):
    deadline = time.monotonic() + seconds
    try:
        while children := [child for child in children if not os.waitpid(child, os.WNOHANG)[0]]:
            assert time.monotonic() < deadline, "the ranks hung"
            time.sleep(0.002)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
