"""Jobs on two hosts that share nothing but a network, and what may befall them."""

import itertools
import signal
import sys
import time

import pytest
from support import hosts as network
from support.guarded_jobs import PRELUDE
from support.launching import INSTEP, until

pytestmark = pytest.mark.skipif(not network.can_make_hosts(), reason="needs the right to make namespaces")
slow = pytest.mark.slow

RUN = [*INSTEP, "run", "--json", "report.json"]
TRAIN = """
import itertools, signal
signal.signal(signal.SIGUSR1, lambda *_: print("got SIGUSR1", flush=True))
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in itertools.count():
    if step == 20 and rank == world - 1 and sys.argv[1] == "hang":
        dist.barrier()
    model(torch.ones(4) * rank).sum().backward()
    optimizer.step()
    if step == 20 and rank == world - 1 and sys.argv[1] == "drift":
        model.module.weight.data.mul_(2)
    if step == 40:
        print("running", os.getpid(), flush=True)
    done = torch.tensor(int(step >= 40 and (sys.argv[1] != "wait" or os.path.exists("finish"))))
    dist.broadcast(done, 0)
    if done:
        break
    time.sleep(0.01)
print("finished", flush=True)
dist.destroy_process_group()
"""


@pytest.fixture
def hosts(tmp_path):
    made = network.pair(tmp_path)
    for host in made:
        (host.folder / "train.py").write_text(PRELUDE + TRAIN)
    yield made
    for host in made:
        host.close()


def start(hosts, how, what, *flags):
    """The ports are free, since each host has a network of its own."""
    if how == "srun":
        job = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        return [
            host.launch(*RUN, "--", sys.executable, "train.py", what, RANK=str(host.number), **job) for host in hosts
        ]
    meet = {
        "static": lambda host: ["--master-addr", "node0", "--node-rank", host.number],
        "c10d": lambda host: ["--rdzv-backend", "c10d", "--rdzv-endpoint", "node1:29400", "--rdzv-id", "job"],
    }
    return [host.launch(*RUN, "--nnodes", "2", *meet[how](host), *flags, "train.py", what) for host in hosts]


def running(hosts, how, *flags):
    launches = start(hosts, how, "wait", *flags)
    until(lambda: all("running" in launch.out for launch in launches))
    time.sleep(1.5)
    return launches


def finish(hosts, launches):
    (hosts[0].folder / "finish").touch()
    for launch in launches:
        assert "finished" in launch.wait(0).out and not launch.report["findings"]


def rank_of(launch):
    return next(each for each in launch.processes() if f"running {each.pid}" in launch.out)


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        ("static", "hang"),
        *(
            pytest.param(*each, marks=slow)
            for each in [("static", "drift"), *itertools.product(["srun", "c10d"], ["hang", "drift"])]
        ),
    ],
)
def test_a_fault_is_named_once_and_all_launchers_fail(hosts, how, fault):
    launches = [launch.wait(1) for launch in start(hosts, how, fault)]
    (finding,) = launches[0].report["findings"]
    assert {"hang": '== "hang"', "drift": "mul_(2)"}[fault] in finding["locations"][0]["source"]
    assert [launch.err.count(f"error[{fault}/") for launch in launches] == [1, 0]
    assert [(host.folder / ".instep").exists() for host in hosts] == [True, False]
    assert not any("Traceback" in launch.err for launch in launches)
    assert not any("instep" in host.shell("ls /dev/shm tmp") for host in hosts)


@slow
@pytest.mark.parametrize("how", ["static", "c10d", "srun"])
def test_a_healthy_job_passes_in_silence(hosts, how):
    for launch in start(hosts, how, "nothing"):
        assert launch.wait(0).report["passed"] == ["hang", "drift"] and "instep" not in launch.err


@slow
def test_a_killed_rank_is_named_and_the_job_restarts(hosts):
    launches = running(hosts, "c10d", "--max-restarts", "3")
    rank_of(launches[1]).kill()
    until(lambda: launches[1].out.count("running") == 2)
    finish(hosts, launches)
    assert "rank 1 failed first" in launches[0].err


@slow
def test_a_killed_watcher_does_not_touch_its_rank(hosts):
    launches = running(hosts, "srun")
    launches[1].process.kill()
    until(lambda: "host node1 (rank 1) is lost" in launches[0].err)
    finish(hosts, launches[:1])
    until(lambda: "finished" in launches[1].out)
    assert "rank 1 could not be watched" in launches[0].report["not_checked"][0]["reason"]
    assert "instep" not in hosts[1].shell("ls /dev/shm tmp")


@slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_host_that_goes_down_is_named(hosts, lost):
    launches = running(hosts, "static")
    hosts[lost].set_link("down")
    launches[lost].kill()
    survivor = launches[1 - lost]
    until(lambda: ["the host of rank 0 is lost", "host node1 (rank 1) is lost"][lost] in survivor.err)
    assert survivor.process.poll() is None
    survivor.process.terminate()
    assert not survivor.wait(1).report["findings"]


@slow
def test_a_partition_that_heals(hosts):
    launches = running(hosts, "static")
    hosts[1].set_link("down")
    until(lambda: "is lost" in launches[0].err)
    hosts[1].set_link("up")
    finish(hosts, launches)


@slow
def test_a_stopped_rank_is_pointed_out_and_may_go_on(hosts):
    launches = running(hosts, "static", "--explain-after", "2")
    rank_of(launches[1]).suspend()
    until(lambda: "it is stopped" in launches[0].err)
    rank_of(launches[1]).resume()
    finish(hosts, launches)


@slow
def test_a_stopped_watcher_stalls_nothing(hosts):
    launches = running(hosts, "srun")
    launches[0].process.send_signal(signal.SIGSTOP)
    (hosts[0].folder / "finish").touch()
    until(lambda: all("finished" in launch.out for launch in launches), 10)
    launches[0].process.send_signal(signal.SIGCONT)
    finish(hosts, launches)


@slow
def test_a_schedulers_signals_reach_the_job(hosts):
    launches = running(hosts, "srun")
    for launch in launches:
        launch.process.send_signal(signal.SIGUSR1)
    until(lambda: all("got SIGUSR1" in launch.out for launch in launches))
    launches[1].process.terminate()
    assert not launches[1].wait(-signal.SIGTERM).report["findings"]
    assert not launches[0].wait(1).report["findings"]


@slow
@pytest.mark.parametrize("damage", ["size=64k", "ro"])
def test_the_guard_does_without_shared_memory(hosts, damage):
    for host in hosts:
        host.shell(f"mount -o remount,{damage} /dev/shm")
    first, _ = (launch.wait(1) for launch in start(hosts, "srun", "hang"))
    assert first.report["findings"][0]["kind"] == "hang"


@slow
@pytest.mark.parametrize("room", ["64k", "1m"])
def test_a_full_disk_turns_the_guard_off(hosts, room):
    hosts[1].shell(f"mount -o remount,size=4k /dev/shm; mount -o remount,size={room} tmp")
    launches = start(hosts, "srun", "nothing")
    finish(hosts, launches)
    assert launches[1].err.count("instep:") == 1 and "the guard is off" in launches[1].err
    assert not any(launch.report["passed"] for launch in launches)


@slow
def test_a_read_only_folder_loses_only_the_saved_copy(hosts):
    hosts[0].shell("mkdir .instep; mount -t tmpfs -o ro tmpfs .instep")
    first, _ = (launch.wait(1) for launch in start(hosts, "srun", "hang"))
    assert "error[hang/" in first.err and "could not be saved" in first.err
