"""`instep explain`."""

import sys

from instep import config
from instep.cli.usage import Parser, UsageError
from instep.report import KINDS, catalogue, manual, text


def main(argv: list[str]) -> int:
    parser = Parser(prog="instep explain", description="Describe a finding's cause and fix.")
    parser.add_argument(
        "slug",
        nargs="?",
        metavar="SLUG",
        help="a finding's name, such as same-order; without one, or with a kind such as data, they are listed",
    )
    parser.add_argument(
        "--markdown", action="store_true", help="print a summary of all findings, as in docs/findings.md"
    )
    options = parser.parse_args(argv)
    entries = catalogue.entries()
    if options.markdown:
        page = manual.markdown(entries.values())
    elif options.slug is None or (options.slug in KINDS and options.slug not in entries):
        page = manual.index(entry for entry in entries.values() if options.slug in (None, entry.kind))
    else:
        try:
            page = manual.explanation(entries[config.slug(options.slug)])
        except config.SettingsError as error:
            raise UsageError(str(error)) from None
    text.write(page, sys.stdout)
    return 0
