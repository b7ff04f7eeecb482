"""What `instep run` costs beside torchrun, and how soon it reports. Name parts to run only those."""

import json
import os
import sys
import time
from contextlib import ExitStack
from functools import partial

import source_tree
from guarded import EARLY_STEPS, ROUNDS, RUN, WORKLOADS, burst, job, report_time, step_time
from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, in_a_folder, interleave, run_parts, seconds

TWO = [*LOCAL, "--nproc-per-node", "2"]
ON_EIGHT = {"mlp": (16, 8), "transformer": (2, 8)}  # steps in a burst, and bursts
SOURCE_LINES = 2_000, 200_000


def start_up():
    words = [*TWO, SCRIPTS / "steps.py", "mlp"]
    launchers = {"torchrun": TORCHRUN, "instep": RUN}
    jobs = {name: partial(seconds, partial(execute, [*each, *words], input="1")) for name, each in launchers.items()}
    stock, ours = interleave(jobs, 2 * ROUNDS + 1).values()
    figure("more time to start and end", ours - stock, "s", 0.5, f"torchrun {stock:.2f} s")
    quick = {"instep --help": [*INSTEP, "--help"], "import instep": [sys.executable, "-c", "import instep"]}
    for name, taken in interleave({name: partial(seconds, partial(execute, quick[name])) for name in quick}, 9).items():
        figure(name, taken, "s", 0.15)


def memory():
    stock = json.loads(execute([*TORCHRUN, *TWO, SCRIPTS / "endless.py", 20_000]))
    ours = json.loads(execute([*RUN, *TWO, SCRIPTS / "endless.py", 1_000_000]))
    for at, who in enumerate(["a rank", "the launcher"]):
        growth = f"{ours[-1][at] - ours[4][at]:+.1f} MB over the second half"
        figure(f"more memory in {who} after 1M collectives", ours[-1][at] - stock[-1][at], "MB", 50, growth)


def eight_ranks():
    """One pair of jobs trains the workloads one after the other, since most of the time goes into starting 16 ranks."""
    with ExitStack() as stack:
        jobs, starts = [], []
        for launcher in TORCHRUN, RUN:
            began = time.perf_counter()
            jobs.append(stack.enter_context(job(launcher, 1, SCRIPTS / "steps.py", *ON_EIGHT, ranks=8)))
            burst(jobs[-1], 1)
            starts.append(time.perf_counter() - began)
        figure("8 ranks: until the first step ends", starts[1] / starts[0], "x", beside=f"torchrun {starts[0]:.1f} s")
        for workload, (steps, bursts) in ON_EIGHT.items():
            for each, first_steps in zip(jobs, (2 * steps, EARLY_STEPS), strict=True):
                burst(each, first_steps)
            pairs = [[burst(each, steps)["total"] for each in jobs] for _ in range(bursts)]
            stock, ours = map(sum, zip(*pairs, strict=True))
            ratios = sorted(pair[1] / pair[0] for pair in pairs)
            beside = f"torchrun {stock / (steps * bursts) * 1e3:.1f} ms; bursts {ratios[0]:.3f} to {ratios[-1]:.3f}"
            figure(f"8 ranks, {workload}: mean step", ours / stock, "x", beside=beside)
            for each in jobs:
                print(0, file=each[0].stdin, flush=True)  # on to the next workload


def sources(folder):
    """A job of one step on 2 ranks that imports all of a tree. Each launcher has a copy, without bytecode at first."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    for lines in SOURCE_LINES:
        runs = {}
        for name, launcher in {"torchrun": TORCHRUN, "instep": RUN}.items():
            script = source_tree.write(folder / f"{name}-{lines}", lines)
            runs[name] = partial(seconds, partial(execute, [*launcher, *TWO, script], env=variables))
        for which in "first", "later":
            stock, ours = interleave(runs, 1).values()
            beside = f"{ours:.1f} s; torchrun {stock:.1f} s"
            figure(f"{lines:,} lines of source: a {which} run", ours / stock, "x", beside=beside)


PARTS = {name: partial(step_time, name) for name in WORKLOADS}
PARTS |= {"report": partial(report_time, 1, 0.5), "start": start_up, "memory": memory}
PARTS |= {"eight": eight_ranks, "sources": partial(in_a_folder, sources)}

if __name__ == "__main__":
    run_parts(PARTS)
