"""What `instep run` costs beside torchrun on 2 ranks, and how soon it reports. Name parts to run only those."""

import json
import sys
from functools import partial

from guarded import ROUNDS, RUN, WORKLOADS, report_time, step_time
from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, interleave, seconds

TWO = [*LOCAL, "--nproc-per-node", "2"]


def start_up():
    words = [*TWO, SCRIPTS / "steps.py", "mlp"]
    launchers = {"torchrun": TORCHRUN, "instep": RUN}
    jobs = {name: partial(seconds, partial(execute, [*each, *words], input="1")) for name, each in launchers.items()}
    stock, ours = interleave(jobs, 2 * ROUNDS + 1).values()
    figure("more time to start and end", ours - stock, "s", 0.5, f"torchrun {stock:.2f} s")
    quick = {"instep --help": [*INSTEP, "--help"], "import instep": [sys.executable, "-c", "import instep"]}
    for name, time in interleave({name: partial(seconds, partial(execute, quick[name])) for name in quick}, 9).items():
        figure(name, time, "s", 0.15)


def memory():
    stock = json.loads(execute([*TORCHRUN, *TWO, SCRIPTS / "endless.py", 20_000]))
    ours = json.loads(execute([*RUN, *TWO, SCRIPTS / "endless.py", 1_000_000]))
    for at, who in enumerate(["a rank", "the launcher"]):
        growth = f"{ours[-1][at] - ours[4][at]:+.1f} MB over the second half"
        figure(f"more memory in {who} after 1M collectives", ours[-1][at] - stock[-1][at], "MB", 50, growth)


PARTS = {name: partial(step_time, name) for name in WORKLOADS}
PARTS |= {"report": partial(report_time, 1, 0.5), "start": start_up, "memory": memory}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
