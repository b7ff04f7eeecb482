import pickle
import random
import tracemalloc
from collections import Counter
from importlib import import_module
from itertools import islice

import numpy as np
import pytest
import torch
from forked_ranks import agreed, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import instep
from instep.training.permutation import Permutation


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

    monkeypatch.setattr(import_module("instep.training.distribute"), "_SAMPLES_A_MESSAGE", 2)
    claimed, shares = zip(*on_ranks(3, work), strict=True)
    assert list(claimed) == list(map(len, shares)) == lengths
    assert len(set(dealt(shares))) == min(sum(lengths), 22)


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
    with pytest.raises(ValueError, match="only one rank's share"):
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
