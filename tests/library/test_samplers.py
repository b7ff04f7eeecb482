import os
import pickle
import queue
import random
import threading
import time
import tracemalloc
from collections import Counter
from importlib import import_module
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.forked_ranks import agreed, on_ranks
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import instep
from instep.library import arrival
from instep.library.permutation import Permutation


def team(length, ranks, **options):
    return [instep.Sampler(range(length), ranks, rank, **options) for rank in range(ranks)]


def dealt(shares):
    return [share[turn] for turn in range(len(shares[0])) for share in shares if turn < len(share)]


@given(st.one_of(st.integers(1, 300), st.integers(16_000, 70_000)), st.integers())
def test_a_permutation_is_one(length, seed):
    assert np.array_equal(np.sort(Permutation(length, (seed,)).at(np.arange(length))), np.arange(length))


def test_permutations_show_no_pattern():
    orders = Counter(tuple(Permutation(4, (seed,)).at(np.arange(4))) for seed in range(4800))
    assert len(orders) == 24 and sum((count - 200) ** 2 / 200 for count in orders.values()) < 60
    order = Permutation(100_000, (0,)).at(np.arange(100_000))
    for before, after in [(np.arange(100_000), order), *((order[:-lag], order[lag:]) for lag in (1, 2, 256, 512))]:
        counts = np.histogram2d(before, after, 20)[0]
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 500  # 361 expected, give or take 27


@given(st.integers(0, 60), st.integers(1, 9), st.booleans())
def test_it_deals_like_distributed_sampler(length, ranks, drop_last):
    for rank, sampler in enumerate(team(length, ranks, shuffle=False, drop_last=drop_last)):
        stock = DistributedSampler(range(length), ranks, rank, shuffle=False, drop_last=drop_last)
        assert list(sampler) == list(stock) and (len(sampler), sampler.total_size) == (len(stock), stock.total_size)


@given(st.integers(1, 600), st.integers(1, 9))
def test_without_padding_each_sample_comes_once_in_one_order(length, ranks):
    samplers = team(length, ranks, pad=False)
    shares = [list(sampler) for sampler in samplers]
    assert dealt(shares) == list(instep.Sampler(range(length))) and list(map(len, shares)) == list(map(len, samplers))


def test_each_iteration_is_a_new_epoch_and_set_epoch_chooses_one():
    sampler = instep.Sampler(range(50))
    epochs = [list(sampler), list(islice(sampler, 10)), list(pickle.loads(pickle.dumps(sampler)))]
    assert len({tuple(epoch[:10]) for epoch in epochs}) == 3
    sampler.set_epoch(2)
    assert list(sampler) == epochs[2]


@pytest.mark.parametrize("workers", [0, 1])  # whose reading ahead reaches the end of the epoch
@pytest.mark.parametrize("look", [lambda loader: next(iter(loader)), torch.no_grad()(lambda loader: list(loader))])
def test_a_look_or_an_evaluation_on_one_rank_does_not_part_the_ranks(look, workers):
    def work():
        options = {"num_workers": workers, "prefetch_factor": 10} if workers else {}
        loader, epochs = DataLoader(range(64), 4, sampler=instep.Sampler(range(64)), **options), []
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for _ in range(3):
            if torch.distributed.get_rank() == 0:
                look(loader)
            for _ in islice(loader, 2):
                optimizer.step()
            epochs.append(loader.sampler.epoch)
        return epochs

    assert agreed(2, work) == [0, 1, 2]


@given(st.integers(40, 200), st.integers(1, 6), st.integers(1, 6), st.integers(0, 5))
def test_it_resumes_on_another_world_size(length, before, after, taken):
    old, new = team(length, before), team(length, after, pad=False)
    seen = dealt([list(islice(sampler, taken)) for sampler in old])
    for sampler in new:
        sampler.load_state_dict(old[-1].state_dict())
        sampler.set_epoch(0)
    whole = instep.Sampler(range(length))
    assert [seen + dealt([list(each) for each in new]), dealt([list(each) for each in new])] == [
        list(whole),
        list(whole),
    ]


def test_samples_that_workers_fetched_ahead_do_not_count():
    sampler = instep.Sampler(range(100), 2, 0)
    list(islice(DataLoader(range(100), 5, sampler=sampler, num_workers=1), 3))
    assert sampler.state_dict()["position"] == 30
    list(DataLoader(range(100), 8, sampler=sampler, num_workers=1))
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["position"]) == (2, 0)
    list(DataLoader(range(100), 8, sampler=sampler, num_workers=1, drop_last=True))
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["position"]) == (3, 0)
    custom = type("Custom", (BatchSampler,), {})(sampler, 5, False)
    next(iter(DataLoader(range(100), batch_sampler=custom, num_workers=1)))
    with pytest.raises(ValueError, match="consumed="):
        sampler.state_dict()
    with pytest.raises(ValueError, match="saved length is 100"):
        instep.Sampler(range(99)).load_state_dict(sampler.state_dict(consumed=5))


def trainer():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])

    def learn(*batches):
        for batch in batches:
            (weight * batch).sum().backward()
        optimizer.step()

    return learn


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("readers", [[0], [1], [0, 1]])
def test_ranks_that_train_on_different_epochs_are_refused(readers, workers):
    def work():
        loader, learn = DataLoader(range(64), 4, sampler=instep.Sampler(range(64)), num_workers=workers), trainer()
        if torch.distributed.get_rank() in readers:
            list(loader)
        try:
            for _ in range(2):
                for batch in loader:
                    learn(batch)
        except instep.ExactError as error:
            return str(error)
        finally:
            torch.distributed.barrier()
        return ""

    assert ("has read the whole loader alone" in "".join(on_ranks(2, work))) == (len(readers) == 1)


def by_hand(batch):
    weight = torch.zeros(1, requires_grad=True)
    (weight * batch).sum().backward()
    torch.distributed.all_reduce(weight.grad)


@pytest.mark.parametrize("workers", [0, 1])
def test_short_epochs_without_a_torch_optimizer_advance_but_a_warm_up_and_looks_do_not(workers):
    def work():
        loader, epochs = DataLoader(range(64), 4, sampler=instep.Sampler(range(64)), num_workers=workers), []
        for _ in range(2 * torch.distributed.get_rank()):
            list(islice(loader, 3))
        for batch in islice(loader, 2):
            by_hand(batch)
        for _ in range(3):
            for batch in islice(loader, 2):
                by_hand(batch)
            epochs.append(loader.sampler.epoch)
        return epochs

    assert agreed(2, work) == [0, 1, 2]


def test_ranks_on_different_epochs_are_refused_without_a_torch_optimizer_too():
    def work():
        loader = DataLoader(range(64), 4, sampler=instep.Sampler(range(64)))
        if torch.distributed.get_rank():
            list(loader)
        try:
            list(map(by_hand, loader))
        except instep.ExactError as error:
            return str(error)
        finally:
            torch.distributed.barrier()
        return ""

    assert "has read the whole loader alone" in "".join(on_ranks(2, work))


@pytest.mark.parametrize("reader", [0, 1])
def test_distribute_read_on_one_rank_raises_and_a_slow_rank_is_waited_for(reader, monkeypatch):
    def work():
        sampler, is_reader = instep.distribute(range(8)), torch.distributed.get_rank() == reader
        if is_reader:
            with pytest.raises(instep.ExactError, match=f"rank {1 - reader} waits in a later collective"):
                next(iter(sampler))
        torch.distributed.barrier()
        if not is_reader:
            time.sleep(0.2)
        return list(sampler)

    monkeypatch.setattr(arrival, "_LOOK_SECONDS", 0.02)
    monkeypatch.setattr(arrival, "_PATIENCE_SECONDS", 200)
    assert on_ranks(2, work) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_look_is_no_epoch_in_a_single_process_either_and_keeps_a_resumed_position():
    sampler, learn = instep.Sampler(range(40)), trainer()
    loader, whole = DataLoader(range(40), 4, sampler=sampler), list(instep.Sampler(range(40)))
    sampler.load_state_dict(sampler.state_dict() | {"position": 8})
    next(iter(loader))
    assert [index for batch in loader for index in (learn(batch) or batch.tolist())] == whole[8:]
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(6)}) > 2


def one_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def on_a_thread(loader):
    def fill():
        for batch in loader:
            batches.put(batch)
        batches.put(None)

    batches = queue.Queue(2)
    threading.Thread(target=fill, daemon=True).start()
    while (batch := batches.get(timeout=60)) is not None:
        yield batch


def in_pairs(loader):
    batches = iter(loader)
    while pair := list(islice(batches, 2)):
        yield torch.cat(pair)


class Pooled(BatchSampler):
    def __iter__(self):
        for pool in BatchSampler(self.sampler, 4 * self.batch_size, False):
            yield from BatchSampler(sorted(pool), self.batch_size, False)


def states_of_two_epochs(wrap, **options):
    """For each step the state's position, or None if it is refused, and the epoch of the state after each loop."""
    sampler, learn, positions, epochs = instep.Sampler(range(32)), trainer(), [], []
    batches = options.pop("batches", BatchSampler)(sampler, 4, False)
    loader = DataLoader(range(32), batch_sampler=batches, **options)
    for _ in range(2):
        for batch in wrap(loader):
            learn(batch)
            try:
                positions.append(sampler.state_dict()["position"])
            except instep.ExactError as error:
                assert "consumed=" in str(error) and sampler.state_dict(consumed=4)["position"] == 4
                positions.append(None)
        epochs.append(sampler.state_dict()["epoch"])
    return positions, epochs


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [one_ahead, on_a_thread, list])
def test_a_state_behind_a_prefetching_wrapper_is_refused_except_between_epochs(wrap, workers):
    assert agreed(1, lambda: states_of_two_epochs(wrap, num_workers=workers)) == ([None] * 16, [1, 2])


def test_a_state_behind_a_batch_sampler_with_a_pool_is_refused():
    assert states_of_two_epochs(iter, batches=Pooled) == ([None] * 16, [1, 2])


@pytest.mark.parametrize("workers", [0, 1])
def test_wrappers_that_do_not_read_ahead_of_a_step_are_no_obstacle(workers):
    def work():
        return [states_of_two_epochs(wrap, num_workers=workers)[0] for wrap in (lambda all: (x for x in all), in_pairs)]

    # Until the second step, a first one of two batches looks like reading ahead.
    assert agreed(1, work) == [[*range(4, 32, 4), 0] * 2, [None, 16, 24, 0, 8, 16, 24, 0]]


@pytest.mark.parametrize("make", [lambda: instep.distribute(range(24)), lambda: instep.Sampler(range(24))])
def test_accelerate_may_not_divide_them_again(make):
    accelerate = pytest.importorskip("accelerate")

    def work():
        os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
        prepare = accelerate.Accelerator(cpu=True).prepare
        return [len(batch) for batch in prepare(DataLoader(range(24), 4, sampler=make()))]

    def refused():
        with pytest.raises(instep.ExactError, match="Accelerate divides that again"):
            work()

    on_ranks(2, refused)
    assert agreed(1, work) == [4] * 6


def test_a_long_dataset_costs_no_memory():
    tracemalloc.start()
    indices = list(islice(instep.Sampler(range(10**12), 8, 3), 256))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(indices)) == 256 and max(indices) > 10**11 and peak < 1 << 20


class Wild:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(torch.tensor(random.SystemRandom().sample(range(self.length), self.length)))


@pytest.mark.parametrize(
    ("options", "lengths"), [({}, [8] * 3), ({"drop_last": True}, [7] * 3), ({"pad": False}, [8, 7, 7])]
)
def test_distribute_deals_one_draw(options, lengths, monkeypatch):
    def work():
        sampler = instep.distribute(Wild(22), **options)
        return len(sampler), list(sampler)

    monkeypatch.setattr(import_module("instep.library.distribute"), "_SAMPLES_A_MESSAGE", 2)
    claimed, shares = zip(*on_ranks(3, work), strict=True)
    assert list(claimed) == list(map(len, shares)) == lengths
    assert len(set(dealt(shares))) == min(sum(lengths), 22)


def test_distribute_gives_one_order_in_messages_of_any_size(monkeypatch):
    def work():
        return list(instep.distribute(RandomSampler(range(1000))))

    whole = on_ranks(1, work)[0]
    monkeypatch.setattr(import_module("instep.library.distribute"), "_SAMPLES_A_MESSAGE", 8)
    monkeypatch.setattr(import_module("instep.library.distribute"), "_MESSAGE_BYTES", 48)
    assert on_ranks(2, work) == [whole[::2], whole[1::2]]


def test_distribute_takes_batch_samplers_and_workers_and_leaves_the_scripts_streams_alone():
    def work():
        torch.manual_seed(0)
        loader = DataLoader(
            range(24), batch_sampler=instep.distribute(BatchSampler(RandomSampler(range(24)), 4, False)), num_workers=2
        )
        return [[index for batch in loader for index in batch.tolist()] for _ in range(2)], torch.rand(1).item()

    (first, after), (second, also_after) = on_ranks(2, work)
    assert after == also_after and first[0] != first[1]
    assert all(sorted(first[epoch] + second[epoch]) == list(range(24)) for epoch in range(2))


def test_distribute_streams_an_endless_sampler_and_passes_on_its_failure():
    def endless():
        yield from range(20_000)
        raise OSError("index file is gone")

    def work():
        items = iter(instep.distribute(endless()))
        assert next(items) == torch.distributed.get_rank()
        with pytest.raises((OSError, RuntimeError), match="index file is gone"):
            list(items)

    on_ranks(2, work)


def test_distribute_sets_the_epoch_and_refuses_a_share():
    inner = DistributedSampler(range(30), 1, 0)
    sampler = instep.distribute(inner)
    assert list(sampler) != list(sampler) and inner.epoch == 1
    inner.set_epoch(7)
    assert list(sampler) == list(inner) and inner.epoch == 7
    with pytest.raises(ValueError, match="only one rank's shard"):
        instep.distribute(DistributedSampler(range(30), 2, 0))


@pytest.mark.parametrize("make", [lambda: instep.distribute(Wild(24)), lambda: instep.Sampler(range(24))])
def test_lightning_does_not_shard_them_again(make, tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), [[], []]

        def training_step(self, batch):
            self.seen[self.current_epoch] += batch.tolist()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def work():
        module = Recorder()
        options = {"strategy": "ddp", "plugins": [TorchElasticEnvironment()], "barebones": True, "max_epochs": 2}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, default_root_dir=tmp_path, **options)
        trainer.fit(module, DataLoader(range(24), 4, sampler=make(), num_workers=1))
        return module.seen

    first, second = on_ranks(2, work)
    assert first[0] != first[1] and all(sorted(first[epoch] + second[epoch]) == list(range(24)) for epoch in range(2))
