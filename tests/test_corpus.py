"""Every case of the corpus, through the real command with every question on: `make corpus`, `make corpus-renamed`."""

import pytest
from support import corpus, renaming
from support.launching import INSTEP, Launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        ("case", "version"),
        [
            pytest.param(case, version, id=f"{case.name}-{version}")
            for case in corpus.CASES.values()
            for version in case.versions
        ],
    ),
]

ON_LOOPBACK = {"run": ["--standalone", "--local-addr", "127.0.0.1"], "check": []}


def test_as_written(case, version, tmp_path):
    case.write(version, tmp_path)
    assert_verdict(case, version, tmp_path)


def test_renamed(case, version, tmp_path):
    """No verdict rests on what the user calls a variable, a function or a class."""
    case.write(version, tmp_path)
    renaming.rename_folder(tmp_path)
    assert_verdict(case, version, tmp_path)


def assert_verdict(case, version, folder):
    flags = *ON_LOOPBACK[case.command], "--nproc-per-node", case.nproc, *case.flags, "--json", "report.json"
    launch = Launch(folder, *INSTEP, case.command, *flags, *case.entry, *case.args)
    report = launch.wait(int(version == "broken" and not case.mild)).report
    shown = launch.out + launch.err
    faults = [each for each in report["findings"] if each["severity"] != "note"]
    if version == "broken":
        severity = "warning" if case.mild else "error"
        caught = [each for each in faults if each["kind"] in case.kinds and each["severity"] == severity]
        assert caught and len(caught) == len({each["kind"] for each in caught}), shown  # one for each question at most
        blamed = caught[0]["locations"][0]
        assert (blamed["file"], blamed["line"]) in case.places, shown
    else:
        assert not faults or (case.mild and not case.lines), shown
        kinds = set(case.kinds or ["hang"]) - set(report["not_applicable"])  # stages have no replicas to drift
        assert kinds and kinds <= set(report["passed"]), shown
