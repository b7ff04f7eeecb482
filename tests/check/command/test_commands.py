"""Whole checks of launch commands. Each script asserts what its launcher should have given it."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.container import IN_A_CONTAINER
from support.launching import INSTEP, Launch, until
from support.sandboxing import driving, state_of

import instep
from instep.check import driver
from instep.check.sandbox import box
from instep.report import terminal

pytestmark = pytest.mark.slow

CASE = Path(__file__).parents[2] / "corpus" / "missing-set-epoch"
BROKEN, FIXED = ((CASE / name).read_text() for name in ("broken.py", "fixed.py"))
TORCHRUN = Path(sysconfig.get_path("scripts"), "torchrun")
ACCELERATED = """
import os, torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator()
assert accelerator.num_processes <= 2 and accelerator.mixed_precision == "bf16", accelerator.state
assert accelerator.distributed_type == os.environ["EXPECTED"], accelerator.state
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
loader = DataLoader(torch.randn(32, 4), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for epoch in range(2):
    for x in loader:
        accelerator.backward(model(x.to(next(model.parameters()).dtype)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Writes the files, asks `data` of a command, and sees that no real file has changed."""
    monkeypatch.chdir(tmp_path)

    def run(command, files, **options):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        before = state_of(tmp_path)
        skip = {*driver.QUESTIONS} - {"data"}
        report = instep.check(command.split(), **{"skip": skip, "timeout": 100, **options})
        print(terminal.report_text(report).plain)
        assert state_of(tmp_path) == before
        return report

    return run


@pytest.fixture(
    params=[pytest.param("overlay", marks=pytest.mark.ci), pytest.param("landlock", marks=pytest.mark.ci), "read-only"]
)
def by_each_method(request, monkeypatch):
    monkeypatch.setattr(box, "_methods", lambda: [request.param])


def expecting(condition, script=FIXED):
    return f"import os, sys\nassert {condition}, (sys.argv, os.getcwd())\n{script}"


def said(report):
    return "\n".join([*report.remarks, *(each.reason for each in report.not_checked if not each.waived)])


@pytest.mark.ci
def test_torchrun_on_many_nodes(check):
    command = (
        "torchrun --nnodes 4 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint localhost:1 train.py --key k3y"
    )
    report = check(command, {"train.py": expecting("sys.argv[1:] == ['--key', 'k3y']", BROKEN)})
    assert [(each.slug, each.locations[0].file) for each in report.errors] == [("same-order", "train.py")]
    assert "torchrun starts train.py as 32 processes on 4 nodes; it was checked on 2 ranks" in said(report)
    assert "k3y" not in said(report)


@pytest.mark.parametrize(
    ("command", "argument"),
    [
        ("python -u train.py", "[]"),
        ("python -m train", "[]"),
        ("python -m torch.distributed.run --nproc-per-node gpu -m train", "[]"),
        ("python -m torch.distributed.launch --nproc_per_node 4 train.py", "['--local-rank=' + os.environ['RANK']]"),
        ("deepspeed --num_gpus 8 train.py x", "['--local_rank=' + os.environ['RANK'], 'x']"),
        ("torchrun --nproc-per-node 2 --no-python bash each.sh", "['y']"),
        ("A=y mpirun -np 4 --mca a b -x A bash each.sh", "['y']"),
        ("bash by_hand.sh", "[]"),
        ("python spawning.py", "[]"),
    ],
)
def test_each_way_to_start_a_script(check, command, argument):
    files = {
        "train.py": expecting(f"sys.argv[1:] == {argument}"),
        "each.sh": "exec python train.py y",
        "by_hand.sh": "export WORLD_SIZE=2\nfor RANK in 0 1; do RANK=$RANK python train.py & done",
        "spawning.py": (
            "import multiprocessing, os, runpy\n"
            "def work(rank):\n"
            "    os.environ.update(RANK=str(rank), WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT='29511')\n"
            "    runpy.run_path('train.py')\n"
            "if __name__ == '__main__':\n"
            "    ranks = [multiprocessing.Process(target=work, args=[rank]) for rank in range(2)]\n"
            "    [each.start() for each in ranks], [each.join() for each in ranks]\n"
        ),
    }
    report = check(command, files)
    assert report.ok and report.examined["data"].startswith("2 ranks")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("MULTI_GPU", "", marks=pytest.mark.ci),
        ("FSDP", "fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: NO_WRAP, fsdp_reshard_after_forward: true}"),
        (
            "DEEPSPEED",
            "deepspeed_config: {zero_stage: 2, deepspeed_multinode_launcher: pdsh, deepspeed_hostfile: hosts}",
        ),
    ],
    ids=["ddp", "fsdp", "deepspeed"],
)
def test_accelerate_keeps_its_config(check, monkeypatch, kind, settings):
    monkeypatch.setenv("EXPECTED", kind)
    config = (
        f"compute_environment: LOCAL_MACHINE\ndistributed_type: {kind}\nnum_machines: 2\nnum_processes: 16\n"
        f"machine_rank: 0\nmain_process_ip: 127.0.0.1\nmain_process_port: 29512\n{settings}"
    )
    files = {"train.py": ACCELERATED, "config.yaml": config, "hosts": "one.invalid slots=8\ntwo.invalid slots=8\n"}
    report = check("accelerate launch --config_file config.yaml --mixed_precision bf16 train.py", files, skip=[])
    assert report.ok and {"data", "scaling"} <= {*report.passed} and "as 16 processes on 2 nodes" in said(report)


def test_a_batch_script_that_prepares_trains_and_evaluates(check, by_each_method):
    bystander = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    batch = f"""#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node 1
#SBATCH --gres=gpu:a100:8
set -euo pipefail
module load cuda
nvidia-smi
kill {bystander.pid}
sleep 100 &
kill $!
wait
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export PYTHONPATH=$PWD/lib STAGE=one
rm -rf old
mkdir -p runs/1/data
python prepare.py runs/1/data/rows
cd runs/1
printf '#!/bin/sh\\necho 5 > five\\n' > made.sh
chmod +x made.sh
./made.sh
srun --label -c 4 {TORCHRUN} --nnodes $SLURM_NNODES --nproc-per-node $SLURM_GPUS_ON_NODE --rdzv-endpoint $head:1 \\
    ../../train.py "$(pwd)"
cp model.pt final.pt
cp checkpoint-5000.pt best.pt
cd ../..
python evaluate.py
sbatch job.sh
"""
    found = (
        "__import__('helper') and os.environ['STAGE'] == 'one' and not os.path.exists('../../old')"
        " and open('data/rows').read() + open('five').read() == 'rows5\\n' and sys.argv[1] == os.getcwd()"
        " and (os.environ['SLURM_PROCID'], os.environ['SLURM_NNODES']) == (os.environ['RANK'], '1')"
    )
    files = {
        "job.sh": batch,
        "old/model.pt": "precious",
        "lib/helper.py": "",
        "prepare.py": "import sys\nopen(sys.argv[1], 'x').write('rows')",
        "train.py": expecting(found, FIXED.replace("del model", "rank or torch.save(model.state_dict(), 'model.pt')")),
        "evaluate.py": "import torch\ntorch.load('runs/1/final.pt')\ntorch.nn.Linear(1, 1)",
    }
    try:
        report = check("bash job.sh", files)
        assert bystander.poll() is None
    finally:
        bystander.communicate(b"\n")
    assert report.ok and "data" in report.passed
    for words in "16 processes on 2 nodes", "evaluate.py does not train", "job failed at job.sh:23", "were not sent":
        assert words in said(report)


def test_a_second_job_is_checked_on_what_the_first_left(check):
    first = FIXED.replace("del model", "rank or torch.save({}, 'first.pt')")
    files = {"first.py": first, "second.py": expecting("os.path.exists('first.pt')", BROKEN)}
    report = check("sh run.sh", files | {"run.sh": "torchrun first.py && torchrun second.py"})
    assert [each.locations[0].file for each in report.errors] == ["second.py"]
    assert report.examined["hang"].count("2 ranks") == 2


def test_a_step_with_a_model_runs_in_full_before_the_job(check):
    embed = """
import torch
model = torch.nn.Linear(1, 1).cuda()
with torch.no_grad(), open("rows", "x") as file:
    print(len([model(x.cuda()) for x in torch.utils.data.DataLoader(torch.ones(500, 1))]), file=file)
"""
    files = {"embed.py": embed, "train.py": expecting("open('rows').read() == '500\\n'")}
    report = check("bash run.sh", files | {"run.sh": "set -e\npython embed.py\ntorchrun train.py"})
    assert report.ok and "embed.py does not train" in said(report)


def test_a_failed_step_is_named_when_the_job_then_crashes(check):
    files = {"run.sh": "cp missing.txt rows\ntorchrun --nproc-per-node 8 train.py", "train.py": "open('rows')"}
    report = check("bash run.sh", files)
    assert report.exit_status == 3 and "a step of the command failed at run.sh:1" in said(report)


def test_a_script_that_needs_the_commands_ranks_gets_them(check):
    files = {"train.py": expecting("os.environ['WORLD_SIZE'] == '4'")}
    report = check("torchrun --nproc-per-node 4 train.py", files)
    assert report.ok and "on 4 ranks of one node, as it failed on 2" in said(report)
    report = check("torchrun --nproc-per-node 4 train.py", files, nproc=2)
    assert report.exit_status == 3 and "in place of the command's 4" in said(report)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param("echo > model.pt", "the command starts no training job", marks=pytest.mark.ci),
        ("set -e\ncat missing.txt\ntorchrun train.py", "before it started a training job, the command exited"),
        ("ssh node.invalid torchrun train.py", "does not run `ssh`"),
        ("sleep 100; true", "running sleep"),
        ("python -c 'import torch; torch.ones(1, requires_grad=True).sum().backward()'", "put that code in a file"),
        (
            f"PYTHONPATH={sysconfig.get_path('purelib')} python -S -c 'import time, torch; time.sleep(100)'",
            "is not the Python that runs instep",
        ),
    ],
    ids=["none", "fails", "remote", "endless", "inline", "another Python"],
)
def test_a_command_without_a_job_is_no_pass(check, text, reason):
    report = check("./run.sh", {"run.sh": text, "train.py": FIXED}, timeout=1 if "sleep" in reason else 100)
    assert report.exit_status == 3 and not report.passed and reason in said(report) + report.traceback


def test_later_steps_reach_no_service_even_if_the_job_may(check, by_each_method):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        call = f"echo {{}} > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        files = {"run.sh": f"{call.format('before')}\ntorchrun train.py\n{call.format('after')}", "train.py": FIXED}
        assert check("bash run.sh", files, allow_network=True).ok
        with server.accept()[0] as first:
            assert first.recv(10) == b"before\n"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_surrounding_job_does_not_reach_the_ranks(check, monkeypatch):
    outer = {"SLURM_PROCID": "5", "SLURM_NTASKS": "16", "OMPI_COMM_WORLD_RANK": "5", "RANK": "5", "WORLD_SIZE": "16"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    condition = (
        f"[os.environ[name] for name in {list(outer)}] == [rank := os.environ['LOCAL_RANK'], '2', rank, rank, '2']"
    )
    assert check("srun torchrun train.py", {"train.py": expecting(f"({condition})")}).ok


def test_a_console_program(check):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    pytest.importorskip("trl")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0").save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained("model")
    rows = "".join(f'{{"text": "{each} {63 - each} 5 7"}}\n' for each in range(2, 34))
    command = "trl sft --model_name_or_path model --dataset_name rows --output_dir out --per_device_train_batch_size 4"
    report = check(f"{command} --nproc_per_node 8", {"rows/train.jsonl": rows})
    assert report.ok and "trl starts sft.py as 8 processes" in said(report) and "data" in report.passed


def test_lightning_under_srun(check):
    pytest.importorskip("lightning")
    script = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
lightning.seed_everything(0)
trainer = lightning.Trainer(devices=8, num_nodes=2, strategy="ddp", max_epochs=2)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4, shuffle=True))
"""
    batch = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --ntasks-per-node=8\nsrun python train.py"
    report = check("sbatch job.sh", {"train.py": script, "job.sh": batch})
    assert report.ok and "srun starts train.py as 16 processes on 2 nodes; it was checked on 2 ranks" in said(report)


@pytest.mark.parametrize("prefix", [[], IN_A_CONTAINER], ids=["overlay", "landlock"])
def test_an_unprivileged_command_that_is_killed_leaves_nothing(tmp_path, prefix):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "train.py").write_text(FIXED)
    (tmp_path / "run.sh").write_text(
        "set -e\nsetsid sleep 200 &\necho > log\nPYTHONPATH=. torchrun train.py\nsleep 200"
    )

    def test():
        skip = ",".join(driver.QUESTIONS)
        launch = Launch(tmp_path, *prefix, *INSTEP, "check", f"--skip={skip}", "--", "run.sh", TMPDIR=str(scratch))
        try:
            until(lambda: [*scratch.glob("*/requests/checked")] or launch.process.poll() is not None, 100)
        finally:
            launch.process.kill()
        launch.wait(-signal.SIGKILL)
        assert not os.listdir(scratch) and not os.path.exists("log")

    driving(test, tmp_path, unprivileged=True)


def test_without_a_sandbox(check, monkeypatch):
    monkeypatch.setattr(box, "_methods", list)
    assert check("torchrun train.py", {"train.py": FIXED}, sandbox=False).ok
