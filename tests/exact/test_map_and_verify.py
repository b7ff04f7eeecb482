import itertools
import random

import pytest
import torch
from support import exact_workloads as workloads
from support.forked_ranks import agreed, on_ranks
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

import instep
from instep.exact.loading import Shards


def evaluate(workers):
    instep.seed(0)
    work = workloads.resnet()
    run, before = instep.Exact(work.model, shards=3), instep.fingerprint(work.model)

    def function(batch):
        return {"logits": work.model(batch[0]), "rest": (batch[1], [random.random() for _ in batch[1]])}

    first, second = (run.map(function, work.dataset, 16, num_workers=workers) for _ in range(2))
    assert first["logits"].shape == (45, 4) and not first["logits"].requires_grad
    assert torch.equal(first["rest"][0], work.dataset.labels) and len({*first["rest"][1], *second["rest"][1]}) == 90
    assert instep.fingerprint(work.model) == before
    return instep.fingerprint(first, second)


def test_map_gives_each_sample_once_in_order_with_the_same_bits():
    assert agreed(1, evaluate, 0) == agreed(2, evaluate, 1) == agreed(5, evaluate, 0)


def test_map_with_ragged_outputs_few_samples_and_a_failure():
    def work():
        run, rows = instep.Exact(nn.Linear(1, 1), shards=2), [torch.ones(length) for length in (1, 2, 3, 4)]
        assert [len(row) for row in run.map(lambda x: x, rows, 4, collate_fn=workloads.padded)] == [2, 2, 4, 4]
        assert run.map(lambda x: x, [5], 4).tolist() == [5] and run.map(lambda x: x, [], 4) == []
        with pytest.raises((ValueError, instep.ExactError), match="one entry for each"):
            run.map(lambda x: x.sum(), [5], 4)

    on_ranks(3, work)


@pytest.mark.quick
@pytest.mark.parametrize("indices", [[4, 0, 0, 2], [1], [-1, 0], [torch.tensor(1)]])
def test_rows_of_plain_tensors_are_those_that_collating_gives(indices):
    images = torch.randn(6, 3, 3, 1)
    tensors = [images, images.permute(0, 3, 1, 2), images[:, 0], torch.arange(6), torch.arange(6).to(torch.uint16)]
    for each in tensors:
        for dataset in each, TensorDataset(each, images), Subset(Subset(TensorDataset(each), range(1, 6)), [4] * 5):
            found = Shards(dataset, default_collate, None, images.device).load(((), indices))
            expected = default_collate([dataset[index] for index in indices])
            assert type(found) is type(expected) and instep.fingerprint(found) == instep.fingerprint(expected)
            assert [part.stride() for part in found] == [part.stride() for part in expected]


def verified(build, verify=True, evaluate=False, **options):
    instep.seed(0)
    work = build()
    run, optimizers = instep.Exact(work.model, shards=4, **options), work.optimizers(work.model)
    try:
        for step in run.loader(work.dataset, 16):
            if verify:
                run.verify()
            workloads.take_step(run, work, optimizers, step)
            if evaluate:
                run.map(lambda batch: work.model(batch[0]), work.dataset, 16)
    except instep.ExactError as error:
        return str(error)
    return instep.fingerprint(work.model)


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), (2, {"overlap": True}), (5, {})])
def test_verifying_and_evaluating_change_nothing(ranks, options):
    plain = agreed(1, verified, workloads.resnet, False)
    assert len(plain) == 16 and agreed(ranks, lambda: verified(workloads.resnet, evaluate=True, **options)) == plain


def counting():
    work, calls = workloads.mlp(), itertools.count(1)
    work.model.register_forward_hook(lambda module, inputs, output: output * next(calls))
    return work


def unsteady_backward():
    work = workloads.mlp()
    work.model[0].bias.register_hook(lambda gradient: gradient * (1 + 1e-4 * random.SystemRandom().random()))
    return work


def unseeded_data():
    class Noisy(list):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + random.SystemRandom().random(), y

    return workloads.Workload(workloads.mlp().model, Noisy(workloads.vectors()))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("build", "words"),
    [
        (counting, "the loss is not"),
        (unsteady_backward, "gradients of `0.bias` are not"),
        (unseeded_data, "data differs"),
    ],
)
def test_verify_exposes(ranks, build, words):
    assert words in agreed(ranks, verified, build)
