"""Starts the real commands, and checks that they leave nothing behind."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
from support import gpu_like

from instep.guard.launcher import processes

INSTEP = [sys.executable, "-m", "instep"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TWO = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Launch:
    """A command whose descendants are known by a variable that they inherit."""

    def __init__(self, folder, *words, **variables):
        self.folder, self._tag = folder, uuid.uuid4().hex
        if gpu_like.is_on():
            variables = gpu_like.environment() | variables
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "LAUNCH": self._tag} | variables
        self._files = folder / f"{self._tag}.out", folder / f"{self._tag}.err"
        with open(self._files[0], "w") as out, open(self._files[1], "w") as err:
            self.process = subprocess.Popen(
                [*map(str, words)], cwd=folder, env=environment, stdout=out, stderr=err, start_new_session=True
            )

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] if process.environ().get("LAUNCH") == self._tag else []
        return found

    def wait(self, status, seconds=280):
        try:
            assert self.process.wait(seconds) == status, self.out + self.err
            until(lambda: not self.processes(), 30)
        finally:
            self.kill()
        return self

    def kill(self):
        processes.kill(self.processes())
        self.process.wait()
