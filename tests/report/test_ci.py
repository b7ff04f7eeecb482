"""Settings, ignores and the pytest fixture, as docs/ci.md gives them."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from instep import config
from instep.cli import main
from instep.report import Finding, Location, Report, store
from instep.report.ignores import Ignores

ROOT = Path(__file__).parents[2]


def block(language, index=0):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(), re.DOTALL)[index]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, request):
    folder = tmp_path / ("my [project] é" if "settings" in request.node.name else "my project é")  # pytest refuses "["
    (folder / ".git").mkdir(parents=True)
    monkeypatch.chdir(folder)


def found(slug="inputs-differ", file="train.py", line=1):
    return Finding(kind="unrepeatable", slug=slug, message="m", locations=[Location(file, line)])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_documented_settings_apply_from_a_subfolder(encoding, newline):
    Path("pyproject.toml").write_text(block("toml"), encoding, newline=newline)
    assert set(tomllib.loads(block("toml"))["tool"]["instep"]) == set(config.Settings.__struct_encode_fields__)
    Path("experiments").mkdir()
    os.chdir("experiments")
    given = config.load()
    assert (given.nproc_per_node, given.skip, given.depth) == (4, ("scaling",), "module")
    accepts = Ignores().accept
    assert accepts(found("operation-differs", "../train.py")) and accepts(found(file="old/train.py"))
    assert not accepts(found(file="../train.py")) and not accepts(found("state-differs"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("nproc_per_node = 4", "unknown key 'nproc_per_node' (did you mean 'nproc-per-node'?)"),
        ("colour = true", "unknown key 'colour' (the keys are"),
        ("nproc-per-node = 0", "`nproc-per-node`"),
        ("skip = ['scale']", "'scale'"),
        ("ignore = ['input-differs']", "did you mean 'inputs-differ'"),
        ("ignore = [", "not valid TOML"),
    ],
)
@pytest.mark.parametrize("command", [["report"], ["diff", "a", "b"], ["check", "train.py"], ["run", "train.py"]])
def test_a_wrong_setting_is_named(capsys, command, line, words):
    Path("pyproject.toml").write_text(f"[tool.instep]\n{line}\n")
    assert main(command) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "pyproject.toml" in message and words in message


@pytest.mark.parametrize(
    ("source", "line", "accepted"),
    [
        ("x = f()  # instep: ignore[inputs-differ]", 1, True),
        ("# instep: ignore[state-differs, unrepeatable/inputs-differ]\nx = f()", 2, True),
        ("x = f(\n    1,\n)  # instep: ignore[inputs-differ]", 1, True),
        ("x = f()  # instep: ignore[state-differs]", 1, False),
        ("x = f('# instep: ignore[inputs-differ]')", 1, False),
        ("y = 1  # instep: ignore[inputs-differ]\nx = f()", 2, False),
        ("x = f()\ny = 1  # instep: ignore[inputs-differ]", 1, False),
    ],
)
def test_comments(source, line, accepted):
    Path("train.py").write_text(source, "utf-8-sig", newline="\r\n")
    assert Ignores().accept(found(line=line)) == accepted


def test_an_accepted_finding_stays_as_a_note_without_an_annotation(capsys):
    store.keep(Report(findings=[found()]))
    assert main(["report", "--ignore", "inputs-differ", "--format", "github"]) == 0
    shown = capsys.readouterr().out
    assert "note[unrepeatable/inputs-differ]" in shown and "accepted by --ignore" in shown and "::notice" not in shown


@pytest.mark.parametrize(
    ("setting", "flags", "status", "annotation"),
    [
        ("false", [], 0, "warning"),
        ("false", ["--strict"], 1, "error"),
        ("true", [], 1, "error"),
        ("true", ["--no-strict"], 0, "warning"),
        ("true", ["--ignore", "inputs-differ"], 0, None),
    ],
)
def test_a_warning_fails_only_when_strict(capsys, setting, flags, status, annotation):
    Path("pyproject.toml").write_text(f"[tool.instep]\nstrict = {setting}\n")
    warning = found()
    warning.severity = "warning"
    store.keep(Report(findings=[warning]))
    assert main(["report", "--format", "github", "--json", "again.json", *flags]) == status
    shown = capsys.readouterr().out
    assert re.findall(r"^::(\w+) file", shown, re.MULTILINE) == ([annotation] if annotation else [])
    assert ("warning[unrepeatable/inputs-differ]" in shown) == bool(annotation)
    assert store.load(Path("again.json")).exit_status == status


def run_pytest(*arguments):
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "instep.pytest_plugin", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, env=environment).stdout


def test_the_plugin_is_registered():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["pytest11"] == {"instep": "instep.pytest_plugin"}


def test_the_plugin_imports_no_torch_until_it_is_called():
    Path("test_it.py").write_text("import sys\ndef test_it(instep_check):\n    assert 'torch' not in sys.modules\n")
    assert "1 passed" in run_pytest()


@pytest.mark.parametrize("version", ["broken", pytest.param("fixed", marks=pytest.mark.slow)])
@pytest.mark.ci
def test_the_fixture(version):
    shutil.copy(ROOT / "tests" / "corpus" / "missing-set-epoch" / f"{version}.py", "train.py")
    Path("test_training.py").write_text(block("python"))
    shown = run_pytest("-rP")
    if version == "fixed":
        assert "1 passed" in shown and "passed: " in shown and " data (" in shown
    else:
        assert "1 failed" in shown and "error[data/" in shown and "--> train.py:" in shown and "  fix: " in shown


@pytest.mark.slow
@pytest.mark.ci
def test_the_fixture_shows_a_warning_and_fails_on_it_when_strict():
    shutil.copy(ROOT / "tests" / "corpus" / "same-dropout-masks" / "broken.py", "train.py")
    tests = (f"def test_{each}(instep_check):\n    instep_check('train.py', strict={each})\n" for each in (False, True))
    Path("test_training.py").write_text("".join(tests))
    shown = run_pytest()
    assert "1 failed, 1 passed" in shown and "UserWarning: warning[rng/shared-by-ranks]" in shown
