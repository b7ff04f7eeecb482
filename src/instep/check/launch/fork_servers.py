"""The two warm parents. Forks share their parent's hash seed, so ranks and runs take theirs from each in turn."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from instep.check.job import CannotCheck
from instep.guard.launcher.processes import kill_tree

# Every launch computes on one thread: the number of threads changes the bits, and forking needs it.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Variables that are read when Python or torch is loaded, by how their names begin.
_READ_AT_START = ("PYTHONHASHSEED", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "LD_", "TORCHDYNAMO_", "TORCH_COMPILE", "ATEN_")


class Parents:
    def __init__(
        self, scratch: Path, statements: Sequence[str], variables: Mapping[str, str], holds: Sequence[int] = ()
    ) -> None:
        """`holds` are descriptors that the parents keep open for as long as they live."""
        self._holds = holds
        self.controls: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log = scratch / "parents.log"
        self._own = {name: str(scratch / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "MPLCONFIGDIR", "TMPDIR")}
        self._own |= ONE_THREAD
        Path(self._own["TMPDIR"]).mkdir(exist_ok=True)
        # Each rank applies the job's PYTHONPATH itself, in its own working folder.
        self._variables = {**os.environ, **variables, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        given = self._variables.get("PYTHONHASHSEED", "")
        for seed in [given] if given.isdigit() else ["1", "2"]:
            self._start(scratch, statements, {**self._variables, **self._own, "PYTHONHASHSEED": seed})

    def go_on(self, statements: Sequence[str], variables: Mapping[str, str]) -> bool:
        """Have parents that have forked nothing yet import more, under these variables. If they cannot, they end."""
        changed = {name: value for name, value in variables.items() if self._variables.get(name) != value}
        if any(name.startswith(_READ_AT_START) for name in changed):
            self.close()
            return False
        changed.pop("PYTHONPATH", None)
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError):  # the first launch tells why
                process.stdin.write(json.dumps([statements, changed | self._own]).encode() + b"\n")
                process.stdin.flush()
        return True

    def _start(self, scratch: Path, statements: Sequence[str], variables: dict[str, str]) -> None:
        near, far = socket.socketpair(type=socket.SOCK_DGRAM)
        self.controls.append(near)
        command = [sys.executable, "-BPu", "-m", "instep.check.launch.fork_server", str(far.fileno()), str(scratch)]
        with far, open(self._log, "ab") as log:
            process = subprocess.Popen(
                [*command, *statements],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[far.fileno(), *self._holds],
                start_new_session=True,  # Ctrl-C is for the driver, which cleans up
            )
        self._processes.append(process)

    def failure(self) -> CannotCheck:
        log = self._log.read_text(errors="replace").strip()
        return CannotCheck(f"torch could not be loaded:\n{log[-2000:]}")

    def close(self) -> None:
        for process, control in zip(self._processes, self.controls, strict=True):
            control.close()
            kill_tree(process.pid)
        for process in self._processes:
            process.communicate()
        self._processes, self.controls = [], []
