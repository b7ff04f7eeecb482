"""The flags of `instep run` that record the job."""

import argparse
import os
import re
import secrets
import shlex
import sys
from pathlib import Path

import msgspec

from instep.cli.usage import UsageError
from instep.record import command_line, events
from instep.report import Report, store


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--record", type=Path, metavar="DIR", help="record tensor fingerprints (checksums) here, for `instep diff`"
    )
    parser.add_argument("--depth", choices=events.DEPTHS, help="how finely to record (default: step)")
    parser.add_argument(
        "--record-steps", type=_steps, metavar="N[-[M]]", help="record only these steps, counted from 0"
    )


def prepare(options: argparse.Namespace) -> dict[str, str]:
    """Make the folder, and return the variables that have the job's processes record into it."""
    if options.record is None:
        if options.depth or options.record_steps:
            raise UsageError("--depth and --record-steps need --record DIR")
        return {}
    folder = options.record
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise UsageError(f"cannot record into {folder}: it is not writable")
        # No rank writes before all hosts have joined, so hosts that share the folder pass this together.
        if any(folder.glob(f"*{events.SUFFIX}")):
            raise UsageError(f"{folder} already holds a record, which is never overwritten: choose another folder")
    except OSError as error:
        raise UsageError(f"cannot record into {folder}: {error.strerror}") from None
    first, last = options.record_steps or (0, None)
    plan = events.RecordPlan(
        secrets.token_hex(4), options.depth or options.settings.depth, first, last, _command(options)
    )
    try:
        return {events.PLAN_VARIABLE: msgspec.json.encode((str(folder.absolute()), plan)).decode()}
    except UnicodeEncodeError:
        raise UsageError(f"cannot record into {folder!a}: its path is not valid UTF-8") from None


def finish(options: argparse.Namespace, report: Report) -> None:
    if options.record is None:
        return
    if not any(options.record.glob(f"*{events.SUFFIX}")):
        print("instep: nothing was recorded: no process ran a model or an optimizer in those steps", file=sys.stderr)
        return
    try:
        store.write(report, options.record / f"report-{secrets.token_hex(4)}.json")
    except OSError as error:
        print(f"instep: the report could not be saved beside the record: {error.strerror}", file=sys.stderr)
    print(f"instep: recorded; compare with `instep diff {shlex.quote(str(options.record))} OTHER`", file=sys.stderr)


def _steps(text: str) -> tuple[int, int | None]:
    if match := re.fullmatch(r"(\d{1,15})(?:(-)(\d{1,15})?)?", text):
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if last is None or first <= last:
            return first, last
    raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps: give one such as 7, 7-9 or 7-")


def _command(options: argparse.Namespace) -> tuple[str, ...]:
    words = [os.fsencode(word).decode(errors="replace") for word in sys.argv[2:]]
    for flag in ("--record", "--depth", "--record-steps", "--json", "--html"):
        # instep's flags come before the script's, which may have the same names.
        found = [index for index, word in enumerate(words) if word.partition("=")[0] == flag]
        if found and getattr(options, flag[2:].replace("-", "_")):
            del words[found[0] : found[0] + (2 if words[found[0]] == flag else 1)]
    return command_line.without_text(words)
