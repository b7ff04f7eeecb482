"""`instep check` as a user meets it: its exit statuses, its output, and what it leaves behind."""

import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.launching import INSTEP, Launch

import instep
from instep import cli
from instep.check.launch.status import Status
from instep.cli.progress import Progress

CASES = Path(__file__).parents[1] / "corpus"
BROKEN = (CASES / "missing-set-epoch" / "broken.py").read_text()
FIXED = (CASES / "missing-set-epoch" / "fixed.py").read_text()
PAGE = (Path(__file__).parents[2] / "docs" / "check.md").read_text()


def block(language, index=0):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)[index]


def test_the_manuals_example_in_a_file_as_windows_saves_it(tmp_path):
    folder = tmp_path / "mes expériences"
    folder.mkdir()
    (folder / "train.py").write_bytes(b"\xef\xbb\xbf" + block("python").replace("\n", "\r\n").encode())
    command, *expected = block("console").splitlines()
    launch = Launch(folder, *INSTEP, "check", "--json", "report.json", *command.split()[3:]).wait(1)
    shown = launch.out.splitlines()
    if sys.version_info >= (3, 13):  # it underlines less of a `for` line
        shown, expected = ([re.sub(r"\| +-+", "|", line) for line in each] for each in (shown, expected))
    assert shown[: len(expected)] == expected
    assert [finding["slug"] for finding in launch.report["findings"] if finding["severity"] == "error"] == [
        "same-order"
    ]
    assert "] hang, drift (" in launch.err and "saved in .instep" in launch.err
    assert not (folder / "model.pt").exists()


@pytest.mark.slow
def test_a_module_with_arguments(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(f"import sys\nassert sys.argv[1:] == ['--json', 'a b']\n{FIXED}")
    Launch(tmp_path, *INSTEP, "check", "-m", "project.train", "--json", "a b").wait(0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the script"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["torchrun", "--standalone", __file__], "put `--` before it: `instep check -- torchrun ...`"),
        (["--", "trochrun", __file__], "there is no script or program 'trochrun'"),
        (["--", "missing.py"], "there is no script or program 'missing.py'"),
        (["--skip", "dta", __file__], "cannot skip 'dta'"),
        (["--nproc-per-node", "0", __file__], "from 1 to 64"),
        (["--ignore", "same-ordre", __file__], "did you mean 'same-order'"),
        (["--timeout", "0", __file__], "above zero"),
    ],
)
def test_wrong_usage(capsys, words, message):
    assert cli.main(["check", *words]) == 2
    assert message in capsys.readouterr().err


def test_wrong_usage_from_python():
    with pytest.raises(ValueError, match="there is no script"):
        instep.check("missing.py")


@pytest.mark.parametrize(
    ("script", "last"),
    [
        (FIXED.replace("loss.backward()", "assert rank == 0, 'only one'; loss.backward()"), "AssertionError: only one"),
        (FIXED.replace("model(x)", "model(x[:, 1:])"), "RuntimeError: (addmm: )?mat1 and mat2"),
        ("def f(:\n", "SyntaxError"),
    ],
    ids=["one rank", "inside torch", "syntax"],
)
def test_a_crash_shows_the_scripts_own_traceback(audit, script, last):
    report = audit(script)
    assert report.exit_status == 3 and not report.findings and not report.passed
    assert "train.py" in report.traceback and re.match(last, report.traceback.splitlines()[-1])
    assert str(Path(instep.__file__).parent) not in report.traceback


def test_a_script_that_does_not_train_is_no_pass(audit):
    report = audit("print('hello')")
    assert report.exit_status == 3 and not report.passed


def test_a_script_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import time\ntime.sleep(600)")
    report = instep.check("train.py", timeout=0.5)
    assert report.exit_status == 3 and "--timeout" in report.not_checked[0].reason


@pytest.mark.parametrize("by", ["comment", "flag"])
def test_an_accepted_finding_is_a_note(audit, by):
    commented = BROKEN.replace("shuffle=True)", "shuffle=True)  # instep: ignore[same-order]")
    report = audit(commented) if by == "comment" else audit(BROKEN, ignore=["same-order"])
    assert report.ok and [(each.slug, each.severity) for each in report.findings] == [("same-order", "note")]


def test_a_skipped_question_is_waived(audit):
    report = audit(BROKEN, skip=["data", "scaling"])
    assert report.ok and not report.findings and "data" not in report.passed


@pytest.mark.gpu
def test_on_real_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    healthy = (CASES / "healthy-cuda-seeds" / "fixed.py").read_text()
    Path("healthy.py").write_text(healthy)
    Path("shared.py").write_text(healthy.replace("500 + dist.get_rank()", "500"))
    assert instep.check("healthy.py", device="cuda", skip="scaling").ok
    assert [each.slug for each in instep.check("shared.py", device="cuda", skip="scaling").warnings] == [
        "shared-by-ranks"
    ]


def test_a_log_has_each_stage_once():
    with Progress(log := io.StringIO()) as progress:
        for text in ("one", "two", "one: 3 steps", "two: 1 step"):
            progress(text)
    assert log.getvalue() == "instep: one\ninstep: two\n"


def test_progress_names_the_question_and_only_its_own_launches():
    status = Status((shown := []).append)
    status.begin("[2/6] data")
    status.running("first run", 3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(status.running, "resuming", 1).result()
    assert shown == ["[2/6] data", "[2/6] data: first run, 3 steps", "[2/6] data: first run, 3 steps"]


def test_a_checkpoint_that_was_there_is_named_and_left_alone(audit, tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), saved := tmp_path / "last.pt")
    before = saved.read_bytes()
    resuming = f"import torch\ntorch.nn.Linear(1, 1).load_state_dict(torch.load({str(saved)!r}))\n"
    report = audit(f"{resuming}{FIXED}\ntorch.save({{'epoch': 4}}, {str(saved)!r})\n")
    assert any("existing checkpoint" in each and "last.pt" in each for each in report.remarks), report
    assert saved.read_bytes() == before
