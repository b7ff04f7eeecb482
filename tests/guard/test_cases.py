"""The corpus's cases for `instep run`, on forked ranks. That is quick, and works under --gpu-like."""

import pytest
from support import corpus

NEED_OWN_PROCESSES = {"metric-set-order"}  # forked ranks share one hash seed
SLOW = "lightning", "hf-", "slow", "compiled", "accelerate"  # in a case's name


def scripts():
    for case in corpus.CASES.values():
        if case.command == "run" and case.name not in NEED_OWN_PROCESSES:
            marks = [pytest.mark.slow] * any(word in case.name for word in SLOW)
            for version in case.versions:
                yield pytest.param(case, version, id=f"{case.name}-{version}", marks=marks)


@pytest.mark.parametrize(("case", "version"), list(scripts()))
@pytest.mark.usefixtures("short_grace")
def test_case(guarded, case, version):
    outcome = guarded(case.text(version), *case.args, world=case.nproc, prelude="")
    if version == "fixed":
        outcome.assert_clean(passed=["hang", *case.kinds])
    else:
        assert outcome.finding.kind in case.kinds
        assert outcome.finding.locations[0].line in case.lines, outcome
        assert outcome.halted == (outcome.finding.kind == "hang")
