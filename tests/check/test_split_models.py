"""`data` and `rng` where ranks split a model."""

import pytest
from support import split_models

pytestmark = pytest.mark.slow

SKIPPED = ["unrepeatable", "scaling"]
IN_CI = {"virtual stages and data", "tensor by the global rank", "stages that shuffle apart"}


def names(jobs):
    return [pytest.param(name, marks=[pytest.mark.ci] * (name in IN_CI)) for name in jobs]


@pytest.mark.parametrize("name", names(split_models.HEALTHY))
def test_every_question_is_answered(audit, name):
    job = split_models.HEALTHY[name]
    report = audit(job.source, nproc=job.world, skip=SKIPPED)
    assert report.ok and not report.findings and {"data", "rng"} <= {*report.passed}, report


@pytest.mark.parametrize("name", names(split_models.DATA))
def test_the_line_is_named(audit, name):
    job = split_models.DATA[name]
    report = audit(job.source, nproc=job.world, skip=SKIPPED)
    assert job.slug in [each.slug for each in report.findings], report
    for finding in report.findings:
        assert job.blamed in finding.locations[0].source and "DDP" not in finding.fix, report
