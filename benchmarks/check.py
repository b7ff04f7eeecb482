"""What `instep check` costs beside one plain torchrun, without namespaces, through a launcher, and as the job grows."""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, interleave, seconds

ROUNDS = int(os.environ.get("ROUNDS", 3))
SCRIPT = SCRIPTS / "classifier.py"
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
}
RESUMING = SCRIPTS / "resuming_classifier.py"
WITH_CHECKPOINTS = {
    "saving torchrun": [*TORCHRUN, *LOCAL, "--nproc-per-node", 2, RESUMING, SMALL, 3],
    "saving check": [*INSTEP, "check", RESUMING, SMALL, 3],
}
LONGEST = [*INSTEP, "check", SCRIPT, 5_700_000, 90]


def in_an_empty_folder(command):
    with tempfile.TemporaryDirectory() as folder:
        return execute(command, cwd=folder)


def main():
    if not re.search(r"passed: .*resume \(", in_an_empty_folder(WITH_CHECKPOINTS["saving check"])):
        raise SystemExit("the script that saves and resumes was not resumed")
    with tempfile.TemporaryDirectory() as folder:
        for name, method in ("check", "(an overlay)"), ("container", "(Landlock)"):
            if method not in execute(COMMANDS[name], cwd=folder):
                raise SystemExit(f"the two sandbox methods cannot be compared here: {name!r} did not use {method}")
        runs = {name: partial(seconds, partial(execute, command, cwd=folder)) for name, command in COMMANDS.items()}
        runs |= {name: partial(seconds, partial(in_an_empty_folder, each)) for name, each in WITH_CHECKPOINTS.items()}
        times = interleave(runs, ROUNDS)
        beside = f"{times['check']:.2f} s; torchrun {times['torchrun']:.2f} s"
        figure("instep check, against torchrun", times["check"] / times["torchrun"], "x", 2, beside)
        check, plain = times["saving check"], times["saving torchrun"]
        figure(
            "the same for a script that saves and resumes",
            check / plain,
            "x",
            2,
            f"{check:.2f} s; torchrun {plain:.2f} s",
        )
        beside = f"{times['container']:.2f} s"
        figure(
            "a check without namespaces, against one with them", times["container"] / times["check"], "x", 1.2, beside
        )
        beside = f"{times['larger']:.2f} s"
        figure("100 times the data, against the small check", times["larger"] / times["check"], "x", 1.5, beside)
        for name in (each for each in COMMANDS if each.startswith("through")):
            beside = f"{times[name]:.2f} s"
            figure(f"a check {name}, against that of the bare script", times[name] / times["check"], "x", 1.5, beside)
        longest = seconds(partial(execute, LONGEST, cwd=folder))
        figure("90 epochs of 80,000 steps on 5.7 million stored samples", longest, "s")


if __name__ == "__main__":
    main()
