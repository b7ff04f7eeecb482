"""Exact beside DDP with `no_sync` on the same micro-batches, and Sampler beside DistributedSampler.

usage: exact.py [steps] [sum] [hosts] [calls] [fixed] [memory] [sampler] [shards] [wide] [helpers]

Ranks are forked processes with one thread each, on loopback. Both sides load through a DataLoader and step AdamW.
"""

import collections
import contextlib
import copy
import functools
import hashlib
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import psutil
import torch
import torch._dynamo  # once, and not in every rank
import torch.distributed as dist
import torch.nn.functional as F
from harness import SCRIPTS, figure, interleave, seconds
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset

import instep
from instep.exact import pool

RANKS = 2
MB = 1 << 20
FORK = multiprocessing.get_context("fork")


def on_ranks(count, function, *arguments, meanwhile=lambda processes: None):
    """Rank 0's result."""

    def rank_main(rank, store):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
        instep.seed(0)
        result = function(*arguments)
        dist.barrier()
        if rank == 0:
            results.put(result)

    results = FORK.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        processes = [FORK.Process(target=rank_main, args=(rank, f"{folder}/store")) for rank in range(count)]
        for process in processes:
            process.start()
        meanwhile(processes)
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit(f"{function.__name__} failed")
    return results.get()


def labelled(*shape, samples=1024):
    return TensorDataset(torch.randn(samples, *shape), torch.randint(10, (samples,)))


def mlp(width=1024, depth=4):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10)), labelled(width), 256


def convolutional():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 10))
    return model, labelled(3, 32, 32), 64


def transformer():
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, norm_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 128), *blocks, nn.Flatten(), nn.Linear(48 * 128, 10))
    return model, TensorDataset(torch.randint(1000, (1024, 48)), torch.randint(10, (1024,))), 16


def tiny():
    return nn.Linear(4, 10), labelled(4, samples=4096), RANKS


MODELS = {"MLP": mlp, "conv net": convolutional, "transformer": transformer}


def exact_steps(model, data, batch, shards, **options):
    run = instep.Exact(model, shards=shards, **options)
    optimizer, loader = torch.optim.AdamW(model.parameters(), fused=True), run.loader(data, batch, shuffle=True)
    while True:
        for step in loader:
            for x, y in step:
                run.backward(F.cross_entropy(model(x), y), weight=len(y))
            optimizer.step()
            optimizer.zero_grad()
            yield


def stock_steps(model, data, batch, shards, wrap=True):
    turns = shards // dist.get_world_size()
    model = DistributedDataParallel(model) if wrap else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(data, batch // shards, sampler=DistributedSampler(data))
    while True:
        for turn, (x, y) in enumerate(loader, 1):
            with model.no_sync() if wrap and turn % turns else contextlib.nullcontext():
                (F.cross_entropy(model(x), y) / turns).backward()
            if turn % turns == 0:
                optimizer.step()
                optimizer.zero_grad()
                yield


def race(loops, steps, rounds):
    """Milliseconds a step. Only Exact pays for deterministic kernels."""

    def measure(name):
        torch.set_deterministic_debug_mode("error" if name.startswith("exact") else "default")
        dist.barrier()
        return 1e3 * seconds(lambda: list(itertools.islice(loops[name], steps))) / steps

    measures = {name: lambda name=name: measure(name) for name in loops}
    interleave(measures, 2)
    return interleave(measures, rounds)


def three_ways(build, shards):
    model, data, batch = build()
    return {
        "ddp": stock_steps(copy.deepcopy(model), data, batch, shards),
        "exact": exact_steps(copy.deepcopy(model), data, batch, shards),
        "exact over gloo": exact_steps(copy.deepcopy(model), data, batch, shards, shared_memory=False),
    }


def steps():
    for (name, build), shards in itertools.product(MODELS.items(), (2, 8)):
        times = on_ranks(RANKS, lambda build=build, shards=shards: race(three_ways(build, shards), 3, 13))
        title, beside = f"step over DDP's, {name}, {shards} shards", f"DDP: {times['ddp']:.1f} ms"
        figure(f"{title}, one host", times["exact"] / times["ddp"], "x", 1.0, beside)
        figure(f"{title}, gloo", times["exact over gloo"] / times["ddp"], "x", 1.05, beside)


def fixed():
    """What a step of one tiny shard a rank takes beyond a plain loop that talks to nobody."""

    def work(ranks):
        model, data, _ = tiny()
        loops = three_ways(lambda: (model, data, ranks), ranks)
        return race(loops | {"plain": stock_steps(model, data, ranks, ranks, wrap=False)}, 150, 9)

    one, two = on_ranks(1, work, 1), on_ranks(RANKS, work, RANKS)
    for title, times, name, target in [
        ("one process", one, "exact", 0.3),
        ("one host", two, "exact", 0.3),
        ("gloo", two, "exact over gloo", None),
    ]:
        beside = f"DDP: {times['ddp'] - times['plain']:.3f} ms"
        figure(f"fixed cost a step over a plain loop, {title}", times[name] - times["plain"], "ms", target, beside)


def time_sums(megabytes):
    """From the last rank's leaving its shard, or entering all_reduce, to the result."""
    model = nn.ParameterList([torch.zeros(megabytes * MB // 4)])
    run, flat = instep.Exact(model, shards=RANKS), torch.zeros(megabytes * MB // 4)
    loader = iter(run.loader(range(1000), RANKS))

    def span(start):
        end = time.monotonic()
        return 1e3 * (instep.agree(end, "max") - instep.agree(start, "max"))

    def exact():
        model.zero_grad()
        for _ in next(loader):
            run.backward(model[0].sum())
            start = time.monotonic()
        return span(start)

    def gloo():
        start = time.monotonic()
        dist.all_reduce(flat)
        return span(start)

    return interleave({"exact": exact, "gloo": gloo}, 15)


def sums():
    for megabytes in (16, 64, 256):
        times = on_ranks(RANKS, time_sums, megabytes)
        beside = f"{times['exact']:.2f} ms; gloo: {times['gloo']:.2f} ms"
        figure(f"the sum over gloo's all_reduce, {megabytes} MB", times["exact"] / times["gloo"], "x", 0.25, beside)


def between_hosts():
    """Two network namespaces and one wire between them. The ring is gloo's all_reduce."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import hosts

    if not hosts.can_make_hosts():
        return print("bytes between hosts: not measured, since this user cannot make network namespaces")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pair = [stack.enter_context(contextlib.closing(host)) for host in hosts.pair(Path(folder))]
        jobs = [host.launch(sys.executable, SCRIPTS / "exact_host.py", host.number, f"{folder}/store") for host in pair]
        for job in jobs:
            if job.process.wait(150):
                raise SystemExit(job.err)
        found = json.loads(jobs[0].out)
    beside = f"{found['exact'] / MB:.1f} MB; ring: {found['ring'] / MB:.1f} MB"
    figure("bytes between 2 hosts of 4 ranks over a ring's", found["exact"] / found["ring"], "x", 1.15, beside)


def calls_in_a_step(buckets):
    """Of Python's functions and of built-in ones, on this rank."""
    weight, counts = nn.Parameter(torch.zeros(buckets * MB // 4)), collections.Counter()
    with instep.Exact([weight], shards=dist.get_world_size()) as run:
        for step in run.loader(range(3 * run.shards), run.shards):
            weight.grad = None
            sys.setprofile((lambda frame, event, argument: counts.update([event])) if run.step == 2 else None)
            for _ in step:
                run.backward(weight.sum())
            sys.setprofile(None)
    return counts


def calls():
    def work(hosts):
        os.environ["NCCL_HOSTID"], pool._LARGEST_BUCKET = str(dist.get_rank() * hosts // dist.get_world_size()), MB
        fewer, more = calls_in_a_step(6), calls_in_a_step(8)
        return (more["call"] - fewer["call"]) / 2, (more["c_call"] - fewer["c_call"]) / 2

    first = None
    for hosts, each in (2, 4), (2, 8), (2, 16):
        python, built_in = on_ranks(hosts * each, work, hosts)
        title = f"Python calls for a bucket, {hosts} hosts of {each} ranks"
        figure(title, python, "", first := first or python, f"and {built_in:g} of built-in functions")


def peak_megabytes(loop, shards):
    """The ranks' proportional set sizes together, so that a shared page counts once."""
    samples = []

    def sample(processes):
        with contextlib.suppress(psutil.Error):
            while all(process.is_alive() for process in processes):
                samples.append(sum(psutil.Process(process.pid).memory_full_info().pss for process in processes))
                time.sleep(0.005)

    def work():
        model, data, _ = mlp(1536, 12)
        list(itertools.islice(loop(model, data, 32, shards), 4))

    on_ranks(RANKS, work, meanwhile=sample)
    return max(samples) / MB


def memory():
    for each in (1, 2, 4, 8):
        own, ddp = (peak_megabytes(loop, each * RANKS) for loop in (exact_steps, stock_steps))
        beside = f"{own:.0f} MB; DDP: {ddp:.0f} MB"
        figure(f"peak memory over DDP's, {each} shards a rank", own / ddp, "x", 1.0 if each <= 4 else None, beside)


def sampler():
    def first_batch(kind):
        return lambda: list(itertools.islice(kind(range(10**8), 8, 0), 256))

    def stock():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return seconds(first_batch(DistributedSampler)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    stock_seconds, stock_kilobytes = on_ranks(1, stock)
    own = statistics.median(seconds(first_batch(instep.Sampler)) for _ in range(21))
    tracemalloc.start()
    first_batch(instep.Sampler)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    figure("first batch of 1e8 samples, time", 1e3 * own, "ms", 1, f"DistributedSampler: {stock_seconds:.1f} s")
    figure("first batch of 1e8 samples, memory", peak / MB, "MB", 1, f"DistributedSampler: {stock_kilobytes >> 10} MB")


def shards():
    def work(build):
        model, data, batch = build()
        loops = {f"exact {count}": exact_steps(copy.deepcopy(model), data, batch, count) for count in (1, 2, 8, 16)}
        return batch, race(loops | {"plain": stock_steps(model, data, batch, 1, wrap=False)}, 1, 5)

    for name, build in MODELS.items():
        batch, times = on_ranks(1, work, build)
        plain = times.pop("plain")
        for loop, milliseconds in times.items():
            title = f"one process over one big batch, {name}, {batch} in {loop.split()[1]} shards"
            figure(title, milliseconds / plain, "x", None, f"one batch: {plain:.1f} ms")


def wide():
    """Many tensors, which cost Python time each, and many ranks."""

    def deep():
        return *mlp(32, 1000)[:2], 64

    for title, ranks, build in [("2,002 small tensors", RANKS, deep), ("MLP on 8 ranks", 8, mlp)]:
        times = on_ranks(ranks, lambda build=build: race(three_ways(build, 8), 1, 5))
        for name, transport in [("exact", "one host"), ("exact over gloo", "gloo")]:
            beside = f"DDP: {times['ddp']:.1f} ms"
            figure(f"step over DDP's, {title}, {transport}", times[name] / times["ddp"], "x", None, beside)


def helper_pairs():
    """Each name beside what a script would do without it."""
    indices, model, flag = range(10**6), mlp(256)[0], torch.ones(1)
    deep, data = mlp(32, 1000)[0], labelled(256, samples=20_000)
    run = instep.Exact(model)

    def exhaust(items):
        collections.deque(items, 0)

    @torch.no_grad()
    def gathered():
        loader = DataLoader(data, 256 // RANKS, sampler=DistributedSampler(data, shuffle=False))
        own = torch.cat([model(x) for x, _ in loader])
        dist.all_gather([torch.empty_like(own) for _ in range(RANKS)], own)

    def broadcast():
        box = [list(RandomSampler(indices)) if run.rank == 0 else None]
        dist.broadcast_object_list(box)
        exhaust(box[0][run.rank :: RANKS])

    def hashed():
        digest = hashlib.sha256()
        for tensor in model.state_dict().values():
            digest.update(tensor.numpy())

    return {
        "Sampler, an epoch of 1e6, over DistributedSampler": (
            lambda: exhaust(instep.Sampler(indices)),
            lambda: exhaust(DistributedSampler(indices)),
        ),
        "distribute, 1e6 samples, over one broadcast list": (
            lambda: exhaust(instep.distribute(RandomSampler(indices))),
            broadcast,
        ),
        "run.map, 20,000 samples, over a loop and all_gather": (
            lambda: run.map(lambda batch: model(batch[0]), data, 256),
            gathered,
        ),
        "agree, 100 times, over all_reduce": (
            lambda: [instep.agree(flag) for _ in range(100)],
            lambda: [dist.all_reduce(flag.clone()) for _ in range(100)],
        ),
        "keep, 2,002 tensors, over 0 * sum": (
            lambda: instep.keep(flag, deep).backward(),
            lambda: sum(0 * each.sum() for each in deep.parameters()).backward(),
        ),
        "fingerprint over SHA-256": (lambda: instep.fingerprint(model), hashed),
        "Exact(), 2,002 tensors, over DDP()": (
            lambda: instep.Exact(deep).close(),
            lambda: DistributedDataParallel(deep),
        ),
    }


def helpers():
    def timed(action):
        dist.barrier()
        return 1e3 * seconds(action)

    def work():
        return {
            title: interleave({"own": functools.partial(timed, own), "stock": functools.partial(timed, stock)}, 3)
            for title, (own, stock) in helper_pairs().items()
        }

    for title, times in on_ranks(RANKS, work).items():
        target = 1.1 if title.startswith(("distribute", "run.map")) else None
        beside = f"{times['own']:.2f} ms; stock: {times['stock']:.2f} ms"
        figure(title, times["own"] / times["stock"], "x", target, beside)


SECTIONS = {
    "steps": steps,
    "sum": sums,
    "hosts": between_hosts,
    "calls": calls,
    "fixed": fixed,
    "memory": memory,
    "sampler": sampler,
    "shards": shards,
    "wide": wide,
    "helpers": helpers,
}

if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
