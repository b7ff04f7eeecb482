"""Runs a script under the real probes and watchers, without the seconds that a launcher takes to start."""

import json
import os
import sys
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil
from support import gpu_like
from torch.distributed import TCPStore

from instep.guard.launcher import Listener, Watcher, processes
from instep.instrument.environment import injecting
from instep.report import Report

TESTS = Path(__file__).parents[1]
SERVER = Path(__file__).with_name("guard_fork_server.py")
PRELUDE = """\
import os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
"""
JOB = "job = lambda: sys.modules['instep.guard.in_rank.attach']._membership._guard.job\n"  # the guard's own state


@dataclass
class Outcome(Listener):
    report: Report = field(default_factory=Report)
    statuses: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    output: str = ""
    halted: bool = False

    def noticed(self, text):
        self.notices.append(text)

    def halt(self, ranks):
        self.halted = True
        processes.kill(ranks)

    @property
    def finding(self):
        assert len(self.report.findings) == 1, self
        return self.report.findings[0]

    def assert_blames(self, slug, text):
        assert (self.finding.slug, self.finding.severity) == (slug, "error"), self
        assert text in self.finding.locations[0].source, self

    def assert_clean(self, passed=("hang",)):
        assert not (self.report.findings or self.notices or self.halted or any(self.statuses)), self
        assert not any("the guard failed" in each.reason for each in self.report.not_checked), self
        assert set(passed) <= set(self.report.passed), self


class Jobs:
    def __init__(self, like_gpu=False):
        with mock.patch.dict(os.environ, gpu_like.environment() if like_gpu else {}):
            environment = (
                os.environ | injecting("instep.guard.in_rank.attach") | {"INSTEP_GUARD": "", "OMP_NUM_THREADS": "1"}
            )
        command = [sys.executable, "-c", SERVER.read_text()]  # as a file it would count as user code
        self.server = psutil.Popen(command, env=environment, stdin=-1, stdout=-1, text=True)

    def close(self):
        processes.kill_tree(self.server.pid)
        self.server.communicate()

    def run(self, folder, source, *arguments, world=2, hosts=1, prelude=PRELUDE, **options):
        """With several `hosts`, each has its own watcher, and they meet only through the job's store."""
        script, outcome, local = folder / "train.py", Outcome(), world // hosts
        script.write_text(prelude + textwrap.dedent(source))
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        common = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "WORLD_SIZE": str(world),
            "LOCAL_WORLD_SIZE": str(local),
            "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with ExitStack() as stack:
            watchers = [stack.enter_context(Watcher(outcome, **options)) for _ in range(hosts)]
            ranks = [
                common | watchers[rank // local].environment | {"RANK": str(rank), "LOCAL_RANK": str(rank % local)}
                for rank in range(world)
            ]
            request = {"folder": str(folder), "script": str(script), "arguments": arguments, "ranks": ranks}
            print(json.dumps(request), file=self.server.stdin, flush=True)
            outcome.statuses = json.loads(self.server.stdout.readline())
        assert all(watcher.report == watchers[0].report for watcher in watchers), [each.report for each in watchers]
        outcome.report = watchers[0].report
        outcome.output = "".join((folder / f"rank{rank}.log").read_text() for rank in range(world))
        return outcome
