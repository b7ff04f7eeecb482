"""The labelled scripts: each fault is named at its line, and each fixed twin passes every question."""

import re

import pytest
from support import corpus

KINDS = {"hang", "data", "rng", "unrepeatable"}
CASES = {case.folder: vars(case) for case in corpus.CASES.values() if not case.is_project}
FRAMEWORKS = "lightning|accelerate|transformers"
LONG = {"stream-not-split-by-worker", "spawn-seeded-in-parent"}
QUICK_TWINS = {"batch-sampler-own-permutation", "seed-from-clock", "workers-share-base-seed"}


def scripts():
    for folder, case in CASES.items():
        if case["command"] == "check" and set(case["kinds"]) <= KINDS:
            for script in sorted(folder.glob("*.py")):
                slow = script.stem == "fixed" and folder.name not in QUICK_TWINS
                slow |= bool(re.search(f"(import|from) ({FRAMEWORKS})", script.read_text())) or folder.name in LONG
                yield pytest.param(script, id=f"{folder.name}-{script.stem}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("script", list(scripts()))
def test_case(audit, script):
    report, case = audit(script.read_text()), CASES[script.parent]
    if script.stem == "fixed":
        assert report.ok and not report.warnings, report
        assert report.passed == [*report.examined] == ["hang", "drift", "unrepeatable", "data", "rng"]
    else:
        [error] = report.warnings + report.errors
        assert error.severity == ("warning" if case.get("mild") else "error")
        assert error.kind in case["kinds"]
        assert (error.locations[0].file, error.locations[0].line) in [("train.py", line) for line in case["lines"]]
