"""Two versions of a script, which differ in one edit."""

import io
import pickle
from functools import cache

import pytest
import torch
from support.recording import SCRIPTS, compare, line_of, record

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    @cache
    def folder_of(script, depth, old="", new=""):
        folder, source = tmp_path_factory.mktemp("record"), (SCRIPTS / script).read_text()
        assert old in source
        (folder / script).write_text(source.replace(old, new, 1))
        record(folder, folder / script, depth=depth, ranks=2 if script == "two_players.py" else 1)
        return folder

    return lambda script, depth, *edit: compare(folder_of(script, depth), folder_of(script, depth, *edit))


@pytest.mark.parametrize(
    ("depth", "old", "new", "ranks", "mark", "words"),
    [
        ("step", "momentum=0.1", "momentum=0.2", [0, 1], "save", "`maker.1.running_mean`, as it is saved, differs"),
        ("step", "(), 0.01)", "(), 0.02)", [0, 1], "save", "`average.0.weight`, as it is saved, differs"),
        ("op", "(), 0.01)", "(), 0.02)", [0, 1], "average", "this line has differed since step 2"),
        ("step", "ReLU(0.2)", "ReLU(0.1)", [0, 1], "judge", "`critic` gives a different result"),
        ("step", "centered=False", "centered=True", [0, 1], "step", "['centered']` is False in A and True in B"),
        ("op", "parameter.grad)", "parameter.grad, dist.ReduceOp.MAX)", [0, 1], "reduce", "`c10d.allreduce_` delivers"),
        (
            "op",
            "* 1.5",
            "* (1.5 + dist.get_rank())",
            [1],
            "real",
            "`mul` is given the same tensors but different scalar",
        ),
    ],
)
def test_an_edit_is_found(edited, depth, old, new, ranks, mark, words):
    (finding,) = edited("two_players.py", depth, old, new).errors
    assert (finding.ranks, finding.locations[0].line) == (ranks, line_of("two_players.py", mark))
    assert words in "\n".join([finding.message, *finding.details])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("foreach=False", "foreach=True"),
        ("  # reduce", "; parameter.grad.norm()"),
        ("  # save", "; torch.save(torch.rand(4), io.BytesIO())"),
        ('"maker": ', '"generator": '),
    ],
)
def test_an_edit_that_changes_no_result(edited, old, new):
    assert edited("two_players.py", "op", old, new).exit_status == 0


@pytest.mark.parametrize(("depth", "mark"), [("step", "backward"), ("op", "update")])
@pytest.mark.parametrize("step", ["1", "2"])
def test_one_ulp_in_an_update_by_hand(edited, depth, mark, step):
    (finding,) = edited("by_hand.py", depth, "-1  #", f"{step}  #").errors
    assert finding.locations[0].line == line_of("by_hand.py", mark)
    assert edited("by_hand.py", depth, "-1  #", "-2  #").exit_status == 0


def test_saving_works_as_before_and_safetensors_are_seen(tmp_path):
    pytest.importorskip("safetensors")
    script = tmp_path / "saving.py"
    script.write_text(
        "import io, pickle, sys, torch\n"
        "from safetensors.torch import save_file\n"
        "torch.manual_seed(0)\n"
        "torch.nn.Linear(1, 1)(torch.ones(1))\n"
        "save_file({'w': torch.ones(2) * len(sys.argv)}, __file__ + '.safetensors')\n"
        "torch.save(obj=torch.ones(2), f=(file := io.BytesIO()))\n"
        "result = file.getvalue(), pickle.dumps(torch.save)\n"
    )
    ((saved, function),) = record(tmp_path / "a", script, depth="step")
    assert torch.load(io.BytesIO(saved)).tolist() == [1, 1] and pickle.loads(function) is torch.save
    record(tmp_path / "b", script, "more", depth="step")
    assert "`w`, as it is saved, differs" in compare(tmp_path / "a", tmp_path / "b").errors[0].message
