"""States, and the loaders whose places they hold."""

import copy
import io
import random
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import exact_workloads as workloads
from support.forked_ranks import agreed, on_ranks
from torch import nn
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import instep
from instep.exact import order


class Buckets:
    """A batch sampler with batches of many sizes and a generator of its own that nobody seeded."""

    def __init__(self):
        self.rng = random.Random()

    def __len__(self):
        return 4

    def __iter__(self):
        indices = self.rng.sample(range(45), 45)
        return iter([indices[:9], indices[9:27], indices[27:29], indices[29:]])


class Wild:
    """No seed reaches it."""

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(40), 40))


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (self.source[index] for index in torch.randperm(len(self.source)).tolist())


LOADERS = {
    "shuffled": lambda run, data: run.loader(data, 16, shuffle=True, num_workers=run.world_size % 2),
    "weighted": lambda run, data: run.loader(data, 16, sampler=WeightedRandomSampler(range(1, 46), 40)),
    "batch sampler": lambda run, data: run.loader(data, batch_sampler=Buckets()),
    "no length": lambda run, data: run.loader(data, 16, sampler=Stream(range(45))),
    "iterable": lambda run, data: run.loader(Stream(data), 16),
}


def leg(kind, saved, stop):
    """Train from a checkpoint until that step, and return the next checkpoint and its fingerprint."""
    warnings.simplefilter("error", UserWarning)
    instep.seed(0)
    work = workloads.resnet()
    run, optimizers = instep.Exact(work.model, shards=6), work.optimizers(work.model)
    parts = {"model": work.model, "optimizer": optimizers[0], "run": run}
    for name, state in torch.load(io.BytesIO(saved), weights_only=True).items() if saved else ():
        parts[name].load_state_dict(state)
    loader = LOADERS[kind](run, work.dataset)
    while run.step < stop:
        for step in loader:
            workloads.take_step(run, work, optimizers, step)
            if run.step == stop:
                break
    torch.save({name: part.state_dict() for name, part in parts.items()}, file := io.BytesIO())
    return file.getvalue(), instep.fingerprint(parts)


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[pytest.mark.gpu_like] * (each == "weighted")) for each in LOADERS]
)
def test_resuming_on_other_world_sizes_changes_nothing(kind, monkeypatch):
    monkeypatch.setattr(order, "_BLOCK", 20)
    saved = None
    for ranks, stop in [(4, 2), (1, 3), (2, 4), (3, 8)]:
        results = on_ranks(ranks, leg, kind, saved, stop)
        saved = results[-1][0]
    assert {fingerprint for _, fingerprint in results} == {on_ranks(1, leg, kind, None, 8)[0][1]}


def tiny(**options):
    return instep.Exact(nn.Linear(1, 1), **{"shards": 4} | options)


def read(run, loader, steps=None):
    """The samples of each step, from all ranks."""
    seen = []
    for step in loader:
        everyone = [None] * run.world_size
        torch.distributed.all_gather_object(everyone, [index for batch in step for index in batch.tolist()])
        seen.append([index for own in everyone for index in own])
        if len(seen) == steps:
            break
    return seen


def test_a_sampler_that_no_seed_controls_still_covers_the_epoch_across_a_resume():
    def before():
        run = tiny()
        return read(run, run.loader(range(40), 8, sampler=Wild()), 2), run.state_dict()

    def after(state):
        run = tiny()
        loader = run.loader(range(40), 8, sampler=Wild())
        run.load_state_dict(state)
        with pytest.warns(UserWarning, match="does not follow the run's seed"):
            return read(run, loader)

    first, state = agreed(3, before)
    assert sorted(index for batch in first + agreed(2, after, state) for index in batch) == list(range(40))


def test_such_a_sampler_too_long_to_store_is_refused(monkeypatch):
    def work():
        run = tiny()
        read(run, run.loader(range(40), 8, sampler=Wild()), 2)
        again = tiny()
        again.load_state_dict(run.state_dict())
        with pytest.raises(instep.ExactError, match="a different order"):
            read(again, again.loader(range(40), 8, sampler=Wild()))

    monkeypatch.setattr(order, "_WHOLE_EPOCH", 16)
    on_ranks(2, work)


def test_epochs_cover_the_dataset_in_new_orders_also_with_a_loader_built_for_each():
    def work():
        run, data = tiny(), range(21)
        epochs = [read(run, run.loader(data, 8, shuffle=True)) for _ in range(3)]
        assert [len(batch) for batch in epochs[0]] == [8, 8, 5] and len(run.loader(data, 8, drop_last=True)) == 2
        return [tuple(index for batch in epoch for index in batch) for epoch in epochs]

    epochs = agreed(2, work)
    assert len(set(epochs)) == 3 and all(sorted(epoch) == list(range(21)) for epoch in epochs)


def samples(steps):
    return [index for batch in steps for index in batch]


@pytest.mark.parametrize("name", [None, "train"])
def test_a_new_batch_size_does_not_repeat_the_order(name):
    def work():
        run, data = tiny(), range(24)
        orders = set()
        for size in (4, 8, 12):
            loader = run.loader(data, size, shuffle=True, name=name)
            orders.add(tuple(samples(read(run, loader))))
        return len(orders), loader.epoch

    assert agreed(1, work) == (3, 3 if name else 1)


def test_a_dataset_that_grows_is_read_whole_and_resumes_under_a_name():
    def work():
        run, data = tiny(), list(range(8))
        loader = run.loader(data, 4, shuffle=True, name="replay")
        read(run, loader)
        data += range(8, 20)
        first, state = read(run, loader, 2), run.state_dict()
        rest, again = read(run, loader), tiny()
        again.load_state_dict(state)
        with pytest.raises(instep.ExactError, match=r"epoch of 20 samples.*has 8 samples"):
            read(again, again.loader(data[:8], 4, shuffle=True, name="replay"))
        assert read(again, again.loader(data, 4, shuffle=True, name="replay")) == rest
        return sorted(samples(first + rest))

    assert agreed(2, work) == list(range(20))


@pytest.mark.parametrize("border", [16, 24])
def test_loaders_on_one_dataset_keep_their_own_places(border):
    def work(state):
        run, data, seen = tiny(), range(32), []
        train, test = (
            run.loader(data, 4, sampler=SubsetRandomSampler(part)) for part in (data[:border], data[border:])
        )
        if state:
            run.load_state_dict(state)
        for step in train:
            own = [batch.tolist() for batch in step]
            seen.append((own, read(run, test), run.state_dict()))
            assert sorted(samples(seen[-1][1])) == list(data[border:])
        assert train.epoch == 1
        return seen

    whole = agreed(1, work, None)
    assert sorted(samples(samples(own for own, _, _ in whole))) == list(range(border))
    assert agreed(1, work, whole[1][2]) == whole[2:]


def test_zipped_loaders_have_their_own_orders_and_a_nested_loop_is_refused():
    def work():
        run, data = tiny(shards=1), range(16)
        left, right = (run.loader(data, 8, shuffle=True) for _ in range(2))
        for steps in zip(left, right, strict=True):
            first, second = ([batch.tolist() for batch in step] for step in steps)
            assert first != second
        with pytest.raises(instep.ExactError, match="another loop took steps"):
            for step in left:
                list(step), read(run, left)

    on_ranks(1, work)


def test_a_state_saved_at_an_epochs_last_step_resumes_at_the_end_of_that_epoch():
    def work():
        run = tiny()
        read(run, run.loader(range(16), 8), 2)
        again = tiny()
        again.load_state_dict(run.state_dict())
        loader = again.loader(range(16), 8)
        return [(loader.epoch, len(read(again, loader))) for _ in range(2)]

    assert agreed(1, work) == [(0, 0), (1, 2)]


def test_distributed_checkpoint_carries_the_state_to_another_world_size(tmp_path):
    def work(action):
        run = tiny()
        loader = run.loader(range(40), 8, sampler=RandomSampler(range(40)))
        if action is dcp.save:
            read(run, loader, 2)
        action({"run": run}, checkpoint_id=tmp_path)
        return run.step, read(run, loader)

    assert agreed(3, work, dcp.save) == agreed(2, work, dcp.load)


def test_the_state_is_small_and_a_wrong_one_is_named():
    def work():
        run = tiny()
        read(run, run.loader(range(10**8), 8, shuffle=True), 1)
        state = run.state_dict()
        assert len(repr(state)) < 600
        read(drawn := tiny(), drawn.loader(range(10**5), 8, sampler=RandomSampler(range(10**5))), 1)
        assert len(repr(drawn.state_dict())) < 600
        for other, words in [(tiny(shards=2), "shards=4.*shards=2"), (tiny(seed=1), "seed=0.*seed=1")]:
            with pytest.raises(instep.ExactError, match=words):
                other.load_state_dict(state)
        with pytest.raises(instep.ExactError, match="format 1 and 2"):
            run.load_state_dict(state | {"format": 3})
        again = tiny()
        with pytest.warns(UserWarning, match="torch was 1.0 and is 2"):
            again.load_state_dict(state | {"environment": state["environment"].replace(torch.__version__, "1.0")})
        with pytest.raises(instep.ExactError, match=r"batches of 8.*batches of 16"):
            read(again, again.loader(range(10**8), 16, shuffle=True), 1)

    on_ranks(1, work)


def test_workers_see_the_scripts_own_dataset():
    class Opened(list):
        def __getitem__(self, index):
            return self.handle

    def work():
        run = tiny()
        options = {"num_workers": 1, "worker_init_fn": lambda _: setattr(get_worker_info().dataset, "handle", 7)}
        return read(run, run.loader(Opened(range(4)), 4, **options))

    assert agreed(1, work) == [[7] * 4]


def test_options_that_would_break_the_promise_are_refused():
    def work():
        run = tiny()
        for options, words in [
            ({"batch_size": 4, "sampler": DistributedSampler(range(8), 2, 0)}, "only one rank's shard"),
            ({"batch_size": 4, "in_order": False}, "in_order"),
            ({"batch_size": 4, "generator": torch.Generator()}, "generator"),
            ({"batch_size": 4, "batch_sampler": [[0]]}, "excludes"),
            ({}, "positive integer"),
        ]:
            with pytest.raises(ValueError, match=words):
                run.loader(range(8), **options)

    on_ranks(1, work)


class Reshuffled:
    """Each order is a shuffle of the one before."""

    def __init__(self):
        self.order, self.reads = list(range(16)), 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.reads += 1
        random.shuffle(self.order)
        return iter(self.order)


class Logging(Reshuffled):
    def __iter__(self):
        self.order.sort()
        return super().__iter__()


class ReshuffledStream(Reshuffled, IterableDataset):
    pass


def with_state(kind, saved=None, restores=False, rebuilds=False):
    """Each step's samples, and each state with the number of steps before it."""
    run, source, seen, states = tiny(shards=2), kind(), [], []
    if saved:
        run.load_state_dict(saved[0])
        vars(source).update(copy.deepcopy(saved[1]) if restores else {})
    for epoch in range(saved[2] if saved else 0, 3):
        own = kind() if rebuilds else source
        options = {"dataset": own} if kind is ReshuffledStream else {"dataset": range(16), "sampler": own}
        for step in run.loader(batch_size=8, name="a", **options):
            seen.append([batch.tolist() for batch in step])
            states.append((len(seen), (run.state_dict(), copy.deepcopy(vars(source)), epoch)))
        states.append((len(seen), (run.state_dict(), copy.deepcopy(vars(source)), epoch + 1)))
    return seen, states[:-1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sampler_with_state_resumes_exactly_or_is_refused(ranks):
    def work():
        for kind, options in [(Reshuffled, {"restores": True}), (Reshuffled, {"rebuilds": True}), (Logging, {})]:
            seen, states = with_state(kind, **options)
            states = torch.distributed.broadcast_object_list(box := [states]) or box[0]
            assert all(with_state(kind, saved, **options)[0] == seen[done:] for done, saved in states), (kind, options)
        for kind in ReshuffledStream, Reshuffled:
            with pytest.raises(instep.ExactError, match=r"depends on the epochs before, through `\S*order`"):
                with_state(kind, with_state(kind)[1][2][1])

    on_ranks(ranks, work)
