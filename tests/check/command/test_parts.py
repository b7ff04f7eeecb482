"""The decisions about a launch command that need no process."""

import math
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.check import driver
from instep.check.command import programs, reports, words
from instep.check.command.reports import Checked
from instep.check.command.requests import Launcher, Program
from instep.check.launch import environments
from instep.report import NotChecked, Report

pytestmark = pytest.mark.quick

KINDS = [*driver.GUARDED, *driver.QUESTIONS]
FILES = {
    "train.py": "",
    "train": "import torch",
    "run.sh": "true",
    "run": "#!/bin/sh\ntrue",
    "job.txt": "#!/bin/bash\n#SBATCH -N 2\nsrun true",
}


@pytest.mark.parametrize(
    ("typed", "started"),
    [
        (["train.py"], None),
        (["train"], None),
        (["missing.py"], None),
        (["run.sh", "x"], ["bash", "run.sh", "x"]),
        (["./run"], ["bash", "./run"]),
        (["job.txt"], ["sbatch", "job.txt"]),
        (["bash", "job.txt", "x"], ["sbatch", "job.txt", "x"]),
        (["A=1", "torchrun"], ["env", "A=1", "torchrun"]),
        (["cd a && python train.py"], ["bash", "-c", "cd a && python train.py"]),
        (["srun", "python", "train.py"], ["srun", "python", "train.py"]),
    ],
)
def test_a_script_or_a_command(tmp_path, monkeypatch, typed, started):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    assert (words.executable(typed) if words.is_command(typed[0]) else None) == started


def test_slurms_options_end_where_the_program_begins():
    typed = [
        "-N2",
        "-l",
        "--ntasks-per-node",
        "4",
        "--kill-on-bad-exit",
        "--gres=gpu:h100:4",
        "-w",
        "a",
        "python",
        "-n",
    ]
    options, rest = programs.slurm_options(typed)
    variables = programs.batch_variables(options, devices=2)
    assert rest == ["python", "-n"] and variables["SLURM_SUBMIT_DIR"] == os.getcwd()
    assert [variables[f"SLURM_{name}"] for name in ("NNODES", "NTASKS", "GPUS_ON_NODE")] == ["2", "8", "4"]


@given(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=5, max_size=5), st.integers(1, 8))
def test_accelerates_sizes_multiply_to_the_world_size(sizes, world_size):
    asked = dict(zip(environments._DIMENSIONS, sizes, strict=True))
    variables = environments.for_ranks(world_size, [], {name: str(size) for name, size in asked.items()})[0]
    fitted = [int(variables[name]) for name in asked]
    assert math.prod(fitted) == world_size or math.prod(sizes) == 1
    assert all(size % each == 0 for size, each in zip(sizes[:3], fitted, strict=False))


def step(program="train.py", began=1, nodes=1, **environment):
    launcher = Launcher("torchrun", 8, nodes)
    return Program(
        began=began, program=program, module=False, arguments=(), environment=environment, folder="/", launcher=launcher
    )


def checked(program="train.py", **outcome):
    report = Report(**{"examined": dict.fromkeys(KINDS, "2 ranks"), **outcome})
    return Checked(step=step(program), report=report, nproc=2, ended=10)


def test_a_question_passes_only_if_it_does_for_every_job():
    second = checked("second.py", not_checked=[NotChecked("data", "why")], not_applicable={"drift": "sharded"})
    report = reports.merged(Report(), [checked(), second], [], None, frozenset({"rng"}))
    assert set(KINDS) - set(report.passed) == {"data", "rng"} and report.examined["drift"] == "train.py: 2 ranks"
    assert report.not_checked[0] == NotChecked("data", "second.py: why") and report.exit_status == 3


@pytest.mark.parametrize("jobs", [[], [checked()]])
def test_nothing_passes_if_the_command_was_not_followed_to_its_end(jobs):
    report = reports.merged(Report(), jobs, [], "it was stopped", frozenset())
    assert not report.passed and not report.not_applicable and report.exit_status == 3


def test_another_rank_is_no_second_job_but_a_later_run_is():
    job = checked()
    assert job.includes(step(began=2, RANK="1")) and not job.includes(step("other.py", began=2, RANK="1"))
    assert not job.includes(step(began=2, SEED="1")) and not job.includes(step(began=11, RANK="1"))
