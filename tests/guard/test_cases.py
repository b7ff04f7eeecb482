"""The labelled scripts: each fault is named at its line, and each fixed twin is cleared."""

import pytest
from support import corpus

CASES = {case.folder: vars(case) for case in corpus.CASES.values() if not case.is_project}
NEED_OWN_PROCESSES = {"metric-set-order"}  # forked ranks share one hash seed


def scripts():
    for folder, case in CASES.items():
        if case["command"] == "run" and folder.name not in NEED_OWN_PROCESSES:
            for script in sorted(folder.glob("*.py")):
                slow = any(word in folder.name for word in ("lightning", "hf-", "slow", "compiled", "accelerate"))
                yield pytest.param(script, id=f"{folder.name}-{script.stem}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("script", list(scripts()))
def test_case(guarded, script):
    outcome, case = guarded(script.read_text(), prelude=""), CASES[script.parent]
    if script.stem == "fixed":
        outcome.assert_clean()
        assert set(case["kinds"][:1] or ["hang"]) <= set(outcome.report.passed), outcome
    else:
        assert outcome.finding.kind in case["kinds"]
        assert outcome.finding.locations[0].line in case["lines"], outcome
        assert outcome.halted == (outcome.finding.kind == "hang")
