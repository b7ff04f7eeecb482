"""`instep run` itself, in real processes."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support.guarded_jobs import PRELUDE, TESTS
from support.launching import INSTEP, TORCHRUN, TWO, Launch, until

from instep.cli import main

RUN = [*INSTEP, "run", "--json", "report.json"]
SPLIT = PRELUDE + "if rank == 1:  # größer\n    dist.barrier()\ndist.all_reduce(torch.ones(1))\n"
SPAWNING = """
import os, torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for _ in range(2 + rank):
        dist.barrier()
    dist.all_reduce(torch.ones(1))
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""
WITNESS = """
import hashlib, re, threading, helper
path = [re.sub(r"/tmp\\w{8}$", "", each) for each in sys.path]  # torch 2.9 adds a temporary folder
model = DDP(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), helper.Gate()))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    model(torch.randn(4, 8) + rank).sum().backward()
    optimizer.step()
if rank == 0:
    print("weights", hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest())
    print(torch.rand(1).item(), sys.argv, path, __file__, __spec__, __doc__, threading.active_count())
    print([*globals()], os.environ["FROM_SITE"])
    dist.barrier()
    helper.fail(model)
dist.barrier()
time.sleep(60)
"""
HELPER = """
import torch
class Gate(torch.nn.Module):
    def forward(self, x):
        return x.relu() if x.sum() > 0 else -x
def fail(model):
    return [model(x) for x in [torch.ones(3)] if x is not None]
"""


@pytest.mark.not_gpu_like("the mode's own frames would show")
def test_a_healthy_job_has_the_bits_output_and_traceback_that_it_has_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + WITNESS)
    (tmp_path / "helper.py").write_text(HELPER)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os\nos.environ['FROM_SITE'] = 'yes'")
    stock, guarded = (
        Launch(tmp_path, *launcher, *TWO, "train.py", "--lr", "1", "--", "-h", PYTHONPATH="site").wait(1)
        for launcher in (TORCHRUN, RUN)
    )
    assert guarded.out.split("weights")[1] == stock.out.split("weights")[1] and "--lr" in stock.out
    tracebacks = [re.findall(r"^\[rank0\]:.*", each.err, re.M) for each in (stock, guarded)]
    assert tracebacks[0] == tracebacks[1] and "mat1 and mat2" in tracebacks[0][-1]
    assert not guarded.report["findings"]


def test_a_hang_in_a_file_as_users_save_it(tmp_path):
    script = tmp_path / "my modèle" / "entraîner .py"
    script.parent.mkdir()
    script.write_bytes(b"\xef\xbb\xbf" + (SPLIT + "print(os.environ['INSTEP_GUARD'])").replace("\n", "\r\n").encode())
    launch = Launch(tmp_path, *RUN, *TWO, "--max-restarts", "2", script, "--log", "1")
    folder = until(lambda: {each.environ().get("INSTEP_GUARD") for each in launch.processes()} - {None}).pop()
    launch.wait(1)
    place = launch.report["findings"][0]["locations"][0]
    assert (place["file"], place["line"], place["source"]) == ("my modèle/entraîner .py", 7, "if rank == 1:  # größer")
    assert launch.err.count("error[hang/") == 1 and "Traceback" not in launch.err
    assert not Path(folder).exists() and len(list(tmp_path.glob(".instep/*/report.json"))) == 1


def test_a_command_that_spawns_its_ranks(tmp_path):
    (tmp_path / "train.py").write_bytes(f"# coding: latin-1\n# é{SPAWNING}".encode("latin-1"))
    launch = Launch(tmp_path, *RUN, "--", sys.executable, "train.py").wait(1)
    assert "range(2 + rank)" in launch.report["findings"][0]["locations"][0]["source"]
    assert "Traceback" not in launch.err


@pytest.mark.slow
def test_a_loop_over_a_set(tmp_path):
    launch = Launch(tmp_path, *RUN, *TWO, TESTS / "corpus/metric-set-order/broken.py").wait(1)
    assert launch.report["findings"][0]["slug"] == "unordered-loop"


@pytest.mark.parametrize(("code", "status"), [("exit(7)", 7), ("import os; os.kill(os.getpid(), 15)", -15)])
def test_a_command_ends_as_its_job_did(tmp_path, code, status):
    launch = Launch(tmp_path, *RUN, "--", sys.executable, "-c", code).wait(status)
    assert "nothing was checked" in launch.err and not launch.report["passed"]


@pytest.mark.parametrize("mode", [TWO, ["--", *TORCHRUN, *TWO]], ids=["torchrun", "command"])
def test_a_job_that_is_told_to_end_gets_the_signal_and_is_not_blamed(tmp_path, mode):
    source = """
import signal
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(1))
dist.barrier()
open(f"ready{rank}", "w").close()
while not told:
    time.sleep(0.01)
time.sleep(0.3)
dist.all_reduce(torch.ones(1)) if rank else dist.all_reduce(torch.ones(1, dtype=torch.int32))
open(f"saved{rank}", "w").close()
"""
    (tmp_path / "train.py").write_text(PRELUDE + source)
    launch = Launch(tmp_path, *RUN, *mode, "train.py")
    until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    launch.process.send_signal(signal.SIGTERM)
    launch.wait(1)
    assert len(list(tmp_path.glob("saved*"))) == 2 and not launch.report["findings"]


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the launcher", "to all"])
def test_a_command_gets_a_signal_once(tmp_path, send):
    source = """
import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: print("requeue", flush=True))
print("ready", flush=True)
while not os.path.exists("end"):
    time.sleep(0.01)
time.sleep(0.5)
"""
    launch = Launch(tmp_path, *RUN, "--", sys.executable, "-c", source)
    until(lambda: "ready" in launch.out and any(each.name() == "cat" for each in launch.processes()))
    send(launch.process.pid, signal.SIGUSR1)
    until(lambda: "requeue" in launch.out)
    (tmp_path / "end").touch()
    assert launch.wait(0).out.count("requeue") == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", ["train.py", "-m train"])
def test_a_rank_that_exits_with_an_error_has_failed_and_is_no_hang(tmp_path, form):
    (tmp_path / "train.py").write_text(PRELUDE + "sys.exit(3) if rank else dist.barrier()")
    assert not Launch(tmp_path, *RUN, *TWO, *form.split()).wait(1).report["findings"]


@pytest.mark.slow
def test_a_restart_is_watched_afresh(tmp_path):
    source = """
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), 9) if rank else dist.all_reduce(torch.ones(1))
dist.barrier()
"""
    store = 'store=dist.FileStore("store" + os.environ["TORCHELASTIC_RESTART_COUNT"]), world_size=2'
    prelude = PRELUDE.replace('"gloo"', f'"gloo", {store}, rank=int(os.environ["RANK"])')
    (tmp_path / "train.py").write_text(prelude + source)
    launch = Launch(tmp_path, *RUN, *TWO, "--max-restarts", "1", "train.py").wait(0)
    assert not launch.report["findings"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "no script"),
        (["--nproc-per-node", "2"], "no script"),
        (["--nproc-per-node"], "expected one argument"),
        (["missing.py"], "no such file"),
        (["-m", "missing.train"], "no such module"),
        (["--frobnicate", __file__], "--frobnicate"),
        (["--nproc-per-node", "many", __file__], "many"),
        (["--nnodes", "0", __file__], "--nnodes"),
        (["--json", "/missing/report.json", __file__], "cannot write"),
        (["--", "missing-program"], "no such program"),
        (["--"], "no command"),
    ],
)
def test_wrong_usage_gets_one_line(words, told, capsys):
    before = dict(os.environ)
    assert main(["run", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert told in line and os.environ == before


@pytest.mark.parametrize(
    ("part", "title"),
    [
        ("hang", "error[hang/skipped-backward]"),
        pytest.param("silent", "error[scaling/", marks=pytest.mark.slow),
        pytest.param("resume", "error[resume/schedule-lost]", marks=pytest.mark.slow),
    ],
)
def test_demo(tmp_path, part, title):
    launch = Launch(tmp_path, *INSTEP, "demo", part).wait(0)
    assert title in launch.out + launch.err


COMPILED = """
from torch._dynamo.utils import counters
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    def forward(self, x, whole):
        for index, layer in enumerate(self.layers):
            x = layer(x).relu() if index else layer(x)
        if not whole and x.sum() > 0:
            dist.all_reduce(x.detach().clone())
        return sum([each.sum() for each in x if each.ndim and each.numel()])
for whole in True, False:
    model = torch.compile(DDP(Net()), backend="aot_eager") if not whole else DDP(
        torch.compile(Net(), backend="aot_eager", fullgraph=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    @torch.compile(backend="aot_eager")
    def update(loss):
        loss.backward()
        optimizer.step()
    for step in range(1500 if whole else 5):
        update(model(torch.ones(2, 4), whole))
if rank == 0:
    print(counters["stats"]["unique_graphs"], counters["frames"]["total"], sum(counters["graph_break"].values()))
"""


@pytest.mark.slow
@pytest.mark.not_gpu_like("the mode compiles nothing")
@pytest.mark.ci
def test_compiled_code_gets_no_extra_break_or_recompile(tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + COMPILED + "time.sleep(0.1)")
    stock, guarded = (Launch(tmp_path, *launcher, *TWO, "train.py").wait(0) for launcher in (TORCHRUN, RUN))
    ours, theirs = ([*map(int, each.out.split()[-3:])] for each in (guarded, stock))
    assert ours[0] == theirs[0] > 0 and ours[1] <= theirs[1] and ours[2] <= theirs[2]
    assert "hang" in guarded.report["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lightning-conditional-log", "accelerate-gather-on-main"])
def test_the_launchers_of_frameworks(tmp_path, case):
    script = TESTS / "corpus" / case / "broken.py"
    through = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", "0"]
    launch = Launch(
        tmp_path, *RUN, "--", sys.executable, *(through if "accelerate" in case else []), script, WORLD_SIZE="2"
    ).wait(1)
    assert launch.report["findings"][0]["slug"] == "split-branch"
