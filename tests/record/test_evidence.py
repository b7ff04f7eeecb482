"""`diff` says "the same" only of what it compared."""

import shutil
from functools import cache
from pathlib import Path

import pytest
from support.recording import SCRIPTS, compare, line_of, record

from instep.report import terminal

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.ci]

STORED = Path(__file__).parent / "format-1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def folder_of(script, *arguments, ranks=1, again=False):
        folder = tmp_path_factory.mktemp("record")
        record(folder, script, *arguments, depth="step", ranks=ranks)
        return folder

    return folder_of


def written(tmp_path, body):
    script = tmp_path / "job.py"
    script.write_text(f"import sys, torch\ntorch.manual_seed(0)\nmodel = torch.nn.Linear(2, 2)\n{body}\n")
    return script


@pytest.mark.parametrize(
    "way",
    [
        *["archive", "array", "lists", "flat", "pickle", "object", "integers"],
        pytest.param("script", marks=[pytest.mark.torchscript, pytest.mark.slow]),
    ],
)
def test_state_that_leaves_by_any_way_counts(run, way):
    report = compare(run("leaving.py", way, "0.1"), run("leaving.py", way, "0.9"))
    (finding,) = report.errors
    assert (finding.slug, finding.locations[0].line) == ("state-differs", line_of("leaving.py", way))
    assert "average" in finding.fix and "seed" not in finding.fix
    same = compare(run("leaving.py", way, "0.1"), run("leaving.py", way, "0.1", again=True))
    assert (same.exit_status, same.findings) == (0, [])


@pytest.mark.parametrize(
    "way", ["keys", "files", "lines", "archive", "pickle file", pytest.param("distributed", marks=pytest.mark.slow)]
)
def test_saved_values_that_swap_names_differ(run, way):
    (finding,) = compare(run("leaving.py", way, "0.1"), run("leaving.py", way, "swap")).errors
    assert (finding.slug, finding.locations[0].line) == ("state-differs", line_of("leaving.py", way))
    assert "under which name" in finding.fix


@pytest.mark.parametrize(
    ("way", "change", "words"),
    [
        ("thread", "0.9", "`weight`, as it is saved, differs"),
        ("other shape", "0.9", "handed to `tolist` differs"),
        ("number", "0.9", "`best`, as it is saved, differs"),
        ("scalar", "0.9", "`best`, as it is saved, differs"),
        ("short array", "0.9", "`mean`, as it is saved, differs"),
        ("lists", "swap", "handed to `tolist` differs"),
        ("renamed", "0.9", "`rate 0.1` as A saves it differs from `rate 0.9`"),
        ("variable", "0.9", "`kept.value` at the end of the run differs"),
        ("unreadable", "0.1", "`weight`, as it is saved, could not be read"),
    ],
)
def test_what_may_be_state_and_is_not_shown_equal_is_no_pass(run, way, change, words):
    report = compare(run("leaving.py", way, "0.1"), run("leaving.py", way, change))
    assert (report.exit_status, report.passed, report.examined) == (3, [], {})
    assert words in report.not_checked[0].reason


@pytest.mark.parametrize("way", ["timings", "argument"])
def test_saved_clock_readings_arguments_and_unused_generators_are_a_note(run, way):
    report = compare(run("leaving.py", way, "0.1"), run("leaving.py", way, "0.9"))
    assert (report.exit_status, [each.severity for each in report.findings]) == (0, ["note"])


def test_a_pass_says_what_it_compared_and_what_not(run):
    report = compare(run("leaving.py", "keys", "0.1"), run("leaving.py", "nothing", "0.1"))
    amounts = "2 model outputs, 2 losses, 4 gradients, 6 weight tensors"
    assert report.examined == {"unrepeatable": f"bitwise identical on 1 rank, steps 0-1: {amounts}"}
    assert "only A saves them in that step: `model.weight`" in report.remarks[-1]


@pytest.mark.parametrize(
    ("style", "kept", "equal", "unequal"),
    [
        ("func", "saved", 0, 1),
        ("func", "global", 0, 3),
        ("func", "nowhere", 3, 3),
        ("grad", "nowhere", 0, 1),
        ("search", "nowhere", 0, 1),
        ("new storage", "global", 0, 3),
        ("new storage", "nowhere", 3, 3),
        pytest.param("compiled optimizer", "nowhere", 0, 1, marks=pytest.mark.slow),
    ],
)
def test_the_last_update_without_an_optimizer_counts_or_is_missed_aloud(run, style, kept, equal, unequal):
    a = run("no_optimizer.py", style, kept, "0.01")
    assert compare(a, run("no_optimizer.py", style, kept, "0.01", again=True)).exit_status == equal
    assert compare(a, run("no_optimizer.py", style, kept, "0.1")).exit_status == unequal


def test_weights_that_were_updated_otherwise_are_blamed_and_not_their_module(run, tmp_path):
    loop = "for _ in range(2):\n    model(torch.ones(2)).sum().backward()\n    model.bias.data -= float(sys.argv[1])"
    script = written(tmp_path, loop)
    assert "`model.bias`, which is trained without" in compare(run(script, "1"), run(script, "2")).errors[0].message


def test_tensors_under_torch_func_are_read(run, tmp_path):
    loss = "lambda x: model(x.T).sum()"
    script = written(tmp_path, f"torch.vmap(torch.func.grad({loss}))(torch.ones(3, 2, 2) * float(sys.argv[1]))")
    (finding,) = compare(run(script, "1"), run(script, "2")).errors
    assert "the input of" in finding.message


def test_an_evaluation_whose_output_cannot_be_read_is_no_pass(run, tmp_path):
    script = written(tmp_path, "model.forward = lambda x: iter(x)\nwith torch.no_grad():\n    model(torch.ones(2))")
    assert "the output of `model` could not be read" in compare(run(script), run(script)).not_checked[0].reason


def test_other_numbers_of_ranks_without_an_optimizer(run):
    one, two = (run("no_optimizer.py", "backward", "nowhere", "0.01", ranks=ranks) for ranks in (1, 2))
    assert "trained without an optimizer" in compare(one, two).errors[0].message


def test_shards_of_another_size_are_not_called_different(run, tmp_path):
    body = (
        "from torch.distributed.fsdp import fully_shard\n"
        "if torch.distributed.is_initialized():\n"
        "    fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh('cpu', (2,)))\n"
        "model(torch.ones(1, 2)).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()"
    )
    script = written(tmp_path, body)
    report = compare(run(script), run(script, ranks=2))
    assert report.exit_status == 3 and "different shards of the tensors" in report.not_checked[0].reason


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        ("{'x': torch.ones(2), 'labels': n, 'path': str(n)}", "`batch['labels']`"),
        ("(torch.ones(2), {'mask': torch.ones(2) * n})", "`batch[1]['mask']`"),
        ("{'id': 'a', 'prompt': str(n)}", "`batch['prompt']`"),
    ],
)
def test_the_key_of_a_batch_that_differs_is_named(run, tmp_path, sample, key):
    loop = f"for batch in torch.utils.data.DataLoader([{sample}]):\n    model(torch.ones(2))"
    script = written(tmp_path, f"n = int(sys.argv[1])\n{loop}")
    (finding,) = compare(run(script, "1"), run(script, "2")).errors
    assert finding.message.endswith(f"the batch differs in {key}") and "sampler" in finding.fix


def test_records_of_format_1_are_compared_with_each_other():
    assert compare(STORED / "half", STORED / "half").exit_status == 0
    report = compare(STORED / "half", STORED / "quarter")
    assert report.errors[0].locations[0].line == line_of("stored.py", "save")
    text = terminal.report_text(report).plain
    assert "`average`, as it is saved, differs" in text and "--hfToken HIDDEN" in text and "hunter2" not in text
    assert "no updated weights" in compare(STORED / "func", STORED / "func").not_checked[0].reason


@pytest.mark.not_gpu_like("the stored records were made on a CPU")
def test_records_of_format_1_are_compared_with_new_ones(run, tmp_path):
    script = Path(shutil.copy(SCRIPTS / "stored.py", tmp_path))
    same = compare(STORED / "half", run(script, "0.5"))
    assert (same.exit_status, same.findings) == (0, [])
    assert "`average`, as it is saved, differs" in compare(STORED / "half", run(script, "0.25")).errors[0].message
    assert compare(STORED / "func", run(script, "func")).exit_status == 3
