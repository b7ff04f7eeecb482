"""examples/language_model.py, as its docstring says to use it."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from support.forked_ranks import on_ranks

import instep
from instep.guard.launcher import processes

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model.py"
SHORT = ("--steps", "12", "--every", "2", "--device", "cpu")
LOCAL = ["--standalone", "--local-addr", "127.0.0.1"]


def forked(ranks, *arguments):
    def work():
        sys.argv = [str(EXAMPLE), *map(str, arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return output.getvalue()

    first, *others = on_ranks(ranks, work)
    assert not any(others)
    return first


@cache
def expected():
    return forked(1, *SHORT)


def held_out_loss(output):
    return float(re.search(r"held-out loss (\S+)", output)[1])


@pytest.mark.parametrize("ranks", [2, 3])
def test_it_prints_the_same_on_any_number_of_ranks(ranks):
    assert forked(ranks, *SHORT) == expected() and re.search(r"fingerprint \w{16}\n$", expected())
    assert held_out_loss(expected()) < 4  # chance is 5.5


def test_killed_under_torchrun_it_goes_on_under_python(tmp_path):
    script = [EXAMPLE, *SHORT, "--checkpoint", tmp_path / "state.pt"]
    command = [sys.executable, "-m", "torch.distributed.run", *LOCAL, "--nproc-per-node=2", *script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as job:
        try:
            assert any(line.startswith(b"step 2:") for line in job.stdout)  # some versions of gloo print first
        finally:
            processes.kill_tree(job.pid)
    done = subprocess.run([sys.executable, *script], capture_output=True, text=True, timeout=120)
    _, rest = re.split(r"resumed after step \d+\n", done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert "fingerprint" in rest and expected().endswith(rest)


def test_a_text_as_windows_saves_it_gives_the_same(tmp_path):
    text = "".join(f"Café number {number} has {number**2} chairs.\n" for number in range(80))
    (tmp_path / "plain.txt").write_text(text, "utf-8")
    (tmp_path / "my téxt.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert len({forked(1, "--steps", 2, "--device", "cpu", "--text", path) for path in tmp_path.iterdir()}) == 1


@pytest.mark.slow
def test_it_learns_more_than_how_common_each_letter_is():
    assert held_out_loss(forked(2, "--device", "cpu")) < 2.5  # letter frequencies alone give about 3.2


def test_check_finds_nothing_wrong():
    report = instep.check(EXAMPLE, "--steps", 6)
    assert report.ok and not report.errors, (report.findings, report.not_checked)


@pytest.mark.slow
def test_run_finds_nothing_wrong_and_changes_no_bit(tmp_path):
    command = [sys.executable, "-m", "instep", "run", *LOCAL, "--nproc-per-node=3", EXAMPLE, *SHORT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.endswith(expected()) and "instep:" not in done.stderr
