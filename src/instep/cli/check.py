"""`instep check`."""

import argparse
import signal
import sys

from instep.check import api
from instep.check.job import TIMEOUT_SECONDS, CannotCheck
from instep.cli import outputs
from instep.cli.progress import Progress
from instep.cli.usage import Parser, UsageError


def main(argv: list[str]) -> int:
    options = _parser().parse_args(_with_value_attached(argv, "--against"))
    words = options.program[options.program[:1] == ["--"] :]
    if not words:
        raise UsageError("name the script to check, or a launch command after `--` (see `instep check --help`)")
    has_separator = argv[-len(words) - 1 : -len(words)] == ["--"]
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with Progress(sys.stderr) as progress:
            report = api.check(
                *([words] if has_separator else words),
                nproc=options.nproc_per_node,
                module=options.module,
                skip=[kind for kinds in options.skip for kind in kinds.split(",")],
                ignore=options.ignore,
                device=options.device,
                against=options.against,
                full_size=options.full_size,
                allow_network=options.allow_network,
                sandbox=not options.no_sandbox,
                resume_with=options.resume_with,
                timeout=options.timeout,
                progress=progress,
            )
    except CannotCheck as error:
        raise UsageError(str(error)) from None
    status = outputs.deliver(report, options)
    outputs.keep(report)
    return status


def _with_value_attached(argv: list[str], flag: str) -> list[str]:
    """argparse would take a value such as `--tp=1` for a flag. A script's own arguments are left alone."""
    for at, word in enumerate(argv[:-1]):
        if word == flag:
            attached = [*argv[:at], f"{flag}={argv[at + 1]}", *argv[at + 2 :]]
            return argv if _parser().parse_known_args(argv[:at])[0].program else attached
    return argv


def _parser() -> Parser:
    parser = Parser(
        prog="instep check",
        usage="%(prog)s [flags] (SCRIPT | -m MODULE | -- COMMAND) [ARGS...]",
        description="Run a few steps of a training script in a sandbox, on any machine, and name its faults.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--nproc-per-node", "--nproc_per_node", type=int, metavar="N", help="the number of ranks (default: 2)")
    add("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    add(
        "--skip",
        action="append",
        default=[],
        metavar="KIND",
        help="skip hang, drift, unrepeatable, data, rng, scaling or resume; may be repeated",
    )
    add(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="auto (the default) uses an idle GPU for each rank, or else simulates CUDA on the CPU",
    )
    add("--against", metavar="ARGS", help='arguments added for the single-process reference run, as in "--tp 1"')
    add("--full-size", action=argparse.BooleanOptionalAction, help="never scale a large Transformers model down")
    add("--allow-network", action="store_true", help="let the script reach the network; experiment trackers stay off")
    add("--no-sandbox", action="store_true", help="accept that the script's writes reach your real files")
    add(
        "--resume-with",
        metavar="ARGS",
        help='arguments that resume the script, such as --resume-with="--resume {checkpoint}"',
    )
    add(
        "--timeout",
        type=float,
        default=TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="time limit for each launch of the script (default: %(default)g)",
    )
    outputs.add_flags(parser)
    add(
        "program",
        nargs=argparse.REMAINDER,
        help="the script, or a command such as `accelerate launch`, and its arguments",
    )
    return parser
