"""What a whole `instep check`, with its reference, costs: on a small script, a 2 x 2 mesh and a 27M-parameter GPT."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import psutil
from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, in_a_folder, interleave, run_parts, seconds

ROUNDS = int(os.environ.get("ROUNDS", 3))
SMALL = [SCRIPTS / "classifier.py", 2_000, 3]
SAMPLING_SECONDS = 0.5  # reading the page tables takes CPU time from the check


def memory_in_use():
    """Of all processes below this one. A page that several of them share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            used = process.memory_full_info()
            total += getattr(used, "pss", used.uss)
    return total


def against_torchrun(folder, what, at_most, nproc, script, flags=()):
    ranks = ["--nproc-per-node", nproc]
    commands = {"torchrun": [*TORCHRUN, *LOCAL, *ranks, *script], "check": [*INSTEP, "check", *ranks, *flags, *script]}
    runs = {name: partial(seconds, partial(execute, command, cwd=folder)) for name, command in commands.items()}
    times = interleave(runs, ROUNDS)
    beside = f"{times['check']:.2f} s; torchrun {times['torchrun']:.2f} s"
    figure(f"a whole check of {what}, against torchrun", times["check"] / times["torchrun"], "x", at_most, beside)


def small(folder):
    against_torchrun(folder, "a small script", 2, 2, SMALL)


def mesh(folder):
    against_torchrun(folder, "a small 2 x 2 job", 3, 4, [SCRIPTS / "mesh.py", 2], ["--against", 1])


def gpt(folder):
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        check = pool.submit(seconds, partial(execute, [*INSTEP, "check", SCRIPTS / "gpt.py"], cwd=folder))
        while not wait([check], SAMPLING_SECONDS).done:
            peak = max(peak, memory_in_use())
    figure("a whole check of a 27M-parameter GPT", check.result(), "s", 60)
    figure("its peak memory, over all processes", peak / 1e9, "GB", 4)


if __name__ == "__main__":
    run_parts({each.__name__: partial(in_a_folder, each) for each in (small, mesh, gpt)})
