"""Read-only mounts, for a host that has neither Landlock nor an overlay over its file systems."""

import ctypes
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from support.sandboxing import driving, launch, state_of

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize("unprivileged", [False, True])
def test_without_a_gate_python_writes_and_nothing_else_can(tmp_path, unprivileged):
    (tmp_path / "model.pt").write_text("precious")

    def work():
        torch.save(torch.ones(1).share_memory_(), "model.pt")
        with multiprocessing.Lock():
            refused = [os.system(f"{line} 2>/dev/null") != 0 for line in ("rm model.pt", "rm /dev/shm/staged")]
        refused += [ctypes.CDLL(None).open(path, os.O_WRONLY) == -1 for path in (b"model.pt", b"/dev/shm/staged")]
        return torch.load("model.pt").item(), Path("/dev/shm/staged").read_text(), refused

    def test():
        Path("/dev/shm/staged").write_text("rows")
        before = state_of(tmp_path)
        assert launch(work, methods=["read-only-without-gate"]) == (1, "rows", [True] * 4)
        assert state_of(tmp_path) == before and os.listdir("/dev/shm") == ["staged"]

    driving(test, tmp_path, unprivileged, memory_at=["/dev/shm"])


def test_a_link_in_the_temporary_folder_leads_to_no_real_file(tmp_path):
    (tmp_path / "model.pt").write_text("precious")

    def work():
        os.symlink(tmp_path, link := Path(tempfile.gettempdir(), "link"))
        subprocess.run(["sh", "-ec", 'echo new > "$0/model.pt"; mv "$0/model.pt" moved.pt', link], check=True)
        return Path("moved.pt").read_text()

    def test():
        before = state_of(tmp_path)
        assert launch(work, methods=["read-only"]) == "new\n" and state_of(tmp_path) == before

    driving(test, tmp_path)
