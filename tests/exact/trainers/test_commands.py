"""`instep check` and `instep run` find nothing in jobs under `make_exact`, and the example prints one fingerprint."""

import contextlib
import io
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support.launching import INSTEP, Launch
from support.trainer_ranks import OFFLINE, each_rank

import instep

pytestmark = pytest.mark.slow
SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.py"))
EXAMPLE = Path(__file__).parents[3] / "examples" / "fine_tune.py"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_check_finds_nothing(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = instep.check(shutil.copy(script, tmp_path))
    assert report.ok and not report.errors and not report.warnings, (report.findings, report.not_checked)
    assert {each.slug for each in report.findings} <= {"save-not-atomic", "cuda-kernels"}  # of the frameworks' own
    assert "scaling" in report.passed


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_run_finds_nothing(script, tmp_path):
    command = [*INSTEP, "run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node=2"]
    launch = Launch(tmp_path, *command, shutil.copy(script, tmp_path)).wait(0)
    first, second = re.findall(r"fingerprint (\w{16})", launch.out)
    assert first == second and "instep:" not in launch.err


@pytest.mark.ci
def test_the_example_prints_one_fingerprint_also_after_a_resume(tmp_path):
    from support import huggingface_jobs

    def save():
        instep.seed(0)
        huggingface_jobs.gpt().save_pretrained(tmp_path / "model")
        huggingface_jobs.tokenizer(["the", "a", "of", "is", "to"]).save_pretrained(tmp_path / "model")

    def run(*arguments):
        sys.argv = [str(each) for each in (EXAMPLE, "--model", tmp_path / "model", "--steps", 7, *arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return output.getvalue()

    each_rank(1, save)
    alone = each_rank(1, run)[0].splitlines()[-1]
    assert re.fullmatch(r"held-out loss \S+, fingerprint \w{16}", alone)
    assert each_rank(3, run, "--output", tmp_path / "out")[0].splitlines()[-1] == alone
    shutil.rmtree(tmp_path / "out" / "checkpoint-7")
    resumed = each_rank(2, run, "--output", tmp_path / "out")[0]
    assert resumed.count("'loss'") == 2 and resumed.splitlines()[-1] == alone
