"""`instep diff`."""

from pathlib import Path

from instep.cli import outputs
from instep.cli.usage import Parser, UsageError
from instep.instrument.log import RecordError
from instep.record import diff, reader


def main(argv: list[str]) -> int:
    parser = Parser(prog="instep diff", description="Name the first place where two recorded runs diverge.")
    parser.add_argument("a", type=Path, metavar="DIR_A", help="a folder written by `instep run --record`")
    parser.add_argument("b", type=Path, metavar="DIR_B")
    parser.add_argument("--skip", choices=["unrepeatable"], help="exit 0 if what both records hold is the same")
    outputs.add_flags(parser)
    options = parser.parse_args(argv)
    try:
        report = diff.compare(reader.open_folder(options.a), reader.open_folder(options.b))
    except RecordError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    for question in report.not_checked:
        question.waived = bool(options.skip)
    status = outputs.deliver(report, options)
    outputs.keep(report)
    return status
