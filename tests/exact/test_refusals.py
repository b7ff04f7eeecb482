"""What would break the promise raises on every rank, and nothing hangs."""

import os

import pytest
import torch
import torch.distributed as dist
from support.exact_workloads import classify, mlp, train, vectors
from support.forked_ranks import agreed, on_ranks
from torch import nn
from torch.utils.data import IterableDataset

import instep

transports = pytest.mark.parametrize("options", [{}, {"shared_memory": False}, {"overlap": True}], ids=str)


def loop(model=None, inside=None, between=None, data=None, **options):
    """Train with extra code in each shard and after each step, and return the error that ends it."""
    instep.seed(0)
    model = model or nn.Linear(8, 4)
    try:
        with instep.Exact(model, shards=4, **options) as run:
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in run.loader(data or vectors(), 8):
                for batch in step:
                    if inside and inside(run, step, optimizer) == "break":
                        break
                    run.backward(*classify(model, [each.to(run.device) for each in batch]))
                optimizer.step()
                optimizer.zero_grad()
                if between:
                    between(run, step, optimizer)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def fail_at(shard):
    def inside(run, step, optimizer):
        if (run.step, step.shard) == (2, shard):
            raise KeyError("boom")

    return inside


@transports
@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.gpu_like
def test_an_exception_in_a_shard_reaches_all_ranks(options, shard):
    first, *others = on_ranks(3, lambda: loop(inside=fail_at(shard), **options))
    assert first == "KeyError: 'boom'"
    assert all("rank 0 left step 2 early at" in other and "test_refusals.py" in other for other in others)


@transports
@pytest.mark.gpu_like
def test_a_run_goes_on_exactly_after_all_ranks_caught_a_failure(options):
    def work(fail):
        instep.seed(0)
        model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
        run, optimizer = instep.Exact(model, shards=4, **options), torch.optim.SGD(model.parameters(), 0.1)
        loader = run.loader(vectors(samples=48), 12)
        while loader.epoch == 0:
            try:
                for step in loader:
                    for batch in step:
                        run.backward(*classify(model, batch))
                        if fail and (run.step, step.shard) == (2, 2):
                            fail = False
                            raise MemoryError
                    optimizer.step()
                    optimizer.zero_grad()
            except (MemoryError, instep.ExactError):
                pass
        return instep.fingerprint(model)

    assert agreed(2, work, True) == agreed(1, work, False)


@transports
def test_an_exception_in_the_dataset_reaches_all_ranks(options):
    class Corrupt(list):
        def __getitem__(self, index):
            if index == 23:
                raise OSError("sample 23 is truncated")
            return super().__getitem__(index)

    errors = on_ranks(2, lambda: loop(data=Corrupt(vectors()), **options))
    assert errors == ["SharedError: rank 1 raised OSError: sample 23 is truncated", "OSError: sample 23 is truncated"]


def test_an_exception_between_steps_reaches_all_ranks():
    errors = on_ranks(2, lambda: loop(between=lambda run, *_: 1 / run.rank))
    assert "rank 0 raised ZeroDivisionError" in errors[1]


@transports
def test_a_rank_that_dies_ends_the_others(options):
    errors = on_ranks(2, lambda: loop(between=lambda run, *_: run.rank and os._exit(1), **options))
    assert "another rank has ended" in errors[0]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("inside", "words"),
    [
        (lambda *_: "break", "early"),
        (lambda *_: dist.all_reduce(torch.ones(1)), "collective (allreduce) was called inside a shard"),
        (lambda run, step, optimizer: optimizer.step(), "optimizer.step() was called before"),
        (lambda run, *_: run.model.bias.sum().backward(), "call run.backward"),
        (lambda run, *_: run.state_dict(), "still open"),
        (lambda run, step, _: step.loss, "only after"),
        (lambda run, *_: run.backward(torch.ones(2)), "one element"),
        (lambda run, *_: run.backward(run.model.bias.sum(), weight=-1), "cannot be -1"),
    ],
)
def test_misuse_inside_a_shard(ranks, inside, words):
    assert all(words in error for error in on_ranks(ranks, lambda: loop(inside=inside)))


def test_zero_grad_inside_the_loop_does_not_silently_keep_old_gradients():
    def work():
        model = nn.Linear(8, 4)
        run = instep.Exact(model)
        with pytest.raises(instep.ExactError, match="zero_grad"):
            for step in run.loader(vectors(), 8):
                for batch in step:
                    model.zero_grad()
                    run.backward(*classify(model, batch))

    on_ranks(1, work)


class Codebook(nn.Linear):
    def __init__(self, update):
        super().__init__(8, 4)
        self.update = update
        self.register_buffer("usage", torch.zeros(8))

    def forward(self, x):
        self.update(self, x.mean(0))
        return super().forward(x)


@pytest.mark.parametrize(
    "update",
    [
        lambda self, x: self.usage.add_(x),
        lambda self, x: self.usage.data.add_(x),
        lambda self, x: setattr(self, "usage", x),
    ],
)
@pytest.mark.gpu_like
def test_unknown_buffer_updates(update):
    assert all("`usage` changed while a shard ran" in error for error in on_ranks(2, lambda: loop(Codebook(update))))
    assert agreed(2, lambda: loop(Codebook(update), ignore_buffers=["us*"])) == "no error"


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda: nn.SyncBatchNorm(4), "`1` (SyncBatchNorm)"),
        (lambda: nn.Embedding(4, 4, sparse=True), "sparse=False"),
        (lambda: nn.Embedding(4, 4, max_norm=1), "max_norm"),
        (lambda: nn.LazyLinear(4), "no shape yet"),
        (lambda: nn.Linear(4, 4, device="meta"), "cpu and meta"),
        (lambda: nn.parallel.DistributedDataParallel(nn.Linear(4, 4)), "takes its place"),
        (lambda: nn.Linear(4, 4 + dist.get_rank()), "rank 0 has `1.weight` (4, 4)"),
    ],
)
def test_models_that_cannot_be_exact(layer, words):
    assert words in agreed(2, lambda: loop(nn.Sequential(nn.Linear(8, 4), layer())))


@pytest.mark.parametrize(
    ("between", "words"),
    [
        (lambda run, *_: run.model.bias.data.add_(run.rank), "rank 1 differs from rank 0 in `bias`"),
        (lambda run, *_: run.rank or run.map(lambda x: x, range(4), 4), "the ranks have diverged"),
        (lambda run, *_: run.rank or run.verify(), "the ranks have diverged"),
        (lambda *_: torch.set_num_threads(2), "threads"),
    ],
)
def test_ranks_that_part_between_steps(between, words):
    assert all(words in error for error in on_ranks(2, lambda: loop(between=between)))


def test_a_stream_that_differs_by_rank():
    class Sharded(IterableDataset):
        def __iter__(self):
            return iter(list(vectors())[dist.get_rank() :: 2])

    assert all("have diverged" in error for error in on_ranks(2, lambda: loop(data=Sharded())))


@pytest.mark.parametrize("together", [True, False])
def test_a_parameter_outside_the_model(together):
    def work():
        model, temperature = nn.Linear(8, 4), nn.Parameter(torch.ones(()))
        groups = [[*model.parameters(), temperature]] if together else [model.parameters(), [temperature]]
        run, optimizers = instep.Exact(model), [torch.optim.SGD(group, 0.1) for group in groups]
        with pytest.raises(instep.ExactError, match="was not in the model"):
            for step in run.loader(vectors(), 8):
                for batch in step:
                    run.backward(classify(model, batch)[0] * temperature)
                for optimizer in optimizers:
                    optimizer.step()

    on_ranks(2, work)


def test_an_unrelated_model_may_train_between_steps():
    other = nn.Linear(2, 2)

    def between(*_):
        other(torch.ones(2)).sum().backward()
        torch.optim.SGD(other.parameters(), 0.1).step()

    assert agreed(2, lambda: loop(between=between)) == "no error"


def test_compiled_code_may_not_fall_back_to_eager_on_one_rank():
    def inside(run, step, optimizer, function=torch.compile(lambda x: x + 1, backend="eager")):  # noqa: B008
        function(torch.ones(2 + 4 * run.step + step.shard))

    assert "RecompileLimit" in agreed(1, lambda: loop(inside=inside))


def test_closing_puts_settings_and_the_process_group_back():
    def settings():
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), dist.is_initialized()

    def work():
        torch.set_num_threads(3)
        with instep.Exact(nn.Linear(1, 1)):
            during = settings()
        return during, settings(), train(mlp) == train(mlp)

    assert agreed(1, work, join=False) == ((1, True, True), (3, False, False), True)
