"""`make_exact` on Lightning's Trainer."""

import os
import pickle
import signal
import warnings
from functools import partial

import pytest
import torch
from support.forking import forked
from support.trainer_ranks import WORLD_SIZES, each_rank, refusal, result
from torch import nn
from torch.utils import data

import instep

pytestmark = pytest.mark.slow
ci = pytest.mark.ci


@pytest.fixture(scope="module", autouse=True)
def frameworks():
    """Imported only if a test here runs."""
    global jobs, L
    from support import lightning_jobs as jobs

    L = jobs.L


def on_all(folder, make=None, sizes=WORLD_SIZES, **changes):
    first, *others = (
        result(ranks, jobs.fit, folder / str(ranks), make or jobs.Classifier, **changes) for ranks in sizes
    )
    for other in others:
        assert other == first
    return first


def module(**methods):
    return type("Changed", (jobs.Classifier,), methods)


def logged(outcome, name):
    return [row[name] for row in outcome["logs"] if name in row]


def saving(package=None, **when):
    def callbacks():
        return [(package or L).callbacks.ModelCheckpoint(filename="{step}", save_top_k=-1, **when)]

    return callbacks


def checkpoint(folder, step):
    return next(folder.rglob(f"step={step}.ckpt"))


def assert_goes_on(resumed, whole):
    assert resumed["bits"] == whole["bits"] and resumed["steps"] == whole["steps"]
    assert resumed["logs"] and resumed["logs"] == whole["logs"][-len(resumed["logs"]) :]


@ci
@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_one_result_for_every_split_and_across_a_resume(name, tmp_path):
    package = jobs.PACKAGES[name]
    make = jobs.Classifier if package is L else jobs.OldClassifier
    whole = on_all(tmp_path, make, package=package, callbacks=saving(package, every_n_train_steps=1))
    assert len(logged(whole, "loss_step")) == 6 and logged(whole, "val_seen") == [27, 27]
    # Inside an epoch, before the validation at its end, and before the short step.
    for saved_on, step, ranks in [(2, 1, 3), (3, 3, 1), (1, 5, 2)]:
        resumed = result(ranks, jobs.fit, tmp_path, make, checkpoint(tmp_path / str(saved_on), step), package=package)
        assert_goes_on(resumed, whole)
        assert len(logged(resumed, "val_loss")) == 1 + (step <= 3)


def plateau(self):
    """It halves the rate after every epoch but the first."""
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


@ci
@pytest.mark.parametrize("when", ["epoch", "validation", "max_steps"])
def test_a_resume_does_what_was_still_due(when, tmp_path):
    make, limits = module(configure_optimizers=plateau), {"max_epochs": -1, "max_steps": 12}
    whole = result(1, jobs.fit, tmp_path, make, **limits)
    callbacks, step = saving(save_on_train_epoch_end=when != "validation"), 4 if when == "max_steps" else 6
    result(2, jobs.fit, tmp_path, make, callbacks=callbacks, **limits | {"max_steps": 4 if step == 4 else 7})
    assert_goes_on(result(3, jobs.fit, tmp_path, make, checkpoint(tmp_path, step), **limits), whole)


def signalled(name, number, step, rank):
    """A module that gets the signal inside one of its methods, on one rank."""

    def method(self, batch, batch_idx):
        if (self.global_step, self.global_rank) == (step, rank) and not sent:
            sent.append(signal.raise_signal(number))
        return getattr(jobs.Classifier, name)(self, batch, batch_idx)

    sent = []
    return module(**{name: method}, configure_optimizers=plateau)


@ci
@pytest.mark.parametrize(("step", "rank"), [(1, 1), (2, 0)], ids=["inside an epoch", "in its last step"])
def test_sigterm_stops_all_ranks_after_the_step(step, rank, tmp_path):
    def preempted():
        def callbacks():
            return [L.callbacks.OnExceptionCheckpoint(tmp_path, "preempted")]

        with pytest.raises(L.utilities.exceptions.SIGTERMException):
            jobs.fit(tmp_path, signalled("training_step", signal.SIGTERM, step, rank), callbacks=callbacks)

    make, saved = module(configure_optimizers=plateau), tmp_path / "preempted.ckpt"
    each_rank(2, preempted, on_main_thread=True)
    assert torch.load(saved, weights_only=True)["global_step"] == step + 1
    assert_goes_on(result(3, jobs.fit, tmp_path, make, saved), result(1, jobs.fit, tmp_path, make))


@ci
@pytest.mark.parametrize(("name", "step"), [("training_step", 4), ("validation_step", 6)])
def test_slurms_requeue_saves_a_checkpoint_that_resumes_exactly(name, step, tmp_path):
    def requeued():
        rank, ranks = os.environ["RANK"], os.environ["WORLD_SIZE"]
        os.environ.update(SLURM_JOB_ID="7", SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
        os.environ.update(SLURM_NTASKS=ranks, SLURM_NTASKS_PER_NODE=ranks)
        commands = []
        L.trainer.connectors.signal_connector.call = commands.append
        make = signalled(name, signal.SIGUSR1, step, 1)
        return jobs.fit(tmp_path / "job", make, max_epochs=3)["bits"], commands

    make = module(configure_optimizers=plateau)
    whole = result(1, jobs.fit, tmp_path, make, max_epochs=3)
    first, second = each_rank(2, requeued, on_main_thread=True)
    assert first == (whole["bits"], [["scontrol", "requeue", "7"]]) and second == (whole["bits"], [])
    (saved,) = (tmp_path / "job").glob("hpc_ckpt_*.ckpt")
    assert_goes_on(result(3, jobs.fit, tmp_path, make, saved, max_epochs=3), whole)


def test_a_resume_keeps_the_work_of_the_modules_last_hook(tmp_path):
    def shrink(self, outputs, batch, batch_idx):
        with torch.no_grad():
            self.layers[0].weight.mul_(0.9 + 0.1 * torch.rand(()))

    make = module(on_train_batch_end=shrink)
    whole = result(2, jobs.fit, tmp_path, make, callbacks=saving(every_n_train_steps=2), enable_progress_bar=True)
    assert_goes_on(result(3, jobs.fit, tmp_path, make, checkpoint(tmp_path, 4), enable_progress_bar=True), whole)


@ci
def test_it_trains_and_logs_as_plain_lightning_does(tmp_path):
    """SGD without clipping shows a wrong factor, which Adam would hide."""

    def sgd(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    make = partial(module(configure_optimizers=sgd), dropout=0.0, shuffle=False)
    plain = result(1, jobs.fit, tmp_path, make, exact=False, gradient_clip_val=None)
    exact = result(3, jobs.fit, tmp_path, make, gradient_clip_val=None)
    assert exact["weights"] == pytest.approx(plain["weights"], abs=1e-5)
    for ours, theirs in zip(exact["logs"], plain["logs"], strict=True):  # Lightning logs a step's last micro-batch
        assert ours | {"loss_step": 0} == pytest.approx(theirs | {"loss_step": 0}, abs=1e-4)


@ci
def test_fp16_skips_the_same_steps(tmp_path):
    def fit(resume=None, **changes):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-6)
        plugin = L.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return jobs.fit(tmp_path, resume=resume, plugins=[plugin], **changes), scaler.get_scale()

    whole, scale = result(1, fit)
    assert 2.0**6 <= scale < 2.0**24 and result(3, fit, callbacks=saving(every_n_train_steps=2)) == (whole, scale)
    assert_goes_on(result(2, fit, checkpoint(tmp_path, 2))[0], whole)


def checkpointed(self, x):
    return torch.utils.checkpoint.checkpoint(self.layers, x, use_reentrant=False)


def lbfgs(self):
    return torch.optim.LBFGS(self.parameters(), max_iter=2)


def augment(self, batch, dataloader_idx):
    batch[0] += torch.randn_like(batch[0])
    return batch


class Lengths:
    """A batch sampler whose batches differ in size."""

    def __len__(self):
        return 14

    def __iter__(self):
        order = torch.randperm(54).tolist()
        return iter([order[start : start + 2 + start % 3] for start in range(0, 42, 3)])


class Stream(data.IterableDataset):
    def __iter__(self):
        return (jobs.samples(54)[index] for index in torch.randperm(54))


def loader(**options):
    return lambda self: data.DataLoader(jobs.samples(54), **options)


def divided(self):
    dataset, trainer = jobs.samples(54), self.trainer
    return data.DataLoader(
        dataset, 4, sampler=data.DistributedSampler(dataset, trainer.world_size, trainer.global_rank)
    )


def skipping(self, batch, batch_idx):
    loss = jobs.Classifier.training_step(self, batch, batch_idx)["loss"]
    return None if batch_idx < 2 and batch[1][0] == 0 else loss


VARIANTS = {
    "bf16": ({"forward": checkpointed}, {"precision": "bf16-mixed"}),
    "bf16-true": ({}, {"precision": "bf16-true"}),
    "lbfgs": ({"configure_optimizers": lbfgs}, {"gradient_clip_val": None}),
    "transfer": ({"on_before_batch_transfer": augment, "on_train_batch_start": lambda self, batch, index: None}, {}),
    "batch_sampler": ({"train_dataloader": loader(batch_sampler=Lengths())}, {}),
    "weighted": ({"train_dataloader": loader(batch_size=4, sampler=data.WeightedRandomSampler([1] * 54, 54))}, {}),
    "workers": ({"train_dataloader": loader(batch_size=4, num_workers=1, persistent_workers=True, drop_last=True)}, {}),
    "distributed": ({"train_dataloader": divided}, {"reload_dataloaders_every_n_epochs": 1}),
    "stream": ({"train_dataloader": lambda self: data.DataLoader(Stream(), 4)}, {"max_steps": 6}),
    "fraction": ({}, {"limit_train_batches": 0.9, "limit_val_batches": 3, "val_check_interval": 0.5, "max_epochs": 3}),
    "skipping": ({"training_step": skipping}, {}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[ci] * (name in ("bf16", "batch_sampler", "stream"))) for name in VARIANTS]
)
def test_variants_also_across_a_resume(name, tmp_path):
    methods, changes = VARIANTS[name]
    make = module(**methods)
    whole = on_all(tmp_path, make, (1, 3), callbacks=saving(every_n_train_steps=1), **changes)
    step = whole["steps"] - 1
    assert_goes_on(result(2, jobs.fit, tmp_path, make, checkpoint(tmp_path / "3", step), **changes), whole)


def test_intervals_and_limits_count_a_ranks_micro_batches(tmp_path):
    outcomes = [
        result(ranks, jobs.fit, tmp_path, limit_train_batches=12 // ranks, val_check_interval=6 // ranks)
        for ranks in (1, 3)
    ]
    assert outcomes[0] == outcomes[1] and outcomes[0]["steps"] == 4 and len(logged(outcomes[0], "val_loss")) == 4


def test_torch_compile(tmp_path):
    def inner():
        model = jobs.Classifier()
        model.layers.compile(backend="aot_eager")
        return model

    def step(self, batch):
        self.log("loss", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]), on_epoch=True)
        return loss

    whole = module(training_step=step, on_train_epoch_end=lambda self: None)
    on_all(tmp_path, inner, (1, 2), max_epochs=1)
    on_all(tmp_path, lambda: torch.compile(whole(), backend="aot_eager"), (1, 2), limit_val_batches=0)


@ci
def test_early_stopping_the_best_model_and_hooks(tmp_path):
    def work():
        class Watching(L.Callback):
            def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
                assert len(outputs["logits"]) == len(batch[1])
                seen.append(outputs["loss"].item())

            def on_after_backward(self, trainer, module):
                seen.append(module.layers[0].weight.grad.sum().item())

            def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
                seen.append((batch_idx, batch[0].sum().item(), outputs.sum().item()))

        def validation_step(self, batch, batch_idx):
            jobs.Classifier.validation_step(self, batch, batch_idx)
            return self.logits[-1]

        seen, best = [], L.callbacks.ModelCheckpoint(tmp_path / str(jobs.accumulation()), monitor="val_loss")
        callbacks = [Watching(), L.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2), best]
        L.seed_everything(0)
        model = module(validation_step=validation_step)()
        trainer = instep.make_exact(jobs.trainer(tmp_path, callbacks=callbacks, max_epochs=9))
        trainer.fit(model)
        assert trainer.accumulate_grad_batches * trainer.world_size == 6
        return (
            seen,
            trainer.global_step,
            trainer.validate(model, ckpt_path="best", verbose=False),
            best.best_model_score,
        )

    seen, steps, (scores,), best = result(1, work)
    assert steps == 9 and scores["val_loss"] == best and result(3, work) == (seen, steps, [scores], best)


def run_test(folder, step, exact=True, loaders=1, options=None, **methods):
    L.seed_everything(0)
    model, trainer, forwards = module(test_step=step, **methods)(), jobs.trainer(folder), []
    model.right = 0
    model.register_forward_hook(lambda *_: forwards.append(1))
    if exact:
        instep.make_exact(trainer, **options or {})
    loaders = [data.DataLoader(jobs.samples(27, seed), 4) for seed in range(loaders)]
    return trainer.test(model, loaders, verbose=False), model.right, len(forwards)


@ci
def test_evaluation_is_shared_out_and_equals_one_plain_process(tmp_path):
    def step(self, batch, batch_idx, dataloader_idx):
        self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]) + batch_idx + dataloader_idx)

    scores, _, forwards = result(1, run_test, tmp_path, step, exact=False, loaders=2)
    assert forwards == 14 and each_rank(3, run_test, tmp_path, step, loaders=2) == [(scores, 0, 6)] * 3


@ci
@pytest.mark.parametrize("first", [0, 2])
def test_an_evaluation_that_counts_in_an_attribute_runs_on_all_ranks(first, tmp_path):
    def step(self, batch, batch_idx):
        logits = self(batch[0])
        if batch_idx >= first:
            self.right += 1 + logits.argmax(1).eq(batch[1]).sum().item()

    plain = result(1, run_test, tmp_path, step, exact=False)[1]
    assert [each[1] for each in each_rank(3, run_test, tmp_path, step)] == [plain] * 3


def test_a_late_change_in_place_is_refused_unless_evaluation_is_not_shared(tmp_path):
    def step(self, batch, batch_idx):
        if batch_idx == 2:
            self.counts += 1

    def start(self):
        self.counts = torch.zeros(())

    assert "share_evaluation=False" in refusal(2, run_test, tmp_path, step, on_test_start=start)
    assert result(2, run_test, tmp_path, step, on_test_start=start, options={"share_evaluation": False})


def count_right(self, batch, batch_idx):
    self.hits.append(self(batch[0]).argmax(1).eq(batch[1]).sum())
    if self.counts:
        self.right += len(batch[1])


def over_ranks(tensor):
    torch.distributed.all_reduce(tensor)
    return tensor


def summed(self):
    self.log("hits", over_ranks(torch.stack(self.hits).sum()) * 1.0)


def gathered(self):
    torch.distributed.all_gather_object([None] * self.trainer.world_size, [int(each) for each in self.hits])


def counter_summed(self):
    instep.agree(self.right, "sum")


def rightly_combined(self):
    total = torch.stack(self.hits).sum()
    self.log("hits", over_ranks(torch.stack(self.hits[self.global_rank :: self.trainer.world_size]).sum()) * 1.0)
    self.log("ranks", over_ranks(torch.ones(())) / self.trainer.world_size)
    torch.distributed.all_reduce(total, torch.distributed.ReduceOp.MAX)
    torch.distributed.broadcast(total, 0)
    instep.agree(total > 0)


def combining(ranks, check, folder, end):
    methods = {"on_test_start": lambda self: setattr(self, "hits", []), "counts": end is counter_summed}
    return check(ranks, run_test, folder, count_right, on_test_epoch_end=end, **methods)


@pytest.mark.parametrize(("end", "name"), [(summed, "hits"), (gathered, "hits"), (counter_summed, "right")])
def test_a_scripts_own_sum_of_what_all_ranks_hold_is_refused(end, name, tmp_path):
    assert f"combines `{name}` over the ranks" in combining(2, refusal, tmp_path, end)


def test_its_other_collectives_are_not(tmp_path):
    assert combining(2, result, tmp_path, rightly_combined)[0] == combining(1, result, tmp_path, rightly_combined)[0]


def counting(self, batch, batch_idx):
    self.calls = getattr(self, "calls", 0) + 1
    return jobs.Classifier.training_step(self, batch, batch_idx)


def gathering(self, batch, batch_idx):
    return self.all_gather(self(batch[0]), sync_grads=True).sum()


def mixing(self, batch, batch_idx):
    batch[0].mul_(0.5)


def own_share(self):
    indices = range(self.global_rank, 54, self.trainer.world_size)
    return data.DataLoader(jobs.samples(54), 4, sampler=data.SubsetRandomSampler(indices))


def unseeded():
    torch.seed()
    return jobs.Classifier()


def manual(self):
    jobs.Classifier.__init__(self)
    self.automatic_optimization = False


REFUSED = {
    "`calls` changes with each micro-batch": {"training_step": counting},
    "a collective": {"training_step": gathering},
    "on_after_batch_transfer": {"on_train_batch_start": mixing},
    "sampler that ignores the ranks": {"train_dataloader": own_share},
    "one DataLoader for training": {"train_dataloader": lambda self: [data.DataLoader(jobs.samples(9), 3)] * 2},
    "Pass a torch DataLoader": {"train_dataloader": lambda self: iter([])},
    "manual optimization": {"__init__": manual},
}


@ci
@pytest.mark.parametrize("cause", REFUSED)
def test_a_module_that_cannot_be_exact_is_refused(cause, tmp_path):
    assert cause in refusal(2, jobs.fit, tmp_path, module(**REFUSED[cause]))


class Uneven(data.Dataset):
    """One late sample differs by rank, and nothing that the dataset holds does."""

    def __len__(self):
        return 54

    def __getitem__(self, index):
        x, y = jobs.samples(54)[index]
        return x + (index == 41) * torch.distributed.get_rank(), y


class UnevenStream(data.IterableDataset):
    def __iter__(self):
        return (Uneven()[index] for index in range(54))


@pytest.mark.parametrize("kind", [Uneven, UnevenStream])
def test_one_sample_that_differs_by_rank_is_refused(kind, tmp_path):
    make = module(train_dataloader=lambda self: data.DataLoader(kind(), 4))
    assert "differs between rank 0 and rank 1" in refusal(2, jobs.fit, tmp_path, make, limit_val_batches=0)


class Reshuffled:
    """Each order is a shuffle of the one before."""

    def __init__(self):
        self.order = torch.arange(54)

    def __len__(self):
        return 54

    def __iter__(self):
        self.order = self.order[torch.randperm(54)]
        return iter(self.order.tolist())


def test_a_sampler_that_has_started_over_is_refused_unless_each_epoch_has_a_new_one(tmp_path):
    make = module(train_dataloader=lambda self: data.DataLoader(jobs.samples(54), 4, sampler=Reshuffled()))
    changes = {"reload_dataloaders_every_n_epochs": 1}
    whole = result(1, jobs.fit, tmp_path, make, callbacks=saving(save_on_train_epoch_end=True), **changes)
    assert "has started over" in refusal(2, jobs.fit, tmp_path, make, checkpoint(tmp_path, 3))
    assert_goes_on(result(1, jobs.fit, tmp_path, make, checkpoint(tmp_path, 3), **changes), whole)


def test_a_trainer_that_cannot_be_exact_is_refused(tmp_path):
    for cause, callback in {
        "changes accumulate_grad_batches": lambda: L.callbacks.GradientAccumulationScheduler({1: 2}),
        "tune first": L.callbacks.LearningRateFinder,
        "WeightAveraging": lambda: L.callbacks.StochasticWeightAveraging(0.1),
    }.items():
        assert cause in refusal(1, jobs.fit, tmp_path, callbacks=lambda callback=callback: [callback()])
    assert "SyncBatchNorm" in refusal(
        2, jobs.fit, tmp_path, lambda: nn.SyncBatchNorm.convert_sync_batchnorm(jobs.Classifier())
    )
    assert "instep.seed" in refusal(2, jobs.fit, tmp_path, unseeded)
    for strategy in L.strategies.FSDPStrategy, L.strategies.DeepSpeedStrategy:

        def sharded(strategy=strategy):
            trainer = jobs.trainer(tmp_path)
            trainer.strategy.__class__ = strategy  # either needs a GPU
            instep.make_exact(trainer)

        assert strategy.__name__ in refusal(1, sharded)
    result(1, jobs.fit, tmp_path, exact=False, callbacks=saving())
    assert "without make_exact" in refusal(1, jobs.fit, tmp_path, resume=checkpoint(tmp_path, 3))


def test_one_process_without_a_seed_is_warned(tmp_path):
    def work():
        with warnings.catch_warnings(record=True) as caught:
            instep.make_exact(jobs.trainer(tmp_path, max_epochs=1)).fit(unseeded())
        return [str(each.message) for each in caught]

    assert any("seed_everything" in message for message in result(1, work))


def test_ranks_that_lightning_forks_and_a_trainer_that_it_pickles(tmp_path):
    def work(**changes):
        L.seed_everything(0)
        model, trainer = jobs.Classifier(), instep.make_exact(jobs.trainer(tmp_path, logger=False, **changes))
        pickle.loads(pickle.dumps(trainer)).fit(model)  # as ddp_spawn does
        return instep.fingerprint(model)

    def forking():
        del os.environ["RANK"]
        os.environ.update(GLOO_SOCKET_IFNAME="lo")
        return work(devices=2, strategy="ddp_fork", accumulate_grad_batches=3)

    assert forked(forking, seconds=120) == [result(1, work)]
