"""What `instep check` costs beside one plain torchrun, without namespaces, through a launcher, and as the job grows.

Name parts to run only those.
"""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, interleave, run_parts, seconds

ROUNDS = int(os.environ.get("ROUNDS", 3))
SCRIPT = SCRIPTS / "classifier.py"
RESUMING = SCRIPTS / "resuming_classifier.py"
SMALL = 2_000
IN_A_CONTAINER = [sys.executable, "-IS", Path(__file__).parents[1] / "tests/support/container.py"]
ACCELERATE = ["accelerate", "launch", "--multi_gpu", "--num_processes=8"]
COMMANDS = {
    "torchrun": [*TORCHRUN, *LOCAL, "--nproc-per-node", 2, SCRIPT, SMALL, 3],
    "check": [*INSTEP, "check", SCRIPT, SMALL, 3],
    "container": [*IN_A_CONTAINER, *INSTEP, "check", SCRIPT, SMALL, 3],
    "through torchrun": [*INSTEP, "check", "--", "torchrun", "--nnodes=4", "--nproc-per-node=8", SCRIPT, SMALL, 3],
    "through accelerate": [*INSTEP, "check", "--", *ACCELERATE, SCRIPT, SMALL, 3],
    "through deepspeed": [*INSTEP, "check", "--", "deepspeed", "--num_gpus=8", "--no_local_rank", SCRIPT, SMALL, 3],
    "larger": [*INSTEP, "check", SCRIPT, 100 * SMALL, 3],
    "saving torchrun": [*TORCHRUN, *LOCAL, "--nproc-per-node", 2, RESUMING, SMALL, 3],
    "saving check": [*INSTEP, "check", RESUMING, SMALL, 3],
}
# What a check must print for its time to mean what the figure says.
EXPECTED = {"check": r"\(an overlay\)", "container": r"\(Landlock\)", "saving check": r"passed: .*resume \("}
LONGEST = [*INSTEP, "check", SCRIPT, 5_700_000, 90]


def in_an_empty_folder(command, expected=""):
    with tempfile.TemporaryDirectory() as folder:
        if not re.search(expected, execute(command, cwd=folder)):
            raise SystemExit(f"{command} did not print {expected!r}, so it cannot be compared here")


def against(base, *figures):
    """Each of the `figures` is a command's name, a title and a target."""
    names = [base, *(name for name, _, _ in figures)]
    runs = {name: partial(in_an_empty_folder, COMMANDS[name], EXPECTED.get(name, "")) for name in names}
    times = interleave({name: partial(seconds, run) for name, run in runs.items()}, ROUNDS)
    for name, title, target in figures:
        figure(title, times[name] / times[base], "x", target, f"{times[name]:.2f} s; {base} {times[base]:.2f} s")


def longest():
    taken = seconds(partial(in_an_empty_folder, LONGEST))
    figure("90 epochs of 80,000 steps on 5.7 million stored samples", taken, "s")


LAUNCHERS = [(name, f"a check {name}, against that of the bare script", 1.5) for name in COMMANDS if "through" in name]
PARTS = {
    "small": partial(against, "torchrun", ("check", "instep check, against torchrun", 2)),
    "resume": partial(against, "saving torchrun", ("saving check", "a check that resumes, against torchrun", 2)),
    "container": partial(against, "check", ("container", "a check without namespaces, against one with them", 1.2)),
    "larger": partial(against, "check", ("larger", "100 times the data, against the small check", 1.5)),
    "launchers": partial(against, "check", *LAUNCHERS),
    "longest": longest,
}

if __name__ == "__main__":
    run_parts(PARTS)
