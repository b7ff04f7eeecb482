"""What instep 0.1.0 wrote opens whole, and the programs of its manual give the same bits. See write.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.programs import arithmetic, printed
from support.recording import compare, record

from instep import config
from instep.cli import main

HERE = Path(__file__).parent
ROOT, STORED = HERE.parents[1], HERE / "stored"
RECORDS = STORED / "records"
OLD = json.loads((STORED / "printed.json").read_text())
REPORTS = [*sorted(STORED.glob("reports/*.json")), *sorted(RECORDS.glob("step/*.json"))]


def assert_prints_the_same(program, folder, ranks=None):
    old = OLD["runs"][program]
    new = printed(ROOT / program, ranks or old["ranks"], folder, *old["arguments"])
    if "portable" not in program and arithmetic() != OLD["arithmetic"]:
        pytest.skip(f"it ran, but its stored bits hold only for {', '.join(OLD['arithmetic'])}")
    assert new[0] == old["printed"][0] != ""


@pytest.mark.parametrize("program", OLD["runs"], ids=lambda program: Path(program).stem)
def test_a_program_gives_the_same_fingerprints(program, tmp_path):
    shutil.copy(STORED / "text.txt", tmp_path)
    assert_prints_the_same(program, tmp_path)


@pytest.mark.parametrize(("name", "ranks"), [("exact", 1), ("exact", 3), ("helpers", 2)])
def test_a_checkpoint_resumes_to_the_same_fingerprints(name, ranks, tmp_path):
    shutil.copy(STORED / f"{name}.pt", tmp_path)
    assert_prints_the_same(f"tests/release/programs/portable_{name}.py", tmp_path, ranks)


def holds(new, old):
    """Whether every field of the old value is in the new one, which may have more."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.stem.partition("-")[0])
def test_a_report_opens_whole(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    old = json.loads(path.read_text())
    failed = any(finding["severity"] == "error" for finding in old["findings"])
    assert main(["report", str(path), "--json", "again.json", "--html", "page.html"]) == failed
    assert old.pop("format") == 1 and holds(json.loads(Path("again.json").read_text()), old)
    shown, page = capsys.readouterr().out, Path("page.html").read_text()
    assert all(finding["slug"] in shown and finding["slug"] in page for finding in old["findings"])


def test_its_slugs_can_still_be_ignored():
    names = (STORED / "slugs.txt").read_text().split()
    assert names and [config.slug(name) for name in names] == [name.partition("/")[2] for name in names]


def test_its_records_diverge_where_it_said():
    (old,) = json.loads((STORED / "reports" / "diff.json").read_text())["findings"]
    (new,) = compare(RECORDS / "op", RECORDS / "op-scaled").findings
    assert (new.slug, new.step, new.ranks) == (old["slug"], old["step"], old["ranks"])
    assert new.locations[0].line == old["locations"][0]["line"]


@pytest.mark.parametrize("depth", ["step", "module", "op"])
def test_its_record_equals_a_new_one_of_the_same_job(depth, tmp_path):
    if depth == "op" and torch.__version__ != OLD["arithmetic"][0]:
        pytest.skip("another torch may run other operations")
    record(tmp_path, HERE / "programs" / "recorded.py", "1", depth=depth, ranks=2)
    same = compare(RECORDS / depth, tmp_path)
    assert (same.exit_status, same.findings) == (0, [])
    assert compare(RECORDS / "op-scaled", tmp_path).errors[0].step == 1
