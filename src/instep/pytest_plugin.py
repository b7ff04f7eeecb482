"""The `instep_check` fixture. Every pytest session loads this, so it imports nothing of instep until it is used."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from instep.findings import Report


@pytest.fixture
def instep_check() -> Callable[..., "Report"]:
    """Check a script as `instep.check` does. The test fails, with the findings, unless the report is `ok`."""
    return _check


def _check(script: str | os.PathLike[str], *args: object, **options: Any) -> "Report":
    __tracebackhide__ = True
    from instep.checker.api import check
    from instep.render import terminal

    report = check(os.fspath(script), *map(str, args), **options)
    if not report.ok:
        pytest.fail(f"instep check {os.fspath(script)}\n\n{terminal.report_text(report).plain}", pytrace=False)
    return report
