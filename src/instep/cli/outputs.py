"""The flags that say where a report goes, and its delivery there."""

import argparse
import sys

from instep.cli.usage import output_file
from instep.findings import Report, store


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the report here, also when it is empty")


def write_files(report: Report, options: argparse.Namespace) -> None:
    if options.json:
        store.write(report, options.json)


def keep(report: Report) -> None:
    """Save the report under `.instep/` and say where."""
    try:
        print(f"instep: saved in {store.keep(report)}", file=sys.stderr)
    except OSError as error:
        print(f"instep: the report could not be saved: {error}", file=sys.stderr)


def deliver(report: Report, options: argparse.Namespace) -> int:
    """Show a finished report, write the files asked for, and return the exit status."""
    from instep.render import terminal

    write_files(report, options)
    terminal.show(report, sys.stdout)
    return report.exit_status
