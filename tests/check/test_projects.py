"""Projects of several files. `case.toml` has the command, the lines that may be blamed, and the edits that fix it."""

import shutil
import tomllib
from pathlib import Path

import pytest

import instep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "project", sorted(Path(__file__).parents[1].glob("projects/*/")), ids=lambda folder: folder.name
    ),
]


@pytest.fixture
def case(project, tmp_path, monkeypatch):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tomllib.loads(Path("case.toml").read_text())


def check(command):
    module = command[0] == "-m"
    return instep.check(*command[module:], module=module, skip="scaling")


def test_the_fault_is_named(case):
    [error] = check(case["command"]).errors
    assert error.kind == case["kind"]
    assert any(text in error.locations[0].source for text in case["blame"]), error


def test_the_fix_clears_it(case):
    for name, old, new in case["fix"]:
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))
    report = check(case["command"])
    assert not report.errors and not report.warnings, report
    assert {"hang", "unrepeatable", "data", "rng"} <= {*report.passed}, report
