"""The guard across hosts: two real launchers, and thousands of simulated ranks. Name parts to run only those.

The simulation replays what the watcher of a real two-rank job heard. The last rank says what rank 1 said, and every
other what rank 0 did. One process plays all the hosts, each with a connection of its own to a real TCPStore.
"""

import multiprocessing
import resource
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
from guarded import FAULTS, job, report_time, step_time
from harness import SCRIPTS, TORCHRUN, figure, run_parts
from msgspec.structs import replace
from torch.distributed import TCPStore

from instep.guard.events import RankJoined
from instep.guard.launcher import Watcher
from instep.guard.launcher.job import WatchedJob
from instep.guard.launcher.judge import JobJudge
from instep.guard.launcher.relay import Relay, Uplink, connect, interval
from instep.guard.messages import FindingMessage, TraceExcerpt, TraceRequest
from instep.instrument.environment import injecting
from instep.report import Finding

RANKS_A_HOST = 8


def overhear(fault):
    """Each rank's messages before the fault and after it, its trace excerpt, and the line that was blamed."""
    heard, receive = [], JobJudge.receive

    def note(judge, message, now):
        heard.append((time.time(), message))
        receive(judge, message, now)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(JobJudge, "receive", note):
        with (
            mock.patch("instep.guard.launcher.job.interval", lambda _: interval(4096)),
            Watcher(stop_on_drift=True) as watcher,
        ):
            variables = watcher.environment | injecting("instep.guard.in_rank.attach")
            with job(TORCHRUN, 1, SCRIPTS / "split.py", fault, cwd=folder, env=variables):
                assert watcher.halted.wait(120)
        split = float(Path(folder, "split").read_text())
    excerpts = {message.rank: message for _, message in reversed(heard) if isinstance(message, TraceExcerpt)}
    asked = min(when for when, message in heard if isinstance(message, TraceExcerpt))
    before = [message for when, message in heard if when < split]
    after = [message for when, message in heard if split <= when < asked]
    return before, after, excerpts, watcher.report.findings[0].locations[0].line


def as_said_by(rank, world, messages):
    def widened(channel):
        return replace(channel, listed=(0, world, 1), strided=True)

    for message in messages:
        if message.rank == (rank == world - 1):
            if isinstance(message, TraceExcerpt):
                calls = [replace(call, channel=widened(call.channel)) for call in message.calls]
                yield replace(message, rank=rank, calls=calls)
            else:
                yield replace(message, rank=rank, channels=[widened(each) for each in message.channels])


def play_hosts(address, world, before, after, excerpts, pipe):
    hosts = {
        Uplink(connect(address), "job", f"host{first}"): list(range(first, first + RANKS_A_HOST))
        for first in range(0, world, RANKS_A_HOST)
    }

    def tell(messages):
        for uplink, ranks in hosts.items():
            uplink.send(ranks, [said for rank in ranks for said in as_said_by(rank, world, messages)])

    tell(before)
    pipe.send("ready")
    pipe.recv()
    time.sleep(3 * interval(world))  # the longest that a watcher and its relay take to pass news on
    tell(after)
    while True:
        time.sleep(interval(world))
        for uplink, ranks in hosts.items():
            for ask in (each for each in uplink.receive() if isinstance(each, TraceRequest)):
                answers = [replace(excerpt, ask=ask.number) for excerpt in excerpts.values()]
                uplink.send(
                    ranks, [said for rank in {*ask.ranks} & {*ranks} for said in as_said_by(rank, world, answers)]
                )


def simulate(world, before, after, excerpts, line):
    """Seconds from the fault to its finding, and the judge's processor time in them and for each earlier message."""
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    address, (ours, theirs) = ("127.0.0.1", store.port), multiprocessing.Pipe()
    hosts = multiprocessing.get_context("spawn").Process(
        target=play_hosts, args=(address, world, before, after, excerpts, theirs), daemon=True
    )
    hosts.start()
    assert ours.poll(120)
    watched = WatchedJob(RankJoined("job", 0, world, 0, address, 0), JobJudge)
    watched.judge, watched.relay = JobJudge(world, stop_on_drift=True), Relay(address, "job", world, True, [])
    spent = time.process_time()
    watched.relay.start()
    while len(watched.judge.fates) < world:
        assert not watched.tick(time.monotonic(), False)
        time.sleep(0.05)
    routine = (time.process_time() - spent) / (world * sum(message.rank == 0 for message in before))
    start, spent, verdicts = time.monotonic(), time.process_time(), []
    ours.send("go")
    while not verdicts:
        assert time.monotonic() - start < 60
        time.sleep(0.005 if watched.urgent else 0.05)
        verdicts = [each for each in watched.tick(time.monotonic(), False) if isinstance(each, FindingMessage)]
    result = time.monotonic() - start, time.process_time() - spent, routine
    hosts.kill()
    watched.discard()
    finding = msgspec.json.decode(verdicts[0].finding, type=Finding)
    assert [each.line for each in finding.locations[:1]] == [line] and finding.ranks == [world - 1], finding
    return result


def scale():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for fault in FAULTS:
        heard = overhear(fault)
        (_, less, _), (delay, work, routine) = (simulate(world, *heard) for world in (1024, 4096))
        figure(f"4,096 ranks: from a {fault} to its finding", delay, "s", 5)
        figure("  the judge's processor time", work, "s", beside=f"{less:.2f} s at 1,024 ranks")
    figure("4,096 ranks: the judge's share of a core while all is well", 100 * routine * 4096 / interval(4096), "%")


PARTS = {name: partial(step_time, name, 2) for name in ("mlp", "transformer")}
PARTS |= {"report": partial(report_time, 2, 2), "scale": scale}

if __name__ == "__main__":
    run_parts(PARTS)
