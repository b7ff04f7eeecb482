"""Real runs with one change planted, which `diff` has to name."""

import shutil
from functools import cache

import pytest
from support.recording import SCRIPTS, compare, line_of, record

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def folder_of(script, *arguments, **options):
        folder = tmp_path_factory.mktemp("record")
        record(folder, script, *arguments, **{"ranks": 2, **options})
        return folder

    return folder_of


def blame(report):
    (finding,) = report.findings
    assert (finding.kind, report.exit_status, report.passed) == ("unrepeatable", 1, [])
    return finding.slug, finding.step, finding.ranks, finding.locations[0].line


@pytest.mark.parametrize(
    ("plant", "slug", "step", "mark"),
    [
        ("forward", "control-flow-differs", 2, "forward"),
        ("constant", "inputs-differ", 2, "constant"),
        ("backward", "inputs-differ", 2, "backward"),
        ("hook", "control-flow-differs", 2, "hook"),
        ("gradient", "control-flow-differs", 2, "gradient"),
        ("data", "inputs-differ", 2, "sample"),
        ("augmentation", "control-flow-differs", 2, "augmentation"),
        ("rate", "state-differs", 2, "step"),
        ("optimizer", "control-flow-differs", 3, "optimizer"),  # after the third step has finished
        ("draw", "control-flow-differs", 2, "draw"),
        ("penalty", "control-flow-differs", 2, "penalty"),
        ("kernel", "operation-differs", 2, "kernel"),
    ],
)
def test_step_rank_and_line_of_one_ulp(run, plant, slug, step, mark):
    a, b = run("planted.py"), run("planted.py", plant)
    assert blame(compare(a, b)) == blame(compare(b, a)) == (slug, step, [1], line_of("planted.py", mark))


@pytest.mark.parametrize(
    ("plant", "step", "mark"),
    [
        ("own optimizer", 1, "own optimizer"),
        ("helper", 1, "bump"),
        ("numpy", 1, "numpy"),
        ("worker", 1, "worker"),
        ("afterwards", 3, "afterwards"),
        ("moment", 1, "moment"),
        *[
            pytest.param(name, 1, mark or name, marks=pytest.mark.slow)
            for name, mark in {"delta": "", "step hook": "", "parameter hook": "", "module hook": "bump"}.items()
        ],
        *[pytest.param(name, 1, name, marks=pytest.mark.slow) for name in ("python", "clip")],
    ],
)
def test_a_script_of_another_style(run, plant, step, mark):
    common = ["signs"] * (plant == "own optimizer")
    report = compare(run("styled.py", *common), run("styled.py", plant, *common))
    assert blame(report)[1:] == (step, [0], line_of("styled.py", mark))
    if plant == "helper":
        assert report.findings[0].locations[1].line == line_of("styled.py", "helper")


def test_another_seed_is_traced_to_the_first_draw(run):
    report = compare(run("planted.py"), run("planted.py", "seed"))
    assert blame(report) == ("generator-differs", 0, [0, 1], line_of("planted.py", "layers"))


@pytest.mark.parametrize(
    ("depth", "plant", "ranks", "mark", "words"),
    [
        ("step", "data", [1], "data", "the batch differs"),
        ("step", "constant", [1], "call", "`Net` gives a different result"),
        ("step", "hook", [0, 1], "backward call", "the gradient of"),
        ("step", "rate", [1], "step", "0.01 in A and 0.010000000000000002 in B"),
        ("module", "constant", [1], "norm", "`Net.block.norm` is given different inputs"),
        ("module", "hook", [1], "linear", "the gradient that reaches the output of `Net.block.linear`"),
        ("module", "draw", [1], "dropout", "uses a random generator in a different state"),
    ],
)
def test_coarse_records_name_the_step_and_the_deeper_command(run, depth, plant, ranks, mark, words):
    report = compare(run("planted.py", depth=depth), run("planted.py", plant, depth=depth))
    assert blame(report)[1:] == (2, ranks, line_of("planted.py", mark))
    assert words in report.findings[0].message
    assert report.findings[0].details[-1].endswith(f"--depth op --record-steps 2 planted.py {plant}")


def test_one_step_in_depth_is_enough(run):
    report = compare(run("planted.py", steps=(2, 2)), run("planted.py", "backward", steps=(2, 2)))
    assert blame(report)[1:] == (2, [1], line_of("planted.py", "backward"))


@pytest.mark.parametrize("other", [{"steps": (2, 2)}, {"depth": "step"}, {"depth": "module"}])
def test_equal_runs_that_were_recorded_differently(run, other):
    assert compare(run("planted.py"), run("planted.py", **other)).exit_status == 0


def test_added_logging_is_no_difference_and_takes_no_blame(run):
    assert compare(run("planted.py"), run("planted.py", "logging")).exit_status == 0
    report = compare(run("planted.py"), run("planted.py", "logging", "augmentation"))
    assert blame(report)[1:] == (2, [1], line_of("planted.py", "augmentation"))


def test_timings_are_a_note(run):
    report = compare(run("planted.py", "timing"), run("planted.py", "timing", "again"))
    (note,) = report.findings
    assert (report.exit_status, note.slug) == (0, "side-values-differ")
    assert note.locations[0].line == line_of("planted.py", "timing")


def test_shifted_lines_in_a_file_as_windows_saves_it(run, tmp_path):
    script = tmp_path / "mes expériences" / "entraîné.py"
    script.parent.mkdir()
    script.write_text("# é\n\n\n" + (SCRIPTS / "planted.py").read_text(), "utf-8-sig", newline="\r\n")
    assert compare(run("planted.py"), run(script)).exit_status == 0
    (finding,) = compare(run("planted.py"), run(script, "constant")).findings
    line = line_of("planted.py", "constant")
    assert [each.line for each in finding.locations[:2]] == [line + 3, line]
    assert finding.locations[0].source == finding.locations[1].source


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("crash", "B ended with ZeroDivisionError in step 2"),
        pytest.param("kill", "B is truncated in step 2", marks=pytest.mark.not_gpu_like("digests in flight are lost")),
        ("short", "3 steps"),
    ],
)
def test_a_run_that_ends_early_is_never_equal_but_still_shows_a_difference(run, ending, words):
    whole = run("planted.py", ranks=1)
    report = compare(whole, run("planted.py", ending, ranks=1))
    assert (report.exit_status, report.passed, report.findings) == (3, [], [])
    assert words in report.not_checked[0].reason
    assert blame(compare(whole, run("planted.py", ending, "constant", ranks=1)))[1] == 2


def test_files_gathered_from_hosts(run, tmp_path):
    first, second = sorted(run("planted.py").iterdir())
    for name in ("host-0", "host-1"):
        (tmp_path / name).mkdir()
    shutil.copy(first, tmp_path / "host-0")
    report = compare(run("planted.py"), tmp_path)
    assert report.exit_status == 3 and "rank 1: B has no file" in report.not_checked[0].reason
    shutil.copy(second, tmp_path / "host-1")
    (tmp_path / "host-1" / first.name).write_bytes(first.read_bytes()[:5000])  # copied while it grew
    (tmp_path / f"._{first.name}").write_bytes(b"what macOS adds to an archive")
    assert compare(run("planted.py"), tmp_path).exit_status == 0


def test_settings_that_differ_are_listed(run):
    remarks = compare(run("planted.py"), run("planted.py", "benchmark")).remarks
    assert "cudnn.benchmark: False in A, True in B" in remarks
