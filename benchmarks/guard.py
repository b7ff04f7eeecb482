"""What `instep run` costs beside torchrun on 2 ranks, and how soon it reports. Name parts to run only those."""

import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, interleave, seconds

TWO = [*LOCAL, "--nproc-per-node", "2"]
LAUNCHERS = {"torchrun": [*TORCHRUN, *TWO], "instep": [*INSTEP, "run", *TWO]}
ROUNDS = int(os.environ.get("ROUNDS", 7))
STEPS = {
    "mlp": (600, 1.10),
    "transformer": (80, 1.015),
    "hot-loops": (400, 1.10),
    "many-collectives": (50, None),
    "many-tensors": (20, None),
}


def step_time(workload):
    steps, target = STEPS[workload]
    runs = {name: [] for name in LAUNCHERS}
    for _ in range(ROUNDS):
        for name, launcher in LAUNCHERS.items():
            runs[name].append(json.loads(execute([*launcher, SCRIPTS / "steps.py", workload, steps])))
    stock, ours = ({key: statistics.median(run[key] for run in each) for key in each[0]} for each in runs.values())
    ratios = sorted(b["mean"] / a["mean"] for a, b in zip(*runs.values(), strict=True))
    beside = f"torchrun {stock['mean'] * 1e3:.1f} ms; rounds {ratios[0]:.3f} to {ratios[-1]:.3f}"
    figure(f"{workload}: mean step", statistics.median(ratios), "x", target, beside)
    figure(f"{workload}: worst step", ours["worst"] * 1e3, "ms", beside=f"torchrun {stock['worst'] * 1e3:.1f} ms")
    figure(
        f"{workload}: launcher's share of a core",
        ours["launcher"] * 100,
        "%",
        beside=f"torchrun {stock['launcher']:.1%}",
    )
    figure(f"{workload}: more memory a rank", ours["memory"] - stock["memory"], "MB", 50)


def report_time():
    for fault in ("mismatch", "cycle"):
        delays = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                execute([*LAUNCHERS["instep"], "--json", "r.json", SCRIPTS / "split.py", fault], 1, cwd=folder)
                # The file is written again as the job ends, so this is an upper bound.
                delays.append(Path(folder, "r.json").stat().st_mtime - float(Path(folder, "split").read_text()))
        figure(f"from a {fault} to the final report", statistics.median(delays), "s", 0.5, f"worst {max(delays):.2f} s")


def start_up():
    def job(launcher):
        return seconds(partial(execute, [*launcher, SCRIPTS / "steps.py", "mlp", 1]))

    times = interleave({name: partial(job, launcher) for name, launcher in LAUNCHERS.items()}, ROUNDS)
    figure(
        "more time to start and end",
        times["instep"] - times["torchrun"],
        "s",
        0.5,
        f"torchrun {times['torchrun']:.2f} s",
    )
    for name, command in (
        ("instep --help", [*INSTEP, "--help"]),
        ("import instep", [sys.executable, "-c", "import instep"]),
    ):
        figure(name, interleave({name: partial(seconds, partial(execute, command))}, 9)[name], "s", 0.15)


def memory():
    stock = json.loads(execute([*LAUNCHERS["torchrun"], SCRIPTS / "endless.py", 20_000]))
    ours = json.loads(execute([*LAUNCHERS["instep"], SCRIPTS / "endless.py", 1_000_000]))
    for at, who in enumerate(["a rank", "the launcher"]):
        growth = f"{ours[-1][at] - ours[4][at]:+.1f} MB over the second half"
        figure(f"more memory in {who} after 1M collectives", ours[-1][at] - stock[-1][at], "MB", 50, growth)


PARTS = {name: partial(step_time, name) for name in STEPS} | {
    "report": report_time,
    "start": start_up,
    "memory": memory,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
