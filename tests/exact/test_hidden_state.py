"""What differs by rank or by launcher outside the model's parameters and buffers."""

import copy
import importlib
import os
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.exact_workloads import classify, vectors
from support.forked_ranks import agreed, on_ranks
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import instep
from instep.exact import data_comparison


def train(model, data=None, loss=classify, loading=None, **options):
    """The fingerprint, or the refusal."""
    try:
        with instep.Exact(model, shards=4, **options) as run:
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            loader = run.loader(vectors(samples=48) if data is None else data, 12, **loading or {})
            for step in loader:
                for batch in step:
                    run.backward(*loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()
    except instep.ExactError as error:
        return str(error)
    return instep.fingerprint(model)


def seeded(build):
    def work():
        instep.seed(0)
        return build()

    return work


def assert_exact(build):
    alone = agreed(1, seeded(build))
    assert len(alone) == 16 and agreed(3, seeded(build)) == alone, alone


def assert_refused(build, words, ranks=2):
    errors = on_ranks(ranks, seeded(build))
    assert any(words in error for error in errors) and all(len(error) > 16 for error in errors), errors


class Records(list):
    """Its samples have a field that differs by rank."""

    def __init__(self, field):
        super().__init__((x, y, field) for x, y in vectors(samples=48))


def one_label_differs():
    data = vectors(samples=48)
    data.tensors[1][-1] = dist.get_rank()
    return data


def collate_by_rank(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x, (y + dist.get_rank()) % 4


@pytest.mark.parametrize(
    ("data", "loading"),
    [
        (one_label_differs, {}),
        (lambda: Subset(vectors(), [*range(23), 23 + dist.get_rank()]), {}),
        (lambda: list(vectors())[:: 1 - 2 * dist.get_rank()], {"num_workers": 1}),
        (lambda: list(vectors())[dist.get_rank() :], {"name": "train"}),
        (lambda: list(vectors())[:: 1 - 2 * dist.get_rank()], {"sampler": range(24)}),
        (vectors, {"collate_fn": collate_by_rank}),
    ],
)
def test_data_that_differs_by_rank_is_refused(data, loading):
    assert_refused(lambda: train(nn.Linear(8, 4), data(), loading=loading), "differs between rank 0 and rank 1")


class Computed:
    """It holds nothing that differs, as one that reads files does not."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.full([8], index + 0.5 * (index == 40) * dist.get_rank()), index % 4


class Listed(Computed):
    def __init__(self, field):
        self.rank, self.entries = dist.get_rank(), [(f"/{dist.get_rank()}/{n}.png", n % 4, 0) for n in range(96)]
        self.entries[20] = (
            "/a/b.png",
            *((0, dist.get_rank()) if field == "unused" else (dist.get_rank() * bool(field), 0)),
        )

    def __getitem__(self, index):
        return torch.full([8], index / 48), self.entries[index][1]


class Streamed(Computed, torch.utils.data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(48))


@pytest.mark.filterwarnings("ignore:.*every rank loads every sample")
@pytest.mark.parametrize(
    ("data", "small", "workers"),
    [(Computed, 48, 0), (Streamed, 0, 0), (lambda: Listed("label"), 0, 0), (lambda: Listed("label"), 0, 1)],
)
def test_one_sample_that_differs_by_rank_is_refused(data, small, workers, monkeypatch):
    monkeypatch.setattr(data_comparison, "_SMALL", small)
    assert_refused(lambda: train(nn.Linear(8, 4), data(), loading={"num_workers": workers}), "differs between rank 0")


@pytest.mark.parametrize("field", ["", "unused"])
def test_what_a_dataset_holds_may_differ_if_its_samples_do_not(field, monkeypatch):
    def build():
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = train(nn.Linear(8, 4), Listed(field))
        told = any("`dataset.entries` differs" in str(each.message) for each in caught)
        assert told == (field == "unused" and (dist.get_rank(), dist.get_world_size()) == (0, 3))
        return result

    monkeypatch.setattr(data_comparison, "_SMALL", 0)
    assert_exact(build)


def test_map_refuses_it_too():
    def work():
        with pytest.raises(instep.ExactError, match=r"data of run\.map differs"):
            instep.Exact(nn.Linear(1, 1)).map(lambda x: x, torch.arange(8) + dist.get_rank(), 4)

    on_ranks(2, work)


def test_fields_that_training_does_not_use_may_differ():
    assert_exact(lambda: train(nn.Linear(8, 4), Records(f"/scratch/{dist.get_rank()}/image.png")))
    assert_exact(lambda: train(nn.Linear(8, 4), Records(dist.get_rank()), compare_data=False))


def test_a_dataset_that_no_seed_controls_is_refused_on_one_rank_too():
    class Noisy(list):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + np.random.default_rng().normal(), y

    assert_refused(lambda: train(nn.Linear(8, 4), Noisy(vectors())), "loaded twice", ranks=1)


def test_the_dataset_is_not_read_in_the_parent_of_workers():
    class Opened(list):
        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info()
            return index

    def work():
        run = instep.Exact(nn.Linear(1, 1))
        return [run.state_dict()["step"] for step in run.loader(Opened(range(8)), 4, num_workers=1) if list(step)]

    assert agreed(1, work) == [1, 2]


def with_teacher(given=False, prepare=lambda teacher: teacher, **options):
    student = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    teacher = prepare(copy.deepcopy(student).requires_grad_(False))

    def loss(_, batch):
        return (student(batch[0] + 1) - teacher(batch[0])).square().mean(), None

    return train(nn.ModuleList([student, teacher]) if given else student, loss=loss, **options)


class Hiding(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.unregistered = [nn.InstanceNorm1d(1, track_running_stats=True)]

    def forward(self, x):
        return super().forward(self.unregistered[0](x[:, None])[:, 0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_module_with_buffers_that_exact_was_not_given_is_refused(ranks):
    assert_refused(with_teacher, "teacher.1.running_mean", ranks)
    assert_refused(lambda: train(Hiding()), "unregistered.0.running_mean", ranks)


@pytest.mark.parametrize("options", [{"given": True}, {"prepare": nn.Module.eval}, {"ignore_buffers": "*teacher*"}])
def test_each_remedy_for_it_works(options):
    assert_exact(lambda: with_teacher(**options))


class Stateful(nn.Linear):
    def __init__(self, use):
        super().__init__(8, 4)
        self.use, self.calls, self.center, self.table = use, 0, torch.zeros(4), None
        self.noise, self.norm = np.random.default_rng(), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.use(self, self.norm(nn.functional.dropout(super().forward(x) + self.noise.normal())))


def centered(self, out):
    self.center = 0.9 * self.center + 0.1 * out.detach().mean(0)
    return out - self.center


def centered_in_place(self, out):
    return out - self.center.lerp_(out.detach().mean(0), 0.1)


def annealed(self, out):
    self.calls += 1
    return out / self.calls


def logged(self, out):
    self.calls += 1
    self.center, self.attached = self.center + out.detach().mean(0), out
    return out


def cached(self, out):
    if self.table is None:
        self.table = torch.arange(4.0)
    return out + self.table


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("use", "name"), [(centered, "center"), (centered_in_place, "center"), (annealed, "calls")])
def test_an_attribute_that_passes_from_shard_to_shard_is_refused(use, name, ranks):
    assert_refused(lambda: train(Stateful(use)), f"`{name}` changed while a shard ran, and its module then", ranks)


@pytest.mark.parametrize("use", [logged, cached])
@pytest.mark.parametrize("precision", [False, True])
def test_logs_and_caches_pass_and_the_test_leaves_no_trace(use, precision):
    def build(**options):
        model = Stateful(use)
        result = train(model, loss=torch.autocast("cpu", enabled=precision)(classify), **options)
        assert model.calls in (0, 16) or dist.get_world_size() > 1
        return result

    assert_exact(build)
    assert agreed(1, seeded(build)) == agreed(1, seeded(lambda: build(ignore_buffers=["calls", "center", "table"])))


def test_metrics_may_be_updated_in_shards():
    metrics = pytest.importorskip("torchmetrics")

    class Meter(nn.Module):
        total = 0.0

        def forward(self, value):
            self.total = self.total + value
            return self.total

    def build():
        mean, meter = metrics.MeanMetric(), Meter()

        def loss(model, batch):
            value, weight = classify(model, batch)
            mean.update(value.detach()), meter(value.detach())
            return value, weight

        return train(nn.Linear(8, 4), loss=loss)

    assert_exact(build)


@pytest.mark.parametrize("shared", [True, False])
def test_a_second_iterator_may_not_be_read_across_shards(shared):
    def build():
        loader = DataLoader(torch.randn(64, 8), 1)
        batches = iter(loader)

        def loss(model, batch):
            extra = next(batches) if shared else sum(loader)
            return classify(model, (batch[0] + extra, batch[1]))

        return train(nn.Linear(8, 4), loss=loss)

    assert_refused(build, "took a batch from a DataLoader") if shared else assert_exact(build)


PACKAGE = """
import random
import numpy as np, torch, instep
RNG = np.random.default_rng(0)
def jitter(x):
    return x + RNG.normal()
def closed():
    own = random.Random(0)
    return lambda x: x * own.random()
class Flip:
    rng = random.Random(0)
    def __call__(self, x):
        return self.apply(x)
    def apply(self, x):
        return x * self.rng.choice([-1, 1])
class Data(list):
    def __getitem__(self, index):
        return jitter(super().__getitem__(index))
def main():
    model, scale = torch.nn.Linear(8, 4), closed()
    run = instep.Exact(model, shards=4)
    for step in run.loader(Data(torch.randn(24, 8)), 12):
        for x in step:
            run.backward(model(scale(x) + RNG.normal()).square().mean())
    return instep.fingerprint(model.weight.grad)
"""


class Transformed(list):
    def __init__(self, transform, samples=48):
        super().__init__(vectors(samples=samples))
        self.transform = transform

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return self.transform(x), y


def package(folder):
    folder.mkdir(exist_ok=True)
    (folder / "noisy_project.py").write_text(PACKAGE)

    def imported():
        sys.path.insert(0, str(folder))
        return importlib.import_module("noisy_project")

    return imported


def test_an_installed_project_has_the_bits_of_its_checkout(tmp_path):
    installed, checkout = package(tmp_path / "site-packages"), package(tmp_path / "src")
    expected = agreed(1, seeded(lambda: checkout().main()))
    assert [agreed(ranks, seeded(lambda: installed().main())) for ranks in (1, 3)] == [expected] * 2


@pytest.mark.parametrize("take", [lambda it: it.jitter, lambda it: it.closed(), lambda it: it.Flip()])
def test_generators_of_an_installed_library_are_seeded(take, tmp_path):
    library = package(tmp_path / "site-packages")
    assert_exact(lambda: train(nn.Linear(8, 4), Transformed(take(library()))))


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = random.Random(0)

    def forward(self, x):
        return x + self.rng.random()


def many_datasets():
    shift = [Shift() for _ in range(70)]
    return train(nn.Linear(8, 4), ConcatDataset([Transformed(each, 2) for each in shift]), loading={"shuffle": True})


def deep_transforms():
    transform = Shift()
    for _ in range(8):
        transform = nn.Sequential(transform)
    return train(nn.Linear(8, 4), Transformed(transform))


def augmentation_outside_the_model():
    augment = nn.Sequential(Shift())
    return train(nn.Linear(8, 4), loss=lambda model, batch: classify(model, (augment(batch[0]), batch[1])))


@pytest.mark.parametrize("build", [many_datasets, deep_transforms, augmentation_outside_the_model])
def test_generators_are_found_in_long_lists_at_depth_and_in_other_modules(build):
    assert_exact(build)


class Graphed(torch.autograd.Function):
    """Returns its gradient in a static buffer, as a CUDA graph does."""

    static = torch.zeros(4)

    @staticmethod
    def forward(ctx, weight, x):
        ctx.x = x
        return (weight * x).sum(1).mean()

    @staticmethod
    def backward(ctx, gradient):
        return Graphed.static.copy_(gradient * ctx.x.mean(0)).detach(), None


@pytest.mark.parametrize("calls", [1, 3])
def test_gradients_in_a_static_buffer_are_summed_rightly(calls):
    def work():
        instep.seed(0)
        data, weight, found = torch.randn(48, 4), nn.Parameter(torch.ones(4)), []
        run = instep.Exact([weight], shards=8)
        for step in run.loader(TensorDataset(data), 24):
            for (x,) in step:
                for part in x.chunk(calls):
                    run.backward(Graphed.apply(weight, part), len(part))
            torch.testing.assert_close(weight.grad, data.chunk(2)[step.position].mean(0))
            found.append(instep.fingerprint(weight.grad))
            weight.grad = None
        return found

    assert agreed(1, work) == agreed(3, work)


def plain_step(model):
    model(torch.ones(8)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_an_exact_that_drives_nothing_says_so():
    def work():
        run = instep.Exact(model := nn.Linear(8, 4))
        with pytest.raises(instep.ExactError, match="Exact has no part in this training"):
            plain_step(model)
        loader = run.loader(vectors(), 8)
        plain_step(model)  # this may be a warm-up
        with pytest.raises(instep.ExactError, match="Exact has no part in this training"):
            run.close()
        with instep.Exact(model) as run:
            loader = run.loader(vectors(), 8)
            plain_step(model)
            for batch in next(iter(loader)):
                run.backward(*classify(model, batch))
            plain_step(model)

    on_ranks(1, work)


def python(source, folder, **variables):
    (folder / "script.py").write_text(source)
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("_NUM_THREADS", "_CONFIG"))}
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True, timeout=120)


def test_the_manuals_first_example_builds_on_one_thread_and_ends_quietly(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "exact.md").read_text("utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    source = example.replace("instep.seed(0)", "assert torch.get_num_threads() == 1\ninstep.seed(0)")
    done = python(source, tmp_path, OMP_NUM_THREADS="2")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "threads"),
    [
        ("import instep, torch", 1),
        ("import helper, torch, instep; instep.seed(0)", 1),
        ("import torch, instep; torch.set_num_threads(2); instep.seed(0)", 2),
        ("import helper, torch, instep; torch.set_num_threads(2); instep.seed(0)", 2),
    ],
)
@pytest.mark.parametrize("uses", ["instep.Exact", "instep.Sampler"])
@pytest.mark.ci
def test_only_a_program_with_exact_gets_one_thread(start, threads, uses, tmp_path):
    (tmp_path / "helper.py").write_text("import instep")
    (tmp_path / "other.py").write_text(f"import instep\ndef main():\n    return {uses}")
    line = "" if "helper" in start else uses
    source = f"{start.replace('helper', 'helper, other')}\nprint(torch.get_num_threads())\n{line}"
    source += "\nimport os; print('CUBLAS_WORKSPACE_CONFIG' in os.environ)"
    expected = threads if uses == "instep.Exact" else 2
    assert python(source, tmp_path, OMP_NUM_THREADS="2").stdout == f"{expected}\n{uses == 'instep.Exact'}\n"
