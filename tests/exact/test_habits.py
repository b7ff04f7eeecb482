"""Things that scripts do around the loop, each of which must keep the promise or be refused."""

import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.exact_workloads import classify, mlp, vectors
from support.forked_ranks import agreed, on_ranks
from torch import nn

import instep

NOISE = np.random.default_rng(0)
TRANSPORTS = pytest.mark.parametrize("options", [{}, {"shared_memory": False}, {"overlap": True}], ids=str)


def jitter(x):
    return x + NOISE.normal()


class Jittered(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return jitter(x), y


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(jitter(x))


def train(model, data, loss=classify, before_step=lambda run: None, **loading):
    run, optimizer = instep.Exact(model, shards=4), torch.optim.Adam(model.parameters())
    for step in run.loader(data, 12, **loading):
        for batch in step:
            run.backward(*loss(model, batch))
        before_step(run)
        optimizer.step()
        optimizer.zero_grad()
    return instep.fingerprint(model, optimizer)


def global_generator_in_the_dataset():
    return train(nn.Linear(8, 4), Jittered(vectors()), num_workers=dist.get_world_size() // 2)


def global_generator_in_the_model():
    return train(Noisy(8, 4), vectors())


def generators_in_the_loop():
    own = random.Random(), torch.Generator(), np.random.RandomState()

    def mixed(model, batch):
        share = own[0].random() + torch.rand((), generator=own[1]) + own[2].rand()
        return classify(model, (batch[0] * share, batch[1]))

    before = own[0].getstate()
    result = train(nn.Linear(8, 4), vectors(), mixed)
    assert own[0].getstate() == before
    return result


def forever(loader):
    while True:
        yield from loader


def moved(step):
    for x, y in step:
        yield x.float(), y


def steps_and_shards_from_helpers():
    model, rng = nn.Linear(8, 4), np.random.default_rng(0)
    run = instep.Exact(model, shards=4)
    steps = forever(run.loader(vectors(), 25))
    for _ in range(3):
        for x, y in moved(next(steps)):
            run.backward(*classify(model, (x * rng.beta(1, 1), y)))
    return instep.fingerprint(model.weight.grad)


def a_generator_for_each_step():
    model = nn.Linear(8, 4)
    run = instep.Exact(model, shards=4)
    for step in run.loader(vectors(), 12):
        noise = torch.Generator().manual_seed(run.step)
        for x, y in step:
            run.backward(*classify(model, (x + torch.randn(x.shape, generator=noise), y)))
    return instep.fingerprint(model.weight.grad)


def parts_in_a_dict():
    parts = {"net": nn.Linear(8, 4), "temperature": nn.Parameter(torch.ones(()))}
    run = instep.Exact(parts, shards=4)
    for step in run.loader(vectors(), 25):
        for batch in step:
            run.backward(*classify(lambda x: parts["net"](x) / parts["temperature"], batch))
    return instep.fingerprint(parts["net"].weight.grad, parts["temperature"].grad.item())


def scripted():
    return train(torch.jit.script(mlp().model), vectors())


def clamping_through_data():
    def clamp(run):
        for parameter in run.model.parameters():
            parameter.grad.data = parameter.grad.data.clamp(-0.1, 0.1)

    return train(nn.Linear(8, 4), vectors(), before_step=clamp)


def line_search():
    model = nn.Linear(8, 4)
    run, optimizer = instep.Exact(model), torch.optim.LBFGS(model.parameters(), max_iter=3)
    for step in run.loader(vectors(), 25):

        def closure(step=step):
            optimizer.zero_grad()
            for batch in step:
                run.backward(*classify(model, batch))
            return step.loss

        optimizer.step(closure)
    return instep.fingerprint(model)


def sampling_on_one_rank():
    return train(mlp().model, vectors(), before_step=lambda run: run.rank or run.model(torch.randn(3, 8)))


@pytest.mark.parametrize(
    "habit",
    [
        global_generator_in_the_dataset,
        global_generator_in_the_model,
        generators_in_the_loop,
        steps_and_shards_from_helpers,
        a_generator_for_each_step,
        parts_in_a_dict,
        pytest.param(scripted, marks=pytest.mark.torchscript),
        clamping_through_data,
        line_search,
        sampling_on_one_rank,
    ],
)
def test_the_bits_stay_the_same(habit):
    def work():
        instep.seed(0)
        return habit()

    assert agreed(1, work) == agreed(3, work)


def test_variables_left_by_earlier_steps_do_not_change_a_generators_stream():
    def work(state):
        run, sources, draws, states = instep.Exact(nn.Linear(1, 1), shards=2), [random.Random()], [], []
        if state:
            run.load_state_dict(state)
        loader = run.loader(range(2), 2)
        for _ in range(loader.epoch, 3):
            for step in loader:
                for _ in step:
                    alias = sources[0]
                    draws.append(alias.random())
            states.append(run.state_dict())
        return draws, states

    draws, states = agreed(1, work, None)
    assert agreed(1, work, states[0])[0] == draws[2:] and len(set(draws)) == 6


def test_looking_for_generators_keeps_none_of_the_scripts_tensors():
    def work():
        run, large = instep.Exact(nn.Linear(1, 1), shards=2), torch.zeros(1)
        watched = weakref.ref(large)
        for step in run.loader(range(2), 2):
            list(step)
        del large
        return watched() is None

    assert agreed(1, work)


def test_a_model_converted_in_the_middle_is_named():
    def work():
        model = nn.Linear(8, 4)
        with pytest.raises(instep.ExactError, match="`bias` changed its device, dtype or shape"):
            train(
                model,
                vectors(),
                lambda model, batch: (model(batch[0].to(model.bias)).mean(), None),
                lambda run: model.double(),
            )

    on_ranks(2, work)


@TRANSPORTS
@pytest.mark.parametrize("hold", [lambda gradient: gradient, torch.flatten, lambda gradient: gradient.numpy()])
def test_a_gradient_that_one_rank_keeps_is_not_overwritten(options, hold):
    def work():
        instep.seed(0)
        model, kept, copies = nn.Linear(8, 4), [], []
        run = instep.Exact(model, shards=4, **options)
        for step in run.loader(vectors(), 8):
            for batch in step:
                run.backward(*classify(model, batch))
            copies.append(hold(model.weight.grad.clone()))
            if run.rank == 0 and run.step > 1:
                kept.append(hold(model.weight.grad))
            model.zero_grad()
        assert run.rank or instep.fingerprint(kept) == instep.fingerprint(copies[1:])
        return instep.fingerprint(copies)

    assert agreed(1, work) == agreed(3, work)


@pytest.mark.parametrize(
    ("slip", "name"),
    [
        (lambda model: model(torch.randn(3, 8)), "1.running_mean"),
        (lambda model: nn.init.zeros_(model[0].bias), "0.bias"),
    ],
)
def test_a_change_on_one_rank_is_refused_at_the_very_next_step(slip, name):
    def work():
        model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
        with pytest.raises(instep.ExactError, match=f"rank 1 differs from rank 0 in `{name}`"):
            train(model, vectors(samples=72), before_step=lambda run: (run.rank, run.step) == (1, 5) and slip(model))

    on_ranks(2, work)
