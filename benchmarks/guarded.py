"""The two measures of the guard that are taken both on one host and on several: step time, and time to a report."""

import json
import os
import socket
import statistics
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, figure

from instep.guard.launcher import processes

RUN = [*INSTEP, "run"]
ROUNDS = int(os.environ.get("ROUNDS", 3))
BURSTS = 16
EARLY_STEPS = 64  # in which the guard samples more of the weights than in the rest of a job
FAULTS = "mismatch", "cycle", "drift"
# Steps in a burst, and the target.
WORKLOADS = {
    "mlp": (100, 1.05),
    "transformer": (10, 1.01),
    "hot-loops": (60, 1.05),
    "many-collectives": (5, None),
    "many-tensors": (2, None),
}
ON_GPU = {"gpu": (20, 1.01)}


@contextmanager
def job(launcher, hosts, *words, ranks=2, **options):
    """With two hosts, each has one rank and a launcher of its own, and they meet only through the store."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meet = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    places = [[*LOCAL, "--nproc-per-node", ranks]] if hosts == 1 else [[*meet, "--node-rank", node] for node in (0, 1)]
    options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    options["env"] = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | options.get("env", {})
    launchers = [psutil.Popen([*map(str, [*launcher, *place, *words])], **options) for place in places]
    try:
        yield launchers
    finally:
        for each in launchers:
            if each.poll() is None:
                processes.kill_tree(each.pid)
            each.wait()


def burst(launchers, steps):
    """Between its bursts a job is suspended, so that its watcher takes no time from the other job."""
    family = [each for launcher in launchers for each in (launcher, *launcher.children())]
    for each in family:
        each.resume()
    before = sum(launchers[0].cpu_times()[:2])
    print(steps, file=launchers[0].stdin, flush=True)
    timings = json.loads(next(line for line in launchers[0].stdout if line.startswith("{")))
    for each in family:
        each.suspend()
    return timings | {"launcher": sum(launchers[0].cpu_times()[:2]) - before}


def step_time(workload, hosts=1):
    steps, target = (WORKLOADS | ON_GPU)[workload]
    rounds = []
    for _ in range(ROUNDS):
        with ExitStack() as stack:
            jobs = []
            for launcher in TORCHRUN, RUN:
                jobs.append(stack.enter_context(job(launcher, hosts, SCRIPTS / "steps.py", workload)))
                burst(jobs[-1], max(2 * steps, EARLY_STEPS if target else 0))
            rounds.append([[burst(each, steps) for each in jobs] for _ in range(BURSTS)])

    def both(combine, key, among=rounds):
        return [combine(pair[side][key] for pairs in among for pair in pairs) for side in (0, 1)]

    ratios = sorted(ours / stock for stock, ours in (both(sum, "total", [pairs]) for pairs in rounds))
    total, worst, memory, spent = both(sum, "total"), both(max, "worst"), both(max, "memory"), both(sum, "launcher")
    name = workload + ", two hosts" * (hosts > 1)
    beside = f"torchrun {total[0] / (ROUNDS * BURSTS * steps) * 1e3:.1f} ms; rounds {ratios[0]:.3f} to {ratios[-1]:.3f}"
    figure(f"{name}: mean step", total[1] / total[0], "x", target, beside)
    figure(f"{name}: worst step", worst[1] * 1e3, "ms", beside=f"torchrun {worst[0] * 1e3:.1f} ms")
    share = f"torchrun {spent[0] / total[0]:.1%}"
    figure(f"{name}: launcher's share of a core", 100 * spent[1] / total[1], "%", beside=share)
    figure(f"{name}: more memory a rank", memory[1] - memory[0], "MB", 50)


def report_time(hosts, target):
    for fault in FAULTS:
        delays = []
        for _ in range(ROUNDS):
            words = "--stop-on", "drift", "--json", "report.json", SCRIPTS / "split.py", fault
            with tempfile.TemporaryDirectory() as folder, job(RUN, hosts, *words, cwd=folder) as launchers:
                assert [each.wait(120) for each in launchers] == [1] * hosts
                report = Path(folder, "report.json")
                assert json.loads(report.read_text())["findings"]
                # The file is written again once the job has ended, so this is an upper bound.
                delays.append(report.stat().st_mtime - float(Path(folder, "split").read_text()))
        name = f"from a {fault} to the final report" + ", two hosts" * (hosts > 1)
        figure(name, statistics.median(delays), "s", target, f"worst {max(delays):.2f} s")
