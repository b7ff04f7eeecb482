"""The `instep_check` fixture. Every pytest session loads this, so it imports nothing of instep until it is used."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from instep.report import Report


@pytest.fixture
def instep_check(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """Check a script as `instep.check` does. The test fails, with the findings, unless the report is `ok`."""
    return partial(_check, request.node)


def _check(test: pytest.Item, script: str | os.PathLike[str], *args: object, **options: Any) -> "Report":
    __tracebackhide__ = True
    from instep.check.api import check
    from instep.report import terminal
    from instep.report.text import plain

    report = check(os.fspath(script), *map(str, args), **options)
    text = f"instep check {plain(os.fspath(script))}\n\n{terminal.report_text(report).plain}"
    if not report.ok:
        pytest.fail(text, pytrace=False)
    test.add_report_section("call", "instep", text)
    for finding in report.warnings:
        warnings.warn(terminal.finding_text(finding).plain, stacklevel=2)
    return report
