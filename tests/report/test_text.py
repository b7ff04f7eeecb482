"""The terminal, GitHub's annotations, saved reports and the catalogue."""

import io
import json
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sample_reports import MARKUP, everything, saying

from instep.cli import main
from instep.report import (
    Finding,
    Location,
    NotChecked,
    Report,
    catalogue,
    github,
    html,
    manual,
    phrases,
    store,
    terminal,
)

pytestmark = pytest.mark.quick

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)


def test_a_report_on_the_terminal():
    assert terminal.report_text(everything()).plain == textwrap.dedent("""\
        error[hang/skipped-backward]: rank 1 skipped part of the backward pass
          --> model.py:78
        78 |     if valid.any():
           |        ^^^^^^^^^^^ False on rank 1
           = a `detail`
          fix: drop it

        error[scaling/local-mean]: another update

        passed: drift
        not checked: unrepeatable: the second run timed out
        2 errors found""")


def test_the_underline_allows_for_tabs_and_wide_letters():
    location = Location("t.py", 1, source="\t数 = f(x)", columns=(5, 9))
    text = terminal.finding_text(Finding(kind="rng", slug="s", message="m", locations=[location])).plain
    assert text.splitlines()[-1] == "   | " + " " * 9 + "^^^^"


def test_the_users_text_cannot_steer_a_terminal_that_knows_only_ascii():
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal.show(saying(MARKUP + "é\udcff"), file)
    shown = file.buffer.getvalue().decode()
    assert "\x1b[2J" not in shown and "[bold red] {{ 7*7 }} \\x1b[2J\\u202e\\xe9\\udcff" in shown


@given(st.text(st.characters() | st.sampled_from(":,%\r\n`<")))
def test_any_text_stays_text(text):
    report = saying(text)
    error, warning, notice = github.annotations(report)
    assert re.fullmatch(r"::error file=[^:,]*,line=2,col=2,endColumn=9,title=[^:,]*::[^\r\n]*", error)
    assert len(warning.splitlines()) == len(notice.splitlines()) == 1
    assert "<x>" not in html.page(saying(f"<x>{text}`<x>`"))


@pytest.mark.parametrize("line_end", ["\n", "\r", "\r\n", "\x85", "\u2028"])
def test_the_users_text_cannot_begin_a_line(line_end):
    lines = terminal.report_text(saying(f"a{line_end}::error::b.py")).plain.splitlines()
    assert not [line for line in lines if line.lstrip().startswith("::")]
    assert f"  --> a{ascii(line_end)[1:-1]}::error::b.py:2" in lines


def test_each_output_says_what_was_examined_and_what_does_not_apply():
    report = Report(passed=["data", "rng"], examined={"data": "64 samples", "rng": "9 draws"})
    report.not_applicable = {"hang": "one process", "drift": "one process"}
    lines = ["passed: data (64 samples)", "passed: rng (9 draws)", "does not apply: hang, drift: one process"]
    brief = "passed: data (64 samples), rng (9 draws)"
    assert terminal.report_text(report).plain.splitlines() == [brief, lines[2], "no error found"]
    assert list(github.annotations(report)) == ["::notice title=What instep examined::" + "%0A".join(lines)]
    assert all(words in html.page(report) for words in ("64 samples", "9 draws", "does not apply", "one process"))
    assert report.exit_status == 0


@pytest.mark.parametrize(
    ("data", "rng", "expected"),
    [
        ("2 ranks, 1,024 samples", "2 runs, 2 ranks", "data (1,024 samples), rng (2 runs), all on 2 ranks"),
        ("3 ranks, 8 samples", "2 ranks", "data (3 ranks, 8 samples), rng (2 ranks)"),
        ("2 ranks, 8 samples; b.py: 1 rank", "2 ranks", "data (2 ranks, 8 samples; b.py: 1 rank), rng (2 ranks)"),
    ],
)
def test_passes_share_a_line_and_a_common_number_of_ranks(data, rng, expected):
    report = Report(passed=["data", "rng"], examined={"data": data, "rng": rng})
    assert terminal.report_text(report).plain.splitlines()[0] == f"passed: {expected}"


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_lines_are_wrapped_between_words_to_the_terminals_width(columns):
    text, command = " ".join(f"word{number}" for number in range(60)), "  instep run" + " --flag" * 30
    location = Location("t.py", 1, "a note of some length", " " * 20 + "loss.backward()")
    finding = Finding(kind="rng", slug="s", message=text, details=[text, command], fix=text, locations=[location])
    report = Report(findings=[finding], remarks=[text], not_checked=[NotChecked("data", text)])
    report.passed, report.examined = ["hang"], {"hang": text}
    wrapped, whole = terminal.report_text(report, columns).plain, terminal.report_text(report).plain
    assert [line for line in wrapped.splitlines() if len(line) > columns] == [f"   = {command}"]
    assert wrapped.replace("|", "").split() == whole.replace("|", "").split()


def test_wrapping_begins_no_line_with_a_workflow_command():
    lines = terminal.report_text(saying("word" + " ::error::x" * 20), 40).plain.splitlines()
    assert not any(line.lstrip().startswith("::") for line in lines)


@pytest.mark.parametrize(
    ("fraction", "text"),
    {
        0: "0%", 1e-16: "<0.000001%", 8.2e-8: "0.0000082%", 0.068: "6.8%", 0.05: "5%", 0.0999: "10%", 0.25: "25%",
        0.999: ">99%", 1: "100%", 20: "2,000%", float("nan"): "NaN or Inf",
    }.items(),
)  # fmt: skip
def test_sizes_are_percentages(fraction, text):
    assert phrases.percent(fraction) == text


def test_a_report_of_format_1_opens_whole():
    stored = Path(__file__).with_name("stored") / "format-1.json"
    assert main(["report", str(stored), "--json", "again.json", "--html", "page.html"]) == 1
    old, new = json.loads(stored.read_text()), json.loads(Path("again.json").read_text())
    assert (old.pop("format"), new["format"]) == (1, 2)
    assert old.pop("remarks") == [new["traceback"], *new["remarks"]]
    assert old == {name: new[name] for name in old}


def test_questions_that_are_open_for_one_reason_share_a_line():
    report = Report(not_checked=[NotChecked("hang", "it crashed"), NotChecked("rng", "it crashed")])
    assert terminal.report_text(report).plain.splitlines()[0] == "not checked: hang, rng: it crashed"
    assert len(list(github.annotations(report))) == 1


def test_annotations_are_relative_to_the_checkout(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    store.write(everything(), Path("saved.json"))
    assert main(["report", "saved.json", "--format", "github"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[-5] == f"::{lines[0].removeprefix('::stop-commands::')}::"
    assert lines[-4].startswith(f"::error file={tmp_path.name}/model.py,line=78,col=8,endColumn=18,title=instep")
    assert lines[-2].startswith("::warning ") and lines[-2].endswith("::the second run timed out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_comes_back_whole(encoding):
    file = store.keep(everything()) / store.FILE_NAME
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert store.load(file) == store.load(file.parent) == store.load(store.ROOT) == everything()


def test_a_report_from_elsewhere_pulls_in_no_local_file():
    Path("secret.py").write_text("before\nKEY = 'hunter2'\n")
    finding = Finding(kind="rng", slug="s", message="m", locations=[Location("secret.py", 2)])
    store.write(Report(findings=[finding]), Path("sent.json"))
    assert main(["report", "sent.json", "--html", "page.html"]) == 1
    assert "hunter2" not in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"format": 3}', "upgrade it"),
        ('{"format": 1, "findings": [', "damaged"),
        ('{"format": 1, "findings": [{}], "passed": [], "not_checked": []}', "damaged"),
        ('{"format": 1}', "not an instep report"),
        ("[" * 100_000, "damaged"),
        (None, "holds no saved report"),
    ],
    ids=range(6),
)
def test_what_is_no_report_gets_one_line(capsys, content, words):
    if content:
        Path(store.FILE_NAME).write_text(content)
    assert main(["report", "."]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_the_documented_report_is_read():
    example = (DOCS / "formats.md").read_text().split("```json\n")[1].split("```")[0]
    Path("example.json").write_text(example)
    assert main(["report", "example.json", "--json", "again.json"]) == 1
    written = json.loads(Path("again.json").read_text())
    page = (DOCS / "formats.md").read_text()
    for fields in (written, written["findings"][0], written["findings"][0]["locations"][0]):
        assert [name for name in fields if f"`{name}`" not in page] == []


@given(st.sets(st.integers(0, 15), min_size=1))
def test_ranks_are_named_exactly(ranks):
    spans = [list(map(int, span.split("-"))) for span in phrases.ranks(ranks).partition(" ")[2].split(", ")]
    assert {rank for span in spans for rank in range(span[0], span[-1] + 1)} == ranks


def test_each_slug_is_explained(capsys):
    for slug, entry in catalogue.entries().items():
        assert main(["explain", f"{entry.kind}/{slug}"]) == 0
        shown = " ".join(capsys.readouterr().out.split())
        assert all(part.strip() and " ".join(part.split()) in shown for part in (entry.cause, entry.example, entry.fix))
    assert main(["explain", "input-differ"]) == 2
    assert "did you mean 'inputs-differ'" in capsys.readouterr().err


def test_no_slug_is_in_the_catalogue_twice():
    files = Path(catalogue.__file__).parent.glob("*.toml")
    slugs = [slug for file in files for slug in re.findall(r"^\[([\w-]+)\]$", file.read_text("utf-8"), re.MULTILINE)]
    assert sorted(slugs) == sorted(catalogue.entries())


def test_the_docs_are_the_catalogue(capsys):
    main(["explain", "--markdown"])
    assert capsys.readouterr().out == (DOCS / "findings.md").read_text(), "instep explain --markdown > docs/findings.md"


def test_the_page_of_findings_is_short_and_has_an_anchor_for_each():
    page = manual.markdown(catalogue.entries().values())
    assert re.findall(r"(?m)^### (.*)", page) == list(catalogue.entries()) and len(page.split()) <= 5000
