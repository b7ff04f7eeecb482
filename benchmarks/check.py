"""What `instep check` costs beside one plain torchrun, and how that grows with the job."""

import os
import tempfile
from functools import partial

from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, interleave, seconds

ROUNDS = int(os.environ.get("ROUNDS", 5))
SCRIPT = SCRIPTS / "classifier.py"
SMALL = 2_000
COMMANDS = {
    "torchrun": [*TORCHRUN, *LOCAL, "--nproc-per-node", 2, SCRIPT, SMALL, 3],
    "check": [*INSTEP, "check", SCRIPT, SMALL, 3],
    "larger": [*INSTEP, "check", SCRIPT, 100 * SMALL, 3],
}
LONGEST = [*INSTEP, "check", SCRIPT, 5_700_000, 90]


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: partial(seconds, partial(execute, command, cwd=folder)) for name, command in COMMANDS.items()}
        times = interleave(runs, ROUNDS)
        beside = f"{times['check']:.2f} s; torchrun {times['torchrun']:.2f} s"
        figure("instep check, against torchrun", times["check"] / times["torchrun"], "x", 2, beside)
        beside = f"{times['larger']:.2f} s"
        figure("100 times the data, against the small check", times["larger"] / times["check"], "x", 1.5, beside)
        longest = seconds(partial(execute, LONGEST, cwd=folder))
        figure("90 epochs of 80,000 steps on 5.7 million stored samples", longest, "s")


if __name__ == "__main__":
    main()
