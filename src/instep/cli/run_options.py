"""The command line of `instep run`: its own flags, and then either torchrun's or `-- COMMAND`."""

import argparse
import os
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from instep.cli import outputs, record
from instep.cli.usage import Parser, UsageError

_USAGE = """instep run [flags] [torchrun's flags] SCRIPT [ARGS...]
       instep run [flags] -- COMMAND..."""
_DESCRIPTION = "Run a job, and name the line at fault when its ranks hang or their weights diverge."


def parse(argv: list[str]) -> argparse.Namespace:
    """`command` is None where instep is to be torchrun."""
    if "--" in argv:
        flags, command = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
        options, others = _parser(add_help=False).parse_known_args(flags)
        if not others:
            if not command or not shutil.which(command[0]):
                raise UsageError(f"cannot run {command[0]!r}: no such program" if command else "no command follows --")
            options.command = command
            return options
    return _as_torchrun(argv)


def _parser(*parents: argparse.ArgumentParser, add_help: bool) -> Parser:
    parser = Parser("instep run", _USAGE, _DESCRIPTION, parents=parents, add_help=add_help, allow_abbrev=bool(parents))
    outputs.add_flags(parser)
    parser.add_argument(
        "--stop-on", choices=["drift"], help="end the job when replicas diverge, and not only on a hang"
    )
    parser.add_argument(
        "--explain-after",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="report which ranks wait for which after this long; the job keeps running (default: 60)",
    )
    record.add_flags(parser)
    return parser


def _as_torchrun(argv: list[str]) -> argparse.Namespace:
    from instep.torch_compat import elastic

    parser = _parser(elastic.parser(), add_help=False)
    # The parser never sees the script's arguments, as it would reject those that look like short forms of its own.
    at = 0
    while at < len(argv) and argv[at].startswith("-"):
        at += 1 + (argv[at] != "--" and elastic.takes_value(parser, argv[at]))
    if at >= len(argv) and not {"-h", "--help"} & {*argv}:
        parser.parse_args([*argv, "script"] if at == len(argv) else argv)
        raise UsageError("no script is named (see `instep run --help`)")
    options, unknown = parser.parse_known_args(argv[: at + 1])
    if unknown:
        parser.error(f"unknown flag {unknown[0]}")
    options.training_script_args, options.command = argv[at + 1 :], None
    try:
        elastic.validate(options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    _check_script(options)
    return options


def _check_script(options: argparse.Namespace) -> None:
    name = options.training_script
    if options.no_python:
        if not shutil.which(name):
            raise UsageError(f"cannot run {name!r}: no such program")
    elif options.module:
        package = name.partition(".")[0]
        elsewhere = os.environ.get("PYTHON_EXEC", sys.executable) != sys.executable
        if not (package and (elsewhere or PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package))):
            raise UsageError(f"cannot run {name!r}: no such module")
    elif not os.path.exists(name):
        hint = "; to run a command, put `--` before it, and no flags of torchrun" if shutil.which(name) else ""
        raise UsageError(f"cannot run {name!r}: no such file{hint}")


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("give a number of seconds above 0")
    return float(text)
