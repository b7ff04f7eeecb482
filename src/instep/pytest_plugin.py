"""The `instep_check` fixture. Every pytest session loads this, so it imports nothing of instep until it is used."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from instep.report import Report


@pytest.fixture
def instep_check(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """Check a script or a command as `instep.check` does. Unless the report is `ok`, the test fails and shows it."""
    return partial(_check, request.node)


def _check(
    test: pytest.Item, script: str | os.PathLike[str] | Sequence[object], *args: object, **options: Any
) -> "Report":
    __tracebackhide__ = True
    from instep.check.api import check
    from instep.report import terminal
    from instep.report.text import plain

    report = check(script, *args, **options)
    name = os.fspath(script) if isinstance(script, str | os.PathLike) else f"-- {script[0]}"
    text = f"instep check {plain(name)}\n\n{terminal.report_text(report).plain}"
    if not report.ok:
        pytest.fail(text, pytrace=False)
    test.add_report_section("call", "instep", text)
    for finding in report.warnings:
        warnings.warn(terminal.finding_text(finding).plain, stacklevel=2)
    return report
