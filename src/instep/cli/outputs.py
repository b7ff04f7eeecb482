"""The flags that say where a report goes and which findings are accepted, and its delivery."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from instep import config
from instep.cli.usage import UsageError, output_file
from instep.report import Report, github, sources, store
from instep.report.ignores import Ignores


def add_flags(parser: argparse.ArgumentParser) -> None:
    """This also loads `[tool.instep]`, as `options.settings`."""
    try:
        project = config.load()
    except config.SettingsError as error:
        raise UsageError(str(error)) from None
    parser.set_defaults(settings=project)
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the report here, also when it is empty")
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write the report here as one offline page")
    parser.add_argument(
        "--format", choices=["text", "github"], default=project.format, help="github adds annotations on blamed lines"
    )
    parser.add_argument(
        "--ignore", type=_slugs, action="extend", default=[], metavar="SLUG", help="accept these findings as intended"
    )
    parser.add_argument("--strict", action=argparse.BooleanOptionalAction, help="let warnings fail, as errors do")


def ignores(options: argparse.Namespace) -> Ignores:
    return Ignores(options.ignore, options.settings)


def write_files(report: Report, options: argparse.Namespace) -> None:
    """Accept what the user intends, add the source around each line, and write the files and annotations asked for."""
    _complete(_judged(report, options))
    _export(report, options)


def keep(report: Report) -> None:
    """Save the report under `.instep/` and say where."""
    _complete(report)
    try:
        print(f"instep: saved in {store.keep(report)}", file=sys.stderr)
    except OSError as error:
        print(f"instep: the report could not be saved: {error}", file=sys.stderr)


def deliver(report: Report, options: argparse.Namespace) -> int:
    """Show a finished report, write the files asked for, and return the exit status."""
    _complete(report)
    return deliver_as_saved(report, options)


def deliver_as_saved(report: Report, options: argparse.Namespace) -> int:
    """For a report from elsewhere, whose paths must not pull this machine's files into it."""
    from instep.report import terminal

    with github.as_text(sys.stdout) if options.format == "github" else nullcontext():
        terminal.show(_judged(report, options), sys.stdout)
    written = _export(report, options)
    return report.exit_status or (0 if written else 2)


def _judged(report: Report, options: argparse.Namespace) -> Report:
    """A saved report stays strict, unless the flag says otherwise."""
    report.strict = report.strict or options.settings.strict if options.strict is None else options.strict
    return ignores(options).apply(report)


def _complete(report: Report) -> None:
    """The script's arguments are left out, since reports are sent around and arguments may hold secrets."""
    report.subject = report.subject or next((word for word in sys.argv[2:] if _is_script(word)), "")
    sources.add_context(report)


def _is_script(word: str) -> bool:
    return word.endswith(".py") and os.path.isfile(word)


def _export(report: Report, options: argparse.Namespace) -> bool:
    if options.format == "github":
        github.show(report, sys.stdout)
    return all([_write(store.write, report, options.json), _write(_write_html, report, options.html)])


def _write_html(report: Report, path: Path) -> None:
    from instep.report import html

    html.write(report, path)


def _write(write: Callable[[Report, Path], None], report: Report, path: Path | None) -> bool:
    try:
        if path:
            write(report, path)
    except OSError as error:
        print(f"instep: {path} could not be written: {error.strerror}", file=sys.stderr)
        return False
    return True


def _slugs(text: str) -> list[str]:
    try:
        return [config.slug(each) for each in text.split(",")]
    except config.SettingsError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
