"""What `instep run --record` costs at each depth, and `instep diff` on large records.

usage: record.py [recording] [wide] [diff]

Recording: the same script runs under every launcher at once, and they take turns of a few steps, so that a slow spell
of the machine hits all alike. The batch is chosen so that a step takes about 45 ms.
A figure is the median of the turns' ratios, and includes the guard.
Diff: the steps of a real record are repeated with fresh values. The time is the whole command's.
"""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path

import msgspec
import numpy as np
from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, figure, in_a_folder, run_parts

from instep.instrument import log
from instep.record import events

SCRIPT = SCRIPTS / "recorded_transformer.py"
TARGETS = {"step": 1.02, "module": 1.05, "op": 1.3}
WIDTHS = {"recording": 128, "wide": 256}  # 0.9M and 3.3M parameters
STEP_SECONDS = 0.045
# By default glibc hands memory back or not by the luck of each process's heap, which moves a step by several percent.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def start(stack, launcher, address, arguments):
    listener = stack.enter_context(Listener(str(address)))
    job = subprocess.Popen(
        [*launcher, *LOCAL, SCRIPT, address, *arguments], stderr=subprocess.DEVNULL, env=os.environ | STEADY_HEAP
    )
    stack.callback(job.wait, 60)
    return listener


def connect(stack, listener):
    connection = stack.enter_context(listener.accept())
    stack.callback(connection.send, None)
    connection.recv()
    return connection


def turn(connection, steps, batch):
    connection.send((steps, batch))
    return connection.recv()


def fitting_batch(connection):
    """The one whose step is nearest to the time that the targets are for."""
    turn(connection, 3, 1)
    seconds = {}
    for batch in range(1, 64):
        seconds[batch] = min(turn(connection, 1, batch) for _ in range(4))
        if seconds[batch] > STEP_SECONDS:
            break
    return min(seconds, key=lambda batch: abs(seconds[batch] - STEP_SECONDS))


def recording(folder, width, rounds=32):
    launchers = {"torchrun": TORCHRUN, "guard": [*INSTEP, "run"], "DebugMode": TORCHRUN}
    launchers |= {depth: [*INSTEP, "run", "--record", folder / depth, "--depth", depth] for depth in TARGETS}
    with ExitStack() as stack:
        started = {
            name: start(stack, each, folder / f"{name}.socket", [str(width), name]) for name, each in launchers.items()
        }
        jobs = {name: connect(stack, listener) for name, listener in started.items()}
        batch = fitting_batch(jobs["torchrun"])
        rows = [
            {name: turn(job, 1 if name == "DebugMode" else 3, batch) for name, job in jobs.items()}
            for _ in range(rounds)
        ]

    def ratio(name, base="torchrun"):
        return statistics.median(row[name] / row[base] for row in rows[2:])

    plain = statistics.median(row["torchrun"] for row in rows)
    figure(f"step of width {width} and batch {batch} under torchrun", 1000 * plain, "ms")
    figure("  instep run, without recording", ratio("guard"), "x")
    for depth, target in TARGETS.items():
        figure(f"  --depth {depth}", ratio(depth), "x", target, f"{ratio(depth, 'guard'):.3f}x of instep run alone")
    figure("  torch's DebugMode, hashing inputs and outputs", ratio("DebugMode"), "x")


def real_step(folder):
    """The start of a real record, all its sites and layouts, and its third step."""
    with ExitStack() as stack:
        listener = start(stack, [*INSTEP, "run", "--record", folder, "--depth", "op"], f"{folder}.socket", ["32"])
        turn(connect(stack, listener), 3, 2)
    begin, *entries = log.Reader(next(folder.glob(f"*{events.SUFFIX}")), events.LogEntry)
    chunks = [each for each in entries if isinstance(each, events.Events)]
    tables = [site for each in chunks for site in each.sites], [text for each in chunks for text in each.layouts]
    return begin, tables, [each for each in chunks if each.step == 2]


def lengthen(folder, step, operations, change=""):
    """`change` is "last" for another result in the last step, or "logging" for one more operation in each."""
    begin, (sites, layouts), chunks = step
    numbers = np.frombuffer(b"".join(each.ids for each in chunks), events.ID_TYPE)[::2]
    steps = -(-operations // sum(sites[number].kind == "op" for number in numbers))
    folder.mkdir()
    writer = log.Writer(folder / f"rank-0{events.SUFFIX}")
    writer.write(begin)
    tables = {"sites": [*sites, events.Site("op", "norm", decisive=False)], "layouts": layouts}
    for index in range(steps):
        for part, chunk in enumerate(chunks):
            ids, values = chunk.ids, np.frombuffer(chunk.values, events.VALUE_TYPE) * np.uint64(2 * index + 1)
            if change == "last" and index == steps - 1 and chunk.ends_step:
                values *= np.uint64(3)
            if change == "logging" and chunk.ends_step:
                ids += np.array([len(sites), 0], events.ID_TYPE).tobytes()
                values = np.append(values, np.array([index + 1, 0, 0, index + 2], events.VALUE_TYPE))
            number = index * len(chunks) + part
            writer.write(
                msgspec.structs.replace(chunk, number=number, step=index, ids=ids, values=values.tobytes(), **tables)
            )
            tables = {"sites": [], "layouts": []}
    writer.write(events.End(steps * len(chunks)))
    writer.close()
    return folder


def timed_diff(a, b, status):
    began = time.perf_counter()
    command = subprocess.Popen([*INSTEP, "diff", a, b], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=a.parent)
    _, ended, usage = os.wait4(command.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        raise SystemExit(f"diff of {a} and {b} did not exit {status}: {command.stderr.read()}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def diffing(folder):
    step = real_step(folder / "real")
    small, large = (lengthen(folder / f"a-{size}", step, size) for size in (10**6, 10**7))
    for change, status, name in (("", 0, "equal"), ("last", 1, "divergence at the end"), ("logging", 0, "B logs more")):
        with tempfile.TemporaryDirectory(dir=folder) as other:
            seconds, memory = timed_diff(small, lengthen(Path(other, "small"), step, 10**6, change), status)
            tenfold, more_memory = timed_diff(large, lengthen(Path(other, "large"), step, 10**7, change), status)
        figure(f"diff of a million operations, {name}", seconds, "s", 5)
        figure("  peak memory", memory, "MB", 200)
        figure("  ten million", tenfold / seconds, "x", 10, f"{tenfold:.1f} s, {more_memory:.0f} MB")


if __name__ == "__main__":
    recordings = {name: partial(in_a_folder, recording, width) for name, width in WIDTHS.items()}
    run_parts(recordings | {"diff": partial(in_a_folder, diffing)})
