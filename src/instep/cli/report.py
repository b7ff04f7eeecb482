"""`instep report`."""

from pathlib import Path

from instep.cli import outputs
from instep.cli.usage import Parser, UsageError
from instep.report import store


def main(argv: list[str]) -> int:
    parser = Parser(prog="instep report", description="Show a saved run, check or diff again.")
    parser.add_argument(
        "path",
        type=Path,
        nargs="?",
        default=store.ROOT,
        metavar="DIR",
        help="the folder that instep printed, a record, or a file written by --json (default: the newest in .instep)",
    )
    outputs.add_flags(parser)
    options = parser.parse_args(argv)
    try:
        report = store.load(options.path)
    except store.ReportError as error:
        raise UsageError(str(error)) from None
    status = outputs.deliver_as_saved(report, options)
    return 0 if status == 3 and report.command == "run" else status  # `run` is asked no questions
