"""`diff` aligns a resumed run with an unbroken one."""

import pytest
from support.recording import compare, record

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow, pytest.mark.ci]


@pytest.fixture
def runs(tmp_path):
    def both(*forgotten):
        record(tmp_path / "unbroken", "resuming.py", str(tmp_path), depth="step")
        record(tmp_path / "resumed", "resuming.py", str(tmp_path), "resume", *forgotten, depth="step")
        return tmp_path / "unbroken", tmp_path / "resumed"

    return both


def test_a_correct_resume_is_the_same_whichever_run_comes_first(runs):
    unbroken, resumed = runs()
    for report, said in (compare(unbroken, resumed), "B resumes"), (compare(resumed, unbroken), "A resumes"):
        assert report.ok and "steps 8-15" in report.examined["unrepeatable"], report
        assert any(each.startswith(said) for each in report.remarks)


def test_a_forgotten_schedule_is_named_at_the_unbroken_runs_step(runs):
    [found] = compare(*runs("schedule")).errors
    assert found.step == 9 and "lr" in found.message
    assert ["--record-steps 9" in found.details[-2], "--record-steps 1" in found.details[-1]] == [True, True]


def test_a_run_that_lost_its_weights_is_not_aligned(runs):
    assert [each.step for each in compare(*runs("model")).errors] == [0]
