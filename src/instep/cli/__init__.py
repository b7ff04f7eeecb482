"""The `instep` command. Each subcommand is the module of its name, with a `main(argv)` that returns the exit status."""

import sys
from importlib import import_module

from instep.cli.usage import Parser, UsageError

COMMANDS = {
    "run": "run a job as torchrun does, and name the line when ranks hang or diverge",
    "check": "run a few steps in a sandbox; check determinism, data, seeds, scaling, resuming",
    "diff": "name the first place where two recorded runs diverge",
    "report": "show a saved report again",
    "explain": "describe a finding's cause and fix",
    "doctor": "test that this PyTorch's random generators and kernels are deterministic",
    "demo": "watch instep find bugs in bundled example scripts",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="instep", description="Find the bugs in distributed PyTorch training.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    try:
        command = parser.parse_args(argv[:1]).command
        return import_module(f"instep.cli.{command}").main(argv[1:])
    except UsageError as error:
        print(f"instep: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
