"""The labelled scripts: each scaling fault is named at its line, and every fixed twin passes the question."""

import re

import pytest
from support import corpus

CASES = {case.folder: vars(case) for case in corpus.CASES.values() if not case.is_project}
QUICK = {"bf16-class-weights", "dataparallel-replica-means"}


def scripts():
    for folder, case in CASES.items():
        names = ["broken", "fixed"] if "scaling" in case["kinds"] else ["fixed"] * (not case["kinds"])
        for name in names if case["command"] == "check" else ():
            marks = [pytest.mark.slow] * (folder.name not in QUICK)
            yield pytest.param(folder / f"{name}.py", id=f"{folder.name}-{name}", marks=marks)


@pytest.mark.parametrize("script", list(scripts()))
def test_case(ask, script):
    report, case = ask(script.read_text()), CASES[script.parent]
    if script.stem == "fixed":
        assert report.ok and "scaling" in report.passed, report
        return
    [error] = report.warnings if case.get("mild") else report.errors
    assert error.kind == "scaling"
    assert (error.locations[0].file, error.locations[0].line) in [("train.py", line) for line in case["lines"]]
    if "under 0.5%" in case["summary"]:
        assert float(re.search(r"(\S+) in float64", error.details[0])[1]) < 0.005
