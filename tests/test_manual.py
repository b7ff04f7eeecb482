"""The manual's worked problems give the reports that they show, their fixes work, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from support.launching import INSTEP, Launch

import instep

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PROBLEMS = sorted(ROOT.glob("docs/problems/*.md"))
SLOW = {"seeds", "sampler", "resume"}


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)[1]


def follow(page, folder, source, status):
    (folder / "train.py").write_text(source)
    words = shlex.split(block(page, "console").splitlines()[0])[2:]
    launch = Launch(folder, *INSTEP, *words, PET_LOCAL_ADDR="127.0.0.1").wait(status)
    return launch.out + launch.err


def patched(source, diff):
    """Lines that replace nothing go first."""
    for removed, added in re.findall(r"((?:^-.*\n)*)((?:^\+.*\n)+)", diff, re.MULTILINE):
        old, new = (re.sub(r"(?m)^.", "", lines) for lines in (removed, added))
        assert old in source
        source = source.replace(old, new, 1)
    return source


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PROBLEMS],
)
def test_a_problem_gets_the_report_that_its_page_shows(page, tmp_path):
    def gist(report):
        return re.findall(r"^(?:error|warning)\[.*?\]", report, re.MULTILINE), re.search(r"--> (\S+)", report)[1]

    assert gist(follow(page, tmp_path, block(page, "python"), 1)) == gist(block(page, "console"))


@pytest.mark.slow
@pytest.mark.parametrize("page", PROBLEMS, ids=lambda page: page.stem)
def test_the_fix_that_a_page_shows_clears_its_problem(page, tmp_path):
    assert "error[" not in follow(page, tmp_path, patched(block(page, "python"), block(page, "diff")), 0)


def test_the_readme_shows_the_report_of_the_first_problem():
    assert block(ROOT / "README.md", "console") == block(ROOT / "docs/problems/hang.md", "console")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)


@pytest.mark.quick
def test_every_flag_and_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    commands = "".join(file.read_text("utf-8") for file in ROOT.glob("src/instep/cli/*.py"))
    flags = re.findall(r'add_argument\(\s*"(--[\w-]+)"', commands)
    names = [*flags, *(f"instep.{name}" for name in instep.__all__)]
    assert "--record" in flags and [name for name in names if name not in manual] == []
