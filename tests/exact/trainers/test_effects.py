"""What a micro-batch leaves in a script's attributes is taken back and replayed, or else reported."""

import io
import subprocess
import sys
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import instep
from instep.exact.trainers.effects import SideEffects


class Meter:
    def __init__(self):
        self.values, self.total = [], 0


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.losses, self.by_name, self.meter = [], defaultdict(lambda: defaultdict(list)), Meter()
        self.matrix, self.sums, self.recent, self.counts = np.zeros(3), torch.zeros(3), deque([1], 1), [0, 0]
        self.inner, self.tokens = nn.Linear(1, 1), 0

    def collect(self, place, value):
        target = (self.losses, self.meter.values)[place] if place < 2 else self.by_name["train"][place]
        target.append(value)
        self.tokens += value

    def collected(self):
        return self.losses, self.meter.values, dict(self.by_name["train"]), self.tokens


def effects_of(owner, ignored=()):
    return SideEffects(owner, owner, list(ignored), ["tokens"])


@pytest.mark.quick
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 999)), max_size=4), max_size=5), st.randoms())
def test_replaying_gives_what_one_process_holds_in_whatever_order_they_ran(batches, random):
    alone, owner = Owner(), Owner()
    effects, records = effects_of(owner), {}
    for batch in batches:
        for item in batch:
            alone.collect(*item)
    for index in random.sample(range(len(batches)), len(batches)):
        with effects.recording() as records[index]:
            for item in batches[index]:
                owner.collect(*item)
        assert owner.collected() == Owner().collected() and not records[index].changed
    effects.replay([records[index] for index in sorted(records)], trains=True)
    assert owner.collected() == alone.collected()

    torch.save(effects.state(), file := io.BytesIO())
    resumed = Owner()
    effects_of(resumed).load(torch.load(io.BytesIO(file.getvalue()), weights_only=True), torch.device("cpu"))
    assert resumed.collected() == alone.collected()


CHANGES = {
    "meter.total": (lambda owner: setattr(owner.meter, "total", 1), True),
    "new": (lambda owner: setattr(owner, "new", 1), True),
    "losses": (lambda owner: setattr(owner, "losses", [1]), True),
    "matrix": (lambda owner: owner.matrix.fill(1), False),
    "sums": (lambda owner: owner.sums.add_(1), False),
    "recent": (lambda owner: owner.recent.append(2), False),
    "counts": (lambda owner: owner.counts.__setitem__(0, 1), False),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", CHANGES)
def test_any_other_change_is_named_unless_it_is_ignored(name):
    change, can_be_undone = CHANGES[name]
    for ignored, expected in [((), [name]), ([name.partition(".")[0]], [])]:
        effects = effects_of(owner := Owner(), ignored)
        with effects.recording() as record:
            change(owner)
        assert list(record.changed) == expected
        assert effects.undo_changes() == (can_be_undone or not expected)


@pytest.mark.quick
def test_a_list_in_an_inner_module_counts_as_a_change_where_everything_is_searched():
    owner = Owner()
    owner.inner.outputs = []
    with effects_of(owner).recording(everywhere=True) as record:
        owner.inner.outputs.append(1)
        owner.losses.append(2)
    assert list(record.changed) == ["inner.outputs"] and record.appended == {("losses",): [2]}


@pytest.mark.quick
def test_a_checkpoint_leaves_out_what_weights_only_could_not_load():
    effects = effects_of(owner := Owner())
    with effects.recording() as record:
        owner.losses.append(np.zeros(1))
    effects.replay([record], trains=True)
    assert len(owner.losses) == 1 and not effects.state()["lists"]


@pytest.mark.quick
def test_only_a_trainer_is_taken():
    with pytest.raises(TypeError, match=r"instep\.Exact"):
        instep.make_exact(nn.Linear(1, 1))


@pytest.mark.slow
def test_naming_it_imports_no_framework():
    code = (
        "import sys, instep; instep.make_exact; print({'transformers', 'accelerate', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "set()\n"
