"""The promise: the same bits on any number of ranks, and the gradient of one big batch."""

import copy
import os
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import exact_workloads as workloads
from support.exact_workloads import WORKLOADS, train
from support.forked_ranks import agreed
from torch import nn
from torch.utils.data import default_collate

import instep
from instep.exact import exchange, pool, shared_memory

TRANSPORTS = {"memory": {}, "gloo": {"shared_memory": False}, "overlap": {"overlap": True}}


@pytest.fixture(autouse=True, scope="module")
def warm():
    workloads.gpt2(), workloads.bert()


def train_all(options, builds=WORKLOADS):
    return {build.__name__: train(build, **options) for build in builds}


@cache
def alone(shards):
    return agreed(1, train_all, {"shards": shards}, join=False)


def small_pieces(monkeypatch):
    """So that small models too span many buckets and blocks, and take both rounds of messages."""
    monkeypatch.setattr(pool, "_HOST_MESSAGE", 1024)
    monkeypatch.setattr(pool, "_LARGEST_BUCKET", 4096)
    monkeypatch.setattr(exchange, "_BLOCK", 512)
    monkeypatch.setattr(exchange, "_SMALL", 1024)


@pytest.mark.parametrize("ranks", [2, 3, 8, *(pytest.param(each, marks=pytest.mark.slow) for each in (4, 5))])
def test_every_architecture_ends_on_the_same_bits(ranks):
    assert agreed(ranks, train_all, {"shards": 8}) == alone(8)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_transport_gives_those_bits(transport, monkeypatch):
    small_pieces(monkeypatch)
    builds = [workloads.resnet, workloads.experts, workloads.checkpointed, workloads.bf16_weights, workloads.fourier]
    assert agreed(3, train_all, TRANSPORTS[transport], builds).items() <= alone(8).items()


@pytest.mark.parametrize(
    ("hosts", "shards", "overlap"),
    [
        ("abab", 8, True),
        ("abbaaba", 8, False),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("aab", 8, True), ("aabbcc", 3, True), ("abc", 8, False)]
        ),
    ],
)
@pytest.mark.gpu_like
def test_any_placement_of_ranks_on_hosts_gives_those_bits(hosts, shards, overlap, monkeypatch):
    def work():
        os.environ["NCCL_HOSTID"] = hosts[torch.distributed.get_rank()]
        return train_all({"shards": shards, "overlap": overlap}, [workloads.checkpointed, workloads.bf16_weights])

    expected = agreed(1, work)
    small_pieces(monkeypatch)
    assert agreed(len(hosts), work) == expected


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_with_more_ranks_than_shards(transport):
    assert agreed(5, train_all, {"shards": 3, **TRANSPORTS[transport]}) == alone(3)


@settings(max_examples=12)
@given(
    shards=st.integers(1, 13),
    ranks=st.integers(2, 6),
    batch_size=st.integers(3, 50),
    build=st.sampled_from([workloads.experts, workloads.checkpointed, workloads.fp16]),
    transport=st.sampled_from(sorted(TRANSPORTS)),
)
def test_any_shards_ranks_and_batch_size(shards, ranks, batch_size, build, transport):
    expected = agreed(1, train, build, shards, 1, batch_size)
    assert agreed(ranks, lambda: train(build, shards, 1, batch_size, **TRANSPORTS[transport])) == expected


def test_the_shard_count_does_matter():
    assert agreed(1, train, workloads.mlp, 4) != alone(8)["mlp"]


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
def test_loader_workers_change_nothing(options):
    assert agreed(2, lambda: train(workloads.resnet, loader_options=options)) == alone(8)["resnet"]


def test_without_room_in_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "FOLDER", str(tmp_path / "absent"))
    assert agreed(2, train, workloads.mlp) == alone(8)["mlp"]


def test_long_waits_hand_over_to_gloo_and_leave_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "FOLDER", str(tmp_path))
    monkeypatch.setattr(shared_memory, "_POLL_SECONDS", 1e-4)
    assert agreed(3, train, workloads.mlp) == alone(8)["mlp"]
    assert not list(tmp_path.iterdir())


def distance_from_one_batch(build):
    instep.seed(0)
    work = build()
    plain = copy.deepcopy(work.model)
    whole = (work.collate or default_collate)([work.dataset[index] for index in range(21)])
    loss, weight = work.loss(plain, whole)
    loss.backward()
    run = instep.Exact(work.model, shards=8)
    step = next(iter(run.loader(work.dataset, 21, collate_fn=work.collate)))
    for batch in step:
        run.backward(*work.loss(work.model, batch))
    assert step.weight == weight and abs(step.loss - loss) < 1e-6 * loss
    pairs = list(zip(work.model.parameters(), plain.parameters(), strict=True))
    assert all((own.grad is None) == (other.grad is None) for own, other in pairs)
    assert all(own.grad is None or own.grad.stride() == own.stride() for own, _ in pairs)
    own, other = (
        torch.cat([p.grad.flatten() for p in side if p.grad is not None]) for side in zip(*pairs, strict=True)
    )
    return ((own - other).norm() / other.norm()).item()


def channels_last():
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 4))
    data = torch.utils.data.TensorDataset(torch.randn(21, 3, 4, 4), torch.randint(4, (21,)))
    return workloads.Workload(model.to(memory_format=torch.channels_last), data)


def always_looping():
    work = workloads.checkpointed(dropout=0)
    work.dataset.tensors[0][:, 0] = 1
    return work


@pytest.mark.parametrize(
    "build", [lambda: workloads.gpt2(dropout=0), workloads.experts, channels_last, always_looping, workloads.fourier]
)
def test_the_gradient_is_that_of_one_big_batch(build):
    assert agreed(3, distance_from_one_batch, build) < 1e-6


def test_running_statistics_are_those_of_the_shards_in_turn():
    def work():
        instep.seed(0)
        norms = (
            nn.BatchNorm1d(3, momentum=0.3),
            nn.BatchNorm1d(3, momentum=None),
            nn.InstanceNorm1d(3, track_running_stats=True),
        )
        model = nn.Sequential(nn.Conv1d(3, 3, 1), *norms, norms[0], nn.BatchNorm1d(3).eval())
        plain, data = copy.deepcopy(model), torch.randn(40, 3, 5) + 2
        run = instep.Exact(model, shards=5)
        for step in run.loader(data, 20):
            for x in step:
                run.backward(model(x).square().mean())
        for x in data.split(4):
            plain(x)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        return True

    assert agreed(3, work)


def adversarial(toggle):
    instep.seed(0)
    maker, judge = nn.Linear(3, 8), nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    run = instep.Exact([maker, judge], shards=5)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (judge, maker)]
    for step in run.loader(workloads.vectors(), 15):
        for turn, optimizer in enumerate(optimizers):
            judge.requires_grad_(not (toggle and turn))
            optimizer.zero_grad()
            for real, _ in step:
                fake = maker(torch.randn(len(real), 3))
                run.backward(-judge(fake).mean() if turn else (judge(fake.detach()) - judge(real)).tanh().mean())
            optimizer.step()
    return instep.fingerprint(maker, judge, optimizers)


def test_two_sweeps_a_step_with_two_optimizers():
    assert agreed(1, adversarial, True) == agreed(3, adversarial, True) == agreed(2, adversarial, False)


def test_thawing_a_layer_and_several_backward_calls_and_kept_gradients():
    def work():
        instep.seed(0)
        model, data = (
            nn.Sequential(nn.Linear(8, 4).requires_grad_(False), nn.Linear(4, 4)),
            workloads.vectors(samples=36),
        )
        plain, run = copy.deepcopy(model), instep.Exact(model, shards=4)
        for step in run.loader(data, 12):
            for each in (model, plain):
                each[0].requires_grad_(run.step > 0)
            workloads.classify(plain, data[12 * run.step : 12 * run.step + 12])[0].backward()
            for x, y in step:
                run.backward(*workloads.classify(model, (x[:1], y[:1])))
                run.backward(*workloads.classify(model, (x[1:], y[1:])))
            gradients = [each.grad for each in model.parameters()]
            torch.testing.assert_close(gradients, [each.grad for each in plain.parameters()])
        return instep.fingerprint(gradients)

    assert agreed(1, work) == agreed(3, work)


def test_each_shard_and_step_has_its_own_streams_and_ranks_share_one_between_steps():
    def work():
        run, inside, between = instep.Exact(nn.Linear(1, 1), shards=4), [], []
        for step in run.loader(range(12), 4):
            between.append(torch.rand(1).item())
            inside += [torch.rand(1).item() for _ in step]
            between.append(torch.rand(1).item())
        inside = [None, None], inside
        torch.distributed.all_gather_object(*inside)
        return between + inside[0][0] + inside[0][1]

    assert len(set(agreed(2, work))) == 6 + 12
