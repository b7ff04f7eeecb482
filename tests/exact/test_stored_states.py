"""States of format 1, as instep 0.1.0 wrote them, still resume.

`format-1/states.json` holds what `stored()` returned there. It has no weights, whose bits depend on the processor.
"""

import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.forked_ranks import agreed
from torch import nn

import instep

FOLDER = Path(__file__).parent / "format-1"


class Reversed:
    """A sampler of the script's own, whose epoch a state holds."""

    def __len__(self):
        return 12

    def __iter__(self):
        return reversed(range(12))


LOOPS = {
    "shuffled": lambda run: [run.loader(range(12), 4, shuffle=True)],
    "own sampler": lambda run: [run.loader(range(12), 4, sampler=Reversed())],
    "zipped": lambda run: [run.loader(range(12), 4, shuffle=True, name=name) for name in "ab"],
}


def history(loop, load=None):
    """Each shard's samples and a draw in it, and each state with the number of shards before it."""
    warnings.filterwarnings("ignore", "the results may not be bitwise identical")
    with instep.Exact(nn.Linear(1, 1), shards=2) as run:
        loaders, shards, states = LOOPS[loop](run), [], []
        if load:
            load(run)
        for _ in range(loaders[0].epoch, 2):
            for steps in zip(*loaders, strict=False):
                shards += [[*batch.tolist(), int(torch.randint(1000, ()))] for step in steps for batch in step]
                states.append([len(shards), run.state_dict()])
            states.append([len(shards), run.state_dict()])
    return shards, states


def stored():
    return {loop: history(loop) for loop in LOOPS}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_run_goes_on_from_each_state(loop):
    shards, states = json.loads((FOLDER / "states.json").read_text())[loop]

    def work():
        assert history(loop)[0] == shards
        return [history(loop, lambda run, state=state: run.load_state_dict(state))[0] for _, state in states]

    assert {state["format"] for _, state in states} == {1}
    assert agreed(1, work) == [shards[done:] for done, _ in states]


def test_a_distributed_checkpoint_of_it_loads(tmp_path):
    shards, states = json.loads((FOLDER / "states.json").read_text())["shuffled"]

    def work():
        dcp.save({"run": states[0][1]}, checkpoint_id=tmp_path)
        return history("shuffled", lambda run: dcp.load({"run": run}, checkpoint_id=tmp_path))[0]

    assert agreed(1, work) == shards[2:]


def test_a_samplers_state_goes_on():
    whole, resumed = instep.Sampler(range(12)), instep.Sampler(range(12))
    epochs = [list(whole), list(whole)]
    resumed.load_state_dict({"format": 1, "seed": 0, "length": 12, "epoch": 0, "position": 5})
    assert list(resumed) == epochs[0][5:]
    assert list(resumed) == epochs[1]
