"""The commands as docs/record.md gives them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.recording import SCRIPTS, line_of

from instep.cli import main, record
from instep.cli.usage import Parser
from instep.config import Settings
from instep.record import command_line, events

PAGE = Path(__file__).parents[2] / "docs" / "record.md"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    shutil.copy(SCRIPTS / "planted.py", tmp_path / "train.py")
    monkeypatch.chdir(tmp_path)


def instep(line, python=()):
    command = [sys.executable, *python, "-m", "instep", *shlex.split(line)[1:]]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def recorded(line):
    done = instep(line)
    assert done.returncode == 0, done.stderr


def blamed(file):
    (finding,) = json.loads(Path(file).read_text())["findings"]
    return finding["step"], finding["ranks"], finding["locations"][0]["line"]


def test_record_diff_and_report():
    first, second, diff = PAGE.read_text().split("```sh\n")[1].split("\n```")[0].splitlines()
    recorded(first)
    recorded(f"{second} data --hfToken s3cret")
    done = instep(f"{diff} --json diff.json", ["-X", "importtime"])
    assert done.returncode == 1 and blamed("diff.json") == (2, [1], line_of("planted.py", "data"))
    assert not any(b"s3cret" in path.read_bytes() for path in Path("b").iterdir())
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert (
        "--record b-step-2 --depth op --record-steps 2 --standalone --nproc-per-node 2 train.py HIDDEN" in done.stdout
    )

    before = {path: path.read_bytes() for path in Path("a").iterdir()}
    again = instep(first)
    assert again.returncode == 2 and "never overwritten" in again.stderr
    assert {path: path.read_bytes() for path in Path("a").iterdir()} == before

    Path("train.py").unlink()  # as on another machine
    shown = instep("instep report --html diff.html")
    assert (shown.returncode, shown.stdout) == (1, done.stdout)
    assert "Samples()" in Path("diff.html").read_text()
    assert main(["report", "a"]) == 0


@pytest.mark.slow
def test_the_printed_commands_lead_to_the_line():
    for name, plant in (("a", ""), ("b", "backward")):
        recorded(f"instep run --record {name} --standalone --nproc-per-node 2 train.py {plant}")
    for line in re.findall(r"instep run .*", instep("instep diff a b").stdout):
        recorded(line.replace("HIDDEN", "backward"))
    assert main(["diff", "a-step-2", "b-step-2", "--json", "deep.json"]) == 1
    assert blamed("deep.json") == (2, [1], line_of("planted.py", "backward"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["", "fork", "spawn"])
def test_plain_python_and_its_children(method):
    Path("start.py").write_text(f"""
import os, runpy, tempfile, torch.distributed as dist, torch.multiprocessing as mp
def work(rank, store):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{{store}}/store", rank=rank, world_size=2)
    runpy.run_path("train.py")
if __name__ == "__main__":
    mp.start_processes(work, (tempfile.mkdtemp(dir=os.getcwd()),), 2, start_method={method!r})
""")
    command = f"--depth op -- {sys.executable} {'start.py' if method else 'train.py'}"
    for name, plant in (("a", ""), ("b", ""), ("c", "forward")):
        recorded(f"instep run --record {name} {command} {plant}")
    assert (main(["diff", "a", "b"]), main(["diff", "a", "c", "--json", "diff.json"])) == (0, 1)
    assert blamed("diff.json") == (2, [1 if method else 0], line_of("planted.py", "forward"))


@pytest.mark.gpu
@pytest.mark.parametrize(("plant", "step"), [("forward", 2), ("backward", 2), ("augmentation", 2), ("optimizer", 3)])
def test_on_a_gpu(plant, step):
    for name, words in (("a", ""), ("b", ""), ("c", plant)):
        recorded(f"instep run --record {name} --depth op -- {sys.executable} train.py cuda {words}")
    assert (main(["diff", "a", "b"]), main(["diff", "a", "c", "--json", "diff.json"])) == (0, 1)
    assert blamed("diff.json") == (step, [0], line_of("planted.py", plant))


def prepared(monkeypatch, line):
    monkeypatch.setattr(sys, "argv", ["instep", "run", *shlex.split(line)])
    record.add_flags(parser := Parser())
    parser.set_defaults(settings=Settings(depth="module"), json=None, html=None)
    return json.loads(record.prepare(parser.parse_known_args()[0])[events.PLAN_VARIABLE])


def test_the_plan_has_the_range_and_no_secrets(monkeypatch):
    line = "--record=a --record-steps 7- t.py --hf-token abc --api_key=def --url https://me:pw@host --max-tokens 5"
    folder, plan = prepared(monkeypatch, line)
    assert (folder, plan["depth"], plan["first"], plan["last"]) == (os.path.abspath("a"), "module", 7, None)
    expected = "t.py --hf-token HIDDEN --api_key=HIDDEN --url HIDDEN --max-tokens 5"
    assert plan["command"] == expected.split()


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        ("t.py --hfToken s3 --accesstoken=s3 --pat s3 s3", "t.py --hfToken ? --accesstoken=? --pat ? ?"),
        ("t.py --header 'Authorization: Bearer s3' -ps3cret -p s3", "t.py --header ? ? -p ?"),
        ("t.py --x s3=1 czM= czM== s3.py --password 123456", "t.py --x ? ? ? ? --password ?"),
        ("t.py --lr 1e-3 --seed=-7 --betas 0.9,0.99 --amp True opt.lr=.1 db=s3", None),
        ("--standalone -m package.train -m s3", "--standalone -m package.train -m ?"),
        ("-- accelerate launch --config_file s3.yaml t.py -- s3", "-- accelerate launch --config_file ? t.py -- ?"),
        ("-- env HF=s3 bash -c 'TOKEN=s3 python t.py'", "-- env HF=? ? -c ?"),
    ],
)
def test_a_record_holds_no_text_of_an_argument(line, stored):
    expected = (stored or line.replace("s3", "?")).replace("?", "HIDDEN").split()
    assert list(command_line.without_text(shlex.split(line))) == list(command_line.without_text(expected)) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--depth op", "need --record"),
        ("--record a --record-steps 9-3", "not a range of steps"),
        ("--record train.py", "cannot record into"),
    ],
)
def test_wrong_usage(capsys, flags, words):
    assert main(["run", *flags.split(), "train.py"]) == 2
    assert words in capsys.readouterr().err
