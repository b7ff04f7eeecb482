"""`instep run`: a job under the guard."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil

from instep.cli import outputs, record, run_options
from instep.guard.launcher import KINDS, Listener, Watcher
from instep.guard.launcher.commands import JobLauncher
from instep.instrument.environment import injecting
from instep.instrument.user_code import PACKAGES_VARIABLE
from instep.report import Finding, NotChecked, Report, store, terminal
from instep.report.text import plain


def main(argv: list[str]) -> int:
    options = run_options.parse(argv)
    recording = record.prepare(options)
    console = _Console(options)
    watcher = Watcher(console, options.stop_on == "drift", options.explain_after)
    agents = ["instep.record.in_rank.attach"] if recording else []
    with ExitStack() as stack:
        stack.callback(_deliver, watcher, options)
        try:
            os.environ.update(stack.enter_context(watcher).environment)
            agents.append("instep.guard.in_rank.attach")
        except OSError as error:
            console.noticed(f"the guard is off and the job goes on: {error}")
            watcher.report.not_checked += [NotChecked(kind, f"the guard could not start: {error}") for kind in KINDS]
        os.environ.update(injecting(*agents), **recording)
        if options.settings.packages:
            os.environ[PACKAGES_VARIABLE] = ",".join(options.settings.packages)
        launcher = JobLauncher(watcher.stop_judging, watcher.finish)
        console.end_job = launcher.halt
        status = launcher.command(options.command) if options.command else launcher.torchrun(options)
    return 1 if watcher.report.failures else _as_own(status)


class _Console(Listener):
    """Shows what the watcher finds, as it finds it."""

    end_job: Callable[[list[psutil.Process]], None]

    def __init__(self, options: argparse.Namespace) -> None:
        self._json, self._ignores = options.json, outputs.ignores(options)
        self._so_far = Report(command="run", not_checked=[NotChecked(kind, "the job is running") for kind in KINDS])

    def accepts(self, finding: Finding) -> bool:
        return self._ignores.accept(finding)

    def found(self, finding: Finding, is_judge: bool) -> None:
        self._so_far.findings.append(finding)
        self._so_far.not_checked = [each for each in self._so_far.not_checked if each.kind != finding.kind]
        # A closed terminal or a full disk must not keep a hung job alive.
        with suppress(OSError):
            if is_judge:
                terminal.show_finding(finding, sys.stderr)
            elif finding.severity == "error":
                self.noticed(f"found {finding.kind}/{finding.slug}; the report is with the launcher of rank 0")
        with suppress(OSError):
            if self._json:
                store.write(self._so_far, self._json)

    def noticed(self, text: str) -> None:
        with suppress(OSError):
            print("instep:", "\n".join(map(plain, text.split("\n"))), file=sys.stderr, flush=True)

    def halt(self, ranks: list[psutil.Process]) -> None:
        self.end_job(ranks)


def _deliver(watcher: Watcher, options: argparse.Namespace) -> None:
    report = watcher.report
    report.command = "run"
    outputs.write_files(report, options)
    record.finish(options, report)
    if report.findings and watcher.is_judge:
        outputs.keep(report)
    if watcher.saw_nothing and not options.record:
        print(f"instep: nothing was checked: {report.not_checked[0].reason}", file=sys.stderr)


def _as_own(status: int) -> int:
    """End as the command did, also if a signal ended it."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status
