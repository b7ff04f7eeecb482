"""Ending the processes that instep started."""

import signal
from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """SIGKILL a process and all below it. SIGTERM would have scripts save checkpoints of a state known to be bad."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        kill([root, *root.children(recursive=True)])


def kill(processes: list[psutil.Process]) -> None:
    # Multiprocessing's resource tracker removes the job's semaphores and shared memory, and then ends by itself.
    targets = [process for process in processes if not _is_resource_tracker(process)]
    # All stop before any dies, so that none lives to complain of a lost peer.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in targets:
            with suppress(psutil.Error):
                process.send_signal(number)


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    return False
