"""The two ways in which `instep run` starts a job: as torchrun, or as any command."""

import argparse
import logging
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

from instep.guard.launcher import processes
from instep.torch_compat import patch

_ENDING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_WAKE = signal.SIGURG  # ignored by default, and used by no scheduler
_SIGNAL_SPREAD_SECONDS = 0.1  # for a scheduler to signal the rest of a step, one process after another
_TASK_VARIABLES = {"RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}  # other launchers hold the other ranks


class JobLauncher:
    """`on_signal` is called when the job is told to end, and `on_end` when its processes have."""

    def __init__(self, on_signal: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._on_signal, self._on_end = on_signal, on_end
        self._bystanders = set(psutil.Process().children())
        self._halted = self._is_torchrun = False

    def torchrun(self, options: argparse.Namespace) -> int:
        """Be torchrun, in this process: signals, logs, restarts and errors are then its own."""
        from instep.torch_compat import elastic

        signal.signal(_WAKE, self._on_wake)
        patch.wrap(*elastic.AGENT_SEAM, self._around_agent)
        try:
            elastic.run(options)
        except BaseException:
            if not self._halted:
                raise
        return 0

    def _around_agent(self, original: Callable[..., Any], agent: Any, *args: Any, **kwargs: Any) -> Any:
        patch.wrap(agent, "_shutdown", self._around_shutdown)
        self._is_torchrun = True
        try:
            return original(agent, *args, **kwargs)
        finally:
            self._is_torchrun = False
            self._on_end()

    def _around_shutdown(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if (args or "death_sig" in kwargs) and not self._halted:
            self._on_signal()
        original(*args, **kwargs)

    def command(self, words: Sequence[str]) -> int:
        """Run a command, pass signals on to it, and return its status; negative if a signal ended it."""
        group_signals, child = _GroupSignals(), subprocess.Popen(words, close_fds=False)

        def forward(number: int, _: object) -> None:
            if number in _ENDING:
                self._on_signal()
            if not group_signals.reached(child, number):
                child.send_signal(number)

        for number in (*_ENDING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, forward)
        # The watcher may import torch for its store client, which would add its own stack trace when the job ends.
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        if _TASK_VARIABLES & os.environ.keys():
            import_module("torch.distributed")  # now, while the rank does the same
        status = child.wait()
        group_signals.close()
        self._on_end()
        return status

    def halt(self, ranks: Sequence[psutil.Process]) -> None:
        """End the job from another thread, with no restart. Ranks may have outlived the command that started them."""
        self._halted = True
        logging.disable()
        targets = {*psutil.Process().children(recursive=True), *ranks} - self._bystanders
        for rank in ranks:
            with suppress(psutil.Error):
                targets.update(rank.children(recursive=True))
        processes.kill(list(targets))
        os.kill(os.getpid(), _WAKE)

    def _on_wake(self, *_: object) -> None:
        """Wherever torchrun is, it gives up as on a signal, and so does not restart the workers."""
        from instep.torch_compat import elastic

        if self._halted and self._is_torchrun:
            self._is_torchrun = False
            raise elastic.SignalException("instep ended the job", signal.SIGKILL)


class _GroupSignals:
    """Tells whether a signal was sent to all of the job's processes, as by a terminal or by some Slurm sites.

    The command must not get it twice, or a handler that saves and requeues would run twice. An idle child shows it.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._idle = subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; exec cat"], stdin=subprocess.PIPE)

    def reached(self, child: subprocess.Popen[bytes], number: int) -> bool:
        idle = self._idle
        with suppress(subprocess.TimeoutExpired, ProcessLookupError):
            status = idle.wait(_SIGNAL_SPREAD_SECONDS)
            self.close()
            self._start()
            return status == -number and os.getpgid(child.pid) == os.getpgrp()
        return False

    def close(self) -> None:
        self._idle.kill()
        self._idle.communicate()
