"""`make_exact` for a Lightning Trainer."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from instep.exact import environment
from instep.exact.errors import ExactError
from instep.exact.step import Step
from instep.exact.trainers import metrics
from instep.exact.trainers.effects import Record, map_tensors, own_copy
from instep.exact.trainers.evaluation import Evaluation, Turn
from instep.exact.trainers.job import Job, Options, TrainingPosition
from instep.exact.trainers.lightning_logs import Logs
from instep.exact.trainers.lightning_resume import FitPosition
from instep.exact.trainers.lightning_signals import HeldSignals
from instep.exact.trainers.micro_batches import GroupReader, LoaderView, Source, TrainingLoader, source_of, steps_of
from instep.exact.trainers.patches import Patches, do_nothing, overrides, require_names
from instep.library import nested
from instep.library.first_seeding import CHOSEN_SEEDS
from instep.torch_compat import training as torch_internals
from instep.torch_compat.frameworks import lightning as internals

STATE_KEY = "instep"
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_SEVERAL_LOADERS = (
    "make_exact takes one DataLoader for training, and evaluates several only one after another. Join their datasets "
    "with StackDataset or ConcatDataset"
)
_CHANGED_ACCUMULATION = (
    "a callback changes accumulate_grad_batches, and the micro-batches of a step are fixed for a run: start a new run "
    "for each value"
)
_UNSEEDED = (
    "the script has not seeded torch's generator, so weights that were initialised at random differ in each run. "
    "Call seed_everything before making the model"
)
_CHANGED_BATCH = (
    "a hook at the start of a batch changed that batch, and under make_exact it sees only one of a step's "
    "micro-batches: change the batch in on_after_batch_transfer or in the step"
)


class ExactLightning:
    """Lasts as long as the trainer, and can be pickled with it for `ddp_spawn`."""

    def __init__(self, trainer: Any, package: str, options: Options) -> None:
        require_names(trainer, internals.NAMES, internals.TESTED)
        _require_supported(trainer, import_module(package))
        self.trainer, self.package, self.options, self.progress = trainer, package, options, TrainingPosition()
        self.seed: int | None = None  # the script's, read before the first job seeds the generators
        self.position: FitPosition | None = None  # during a fit
        self.final_state: dict[str, Any] | None = None  # after it
        setattr(trainer, internals.RUN, partial(self.run, getattr(trainer, internals.RUN)))
        trainer.strategy.save_checkpoint = partial(self.save, trainer.strategy.save_checkpoint)

    def run(self, run: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if self.trainer.state.fn == "predict":
            return run(module, *args, **kwargs)
        with Patches() as patches:
            _Call(self, module, patches)
            return run(module, *args, **kwargs)

    def save(self, save: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        state = self.position.state() if self.position else self.final_state
        if state and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, STATE_KEY: state}
        return save(checkpoint, *args, **kwargs)


class _Call:
    """One `fit`, `validate` or `test`. The job starts once the module is on its device and a checkpoint is loaded."""

    _job: Job
    _logs: Logs
    _moves_plainly: bool  # whether only Lightning's own code moves a batch
    _prepares_backward: bool  # whether anything scales the loss, or has a hook before backward

    def __init__(self, exact: ExactLightning, module: Any, patches: Patches) -> None:
        self._exact, self._module, self._patches = exact, module, patches
        self._lightning = lightning = import_module(exact.package)
        self._trainer = trainer = exact.trainer
        self._fits = trainer.state.fn == "fit"
        require_names(module, internals.MODULE_NAMES, internals.TESTED)
        _require_supported(trainer, lightning, module if self._fits else None)
        self._accumulation, self._limit = trainer.accumulate_grad_batches, trainer.limit_train_batches
        self._has_started = self._wants_training_data = False
        self._checkpoint: dict[str, Any] | None = None  # the part that is ours
        self._current: Step | Turn | None = None
        self._shown: tuple[Any, Any] | None = None  # the batch that hooks were given, and its tensors' versions
        self._dataloader_index = 0
        self._gradients: list[tuple[nn.Parameter, Tensor]] = []
        strategy, fit_loop = trainer.strategy, trainer.fit_loop
        self._to_device = strategy.batch_to_device
        patches.enter_context(environment.pinned(exact.options.threads, exact.options.deterministic))
        patches.callback(internals.keep_samplers(trainer))
        for undo in internals.shorten_logging(exact.package):
            patches.callback(undo)
        if hasattr(strategy, "configure_ddp"):
            patches.wrap(strategy, "configure_ddp", do_nothing)
        if self._limit:
            patches.set(trainer, limit_train_batches=1.0)
        patches.wrap(trainer, internals.RUN_LOOP, self._run_loop)
        patches.wrap(fit_loop, "setup_data", self._setup_training_data)
        patches.wrap(strategy, "load_checkpoint", self._load_checkpoint)
        patches.wrap(strategy, "process_dataloader", self._process_dataloader)

    def _load_checkpoint(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = load(*args, **kwargs)
        self._checkpoint = {STATE_KEY: checkpoint.get(STATE_KEY)}
        return checkpoint

    def _run_loop(self, run: Callable[[], Any]) -> Any:
        exact, trainer, module, patches = self._exact, self._trainer, self._module, self._patches
        strategy, epoch_loop = trainer.strategy, trainer.fit_loop.epoch_loop
        _require_supported(trainer, self._lightning, module if self._fits else None)
        seed = self._seed()
        with Patches().set(module, trainer=None):  # the loaders' and the loggers' generators are not the model's
            self._job = job = Job(
                patches,
                exact.options,
                exact.progress,
                module,
                module,
                seed=seed,
                world_size=trainer.world_size,
                accumulation=self._accumulation if self._fits else None,
                skipped=internals.CACHES,
            )
        self._has_started, self._logs = True, Logs(job, module, exact.package)
        is_plain = type(trainer.precision_plugin) is self._lightning.plugins.Precision
        self._prepares_backward = not is_plain or self._has_hook("on_before_backward")
        self._moves_plainly = not self._has_transfer_hook() and not overrides(
            strategy, self._lightning.strategies.Strategy, "batch_to_device"
        )
        loops = [epoch_loop.val_loop] if self._fits else [trainer.validate_loop, trainer.test_loop]
        for loop in loops:
            patches.wrap(loop, "setup_data", self._seeded).wrap(loop, "run", self._run_evaluation)
        for loop in [*loops, epoch_loop]:
            self._logs.install(patches, internals.results(loop))
        self._show_one_process()
        base = self._lightning.LightningModule  # torch.compile fails on Lightning's own checks in these
        patches.set(base, log=torch.compiler.disable(base.log), log_dict=torch.compiler.disable(base.log_dict))
        patches.wrap(self._lightning.LightningModule, internals.BEFORE_TRANSFER, _unless_stand_in)
        patches.wrap(strategy, "batch_to_device", self._batch_to_device)
        patches.wrap(strategy, "validation_step", self._evaluation_step)
        patches.wrap(strategy, "test_step", self._evaluation_step)
        if self._fits:
            self._count_in_steps()
            patches.wrap(strategy, "training_step", self._training_step).wrap(strategy, "backward", self._backward)
            signals = HeldSignals(trainer, job, exact.package, patches)
            position = FitPosition(trainer, job, self._logs, signals, patches)
            position.start(self._checkpoint is not None, (self._checkpoint or {}).get(STATE_KEY))
            patches.set(exact, position=position).callback(lambda: setattr(exact, "final_state", position.state()))
        return run()

    def _seed(self) -> int:
        """A seed that differs by rank gives way to rank 0's."""
        exact = self._exact
        if exact.seed is None:
            own = os.environ.get("PL_GLOBAL_SEED", torch.initial_seed())
            exact.seed = int(own) if int(own) < CHOSEN_SEEDS else 0
            is_unseeded = exact.seed != int(own) and self._fits and self._checkpoint is None
            if is_unseeded and self._trainer.world_size == 1:  # several ranks compare their weights
                warnings.warn(_UNSEEDED, stacklevel=1)
        seed = ((self._checkpoint or {}).get(STATE_KEY) or {}).get("seed", exact.seed)
        return self._trainer.strategy.broadcast(seed if exact.options.seed is None else exact.options.seed)

    def _count_in_steps(self) -> None:
        """Until now the script saw its own accumulation, from which it may have computed a schedule."""
        trainer = self._trainer
        self._patches.set(trainer, accumulate_grad_batches=1)
        if type(interval := trainer.val_check_interval) is int:
            self._patches.set(trainer, val_check_interval=math.ceil(interval / self._accumulation))
        internals.forget_training_loader(trainer)

    def _show_one_process(self) -> None:
        """Every rank holds all values, so there is nothing to combine. A training step's collectives stay refused."""
        strategy, patches = self._trainer.strategy, self._patches
        reduce, is_parallel = strategy.reduce, hasattr(strategy, "parallel_devices")

        def unless_training(alone: Callable[[Any], Any]) -> Callable[..., Any]:
            def call(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
                return original(tensor, *args, **kwargs) if self._job.engine.current else alone(tensor)

            return call

        def decide(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
            with Patches().set(strategy, reduce=reduce):
                return original(*args, **kwargs)

        patches.wrap(strategy, "reduce", unless_training(lambda tensor: tensor))
        patches.wrap(strategy, "all_gather", unless_training(lambda tensor: tensor[None] if is_parallel else tensor))
        patches.wrap(strategy, "reduce_boolean_decision", decide)
        metrics.stop_syncing(patches)

    def _setup_training_data(self, setup: Callable[[], None]) -> None:
        with Patches().set(self, _wants_training_data=True):
            self._seeded(setup) if self._has_started else setup()
        if not isinstance(self._trainer.train_dataloader, LoaderView | None):
            raise ExactError(_SEVERAL_LOADERS)

    def _seeded(self, setup: Callable[[], None]) -> None:
        """What a `*_dataloader` hook draws is the same after a resume."""
        epoch, every = self._trainer.current_epoch, self._trainer.reload_dataloaders_every_n_epochs
        with self._job.engine.streams.untouched():
            self._job.reseed("loaders", epoch - epoch % every if every else 0)
            setup()

    def _run_evaluation(self, run: Callable[[], Any]) -> Any:
        progress = self._job.progress
        self._job.reseed("evaluation", progress.step, progress.evaluations)
        return run()

    def _process_dataloader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        source, trainer = source_of(process(loader)), self._trainer
        if not self._wants_training_data:
            stage = "test" if trainer.testing else "validation"
            return _EvaluationLoader(self._job, source, not self._has_hook(f"on_{stage}_batch_start"))
        steps = self._steps(source)
        if not self._has_started:  # for `estimated_stepping_batches`
            return LoaderView(source, steps and steps * self._accumulation)
        most = None if type(self._limit) is float and self._limit == 1 else steps
        steps_loader = TrainingLoader(self._job, source, lambda: trainer.current_epoch, "training", most)
        if trainer.reload_dataloaders_every_n_epochs and not self._is_kept(source):
            steps_loader.reader.mark_rebuilt()
        return steps_loader

    def _is_kept(self, source: Source) -> bool:
        """Whether the module or the DataModule holds what decides the order, which a reloaded loader then reuses."""
        owners = self._trainer.lightning_module, getattr(self._trainer, "datamodule", None)
        held = {id(each) for owner in owners for each in getattr(owner, "__dict__", {}).values()}
        parts = [source.loader.dataset] if source.is_stream else [source.batch_sampler, source.loader.sampler]
        return any(id(each) in held for each in parts if each is not None)

    def _steps(self, source: Source) -> int | None:
        """In an epoch. `limit_train_batches` counts a rank's micro-batches, and is rounded up to whole steps."""
        shards, length = self._accumulation * self._trainer.world_size, source.length()
        steps = steps_of(source, shards)
        if type(self._limit) is int:
            most = math.ceil(self._limit / self._accumulation)
            return most if steps is None else min(steps, most)
        if length is None and self._limit != 1:
            raise ExactError("limit_train_batches cannot be a fraction of a dataset without a length: pass a number")
        return None if length is None else math.ceil(int(length * self._limit) / shards)

    def _has_hook(self, *names: str) -> bool:
        """Whether code other than Lightning's gets the batch there. Of its own callbacks, only one reads it."""
        own = (f"{self._exact.package}.",)
        return any(
            isinstance(each, self._lightning.callbacks.ThroughputMonitor)
            or not str(getattr(getattr(each, name), "__module__", "")).startswith(own)
            for each in (self._module, *self._trainer.callbacks)
            for name in names
        )

    def _has_transfer_hook(self) -> bool:
        holders, base = (self._module, self._trainer.datamodule or self._module), self._lightning.core.hooks.DataHooks
        return any(name in vars(each) or overrides(each, base, name) for each in holders for name in _TRANSFER_HOOKS)

    def _transfer(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        if self._moves_plainly and (moved := _moved(batch, self._job.engine.device)) is not None:
            return moved
        batch = getattr(self._module, internals.BEFORE_TRANSFER)(batch, dataloader_idx=self._dataloader_index)
        return self._to_device(batch, dataloader_idx=self._dataloader_index)

    def _batch_to_device(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """The stand-in goes on through the loop, unless a hook needs a real batch."""
        if not isinstance(batch, Step | Turn):
            return move(batch, *args, **kwargs)
        self._current, self._shown, self._dataloader_index = batch, None, kwargs.get("dataloader_idx", 0)
        stage = "train" if isinstance(batch, Step) else "test" if self._trainer.testing else "validation"
        wanted = self._has_hook(f"on_{stage}_batch_start", f"on_{stage}_batch_end")
        if isinstance(batch, Step):
            real = (batch.batches or [batch.spare_batch()])[0] if wanted else None
            self._job.reseed("before", self._job.engine.step)
        else:
            real = batch.batch() if wanted else None
            batch.reseed("before")
        if not wanted:
            return batch
        if self._has_transfer_hook():
            real = copy.deepcopy(real)  # they may change it in place, and will see it again
        shown = self._transfer(real)
        self._shown = shown, _versions(shown)
        return shown

    def _take_current(self, batch: Any) -> Any:
        """The stand-in that the loop has come to."""
        if batch is not (self._shown[0] if self._shown else self._current):
            raise ExactError(f"{_SEVERAL_LOADERS}, and let the step take a batch and not `dataloader_iter`")
        if self._shown and _versions(batch) != self._shown[1]:
            raise ExactError(_CHANGED_BATCH)
        return self._current

    def _training_step(self, run: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Backward runs here too. Lightning zeroes the gradients next, so they are held until its own backward."""
        trainer, module, job, step = self._trainer, self._module, self._job, self._take_current(batch)
        if trainer.accumulate_grad_batches != 1:
            raise ExactError(_CHANGED_ACCUMULATION)
        precision, parameters = trainer.precision_plugin, job.engine.gradients.parameters
        outputs: dict[int, Any] = {}
        has_idle_ranks = step.shards < trainer.world_size

        def train(batch: Any, record: Record) -> Tensor | None:
            batch = self._logs.batch = self._transfer(batch)
            output = run(batch, *args)
            loss = _loss_of(output)
            extras = {key: each for key, each in output.items() if key != "loss"} if isinstance(output, Mapping) else {}
            outputs.setdefault(step.shard, extras and map_tensors(Tensor.detach, extras))
            if loss is None:
                record.output = False
            else:
                record.output = own_copy(extras) if has_idle_ranks else None
                scaled = loss / job.engine.shards
                scaled = precision.pre_backward(scaled, module) if self._prepares_backward else scaled
                precision.backward(scaled, module, trainer.optimizers[0])
            return loss

        for parameter in parameters:
            parameter.grad = None
        records = job.train(step, train)
        self._logs.replay(internals.results(trainer.fit_loop.epoch_loop), records)
        self._shown = self._shown and (batch, _versions(batch))  # L-BFGS comes again
        self._gradients = [(each, each.grad) for each in parameters if each.grad is not None]
        for parameter, _ in self._gradients:
            parameter.grad = None
        if all(record.output is False for record in records):
            return None
        extras = next(iter(outputs.values())) if step.batches else records[step.spare_shard].output
        return {**(extras or {}), "loss": step.loss}

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._gradients = []
        return self._trainer.precision_plugin.post_backward(loss, self._module)

    def _evaluation_step(self, run: Callable[..., Any], batch: Any, *args: Any) -> Any:
        trainer, turn = self._trainer, self._take_current(batch)
        loop = trainer.fit_loop.epoch_loop.val_loop if self._fits else trainer.test_loop
        loop = trainer.validate_loop if trainer.state.fn == "validate" else loop
        results = internals.results(loop)
        takes_index = len(args) > (results.dataloader_idx is not None)

        def evaluate(batch: Any, index: int) -> Any:
            batch = self._logs.batch = self._transfer(batch)
            output = run(batch, *[index] * takes_index, *args[takes_index:])
            return own_copy(output) if self._shown else None  # only hooks read it

        if self._exact.position and turn.is_first_of_group:
            self._exact.position.before_validation_batches(f"validation batch {turn.index}")
        record = turn.evaluate(evaluate)
        self._logs.replay(results, [record])
        return record.output


class _EvaluationLoader(LoaderView):
    def __init__(self, job: Job, source: Source, may_share: bool) -> None:
        super().__init__(source, source.length())
        self._job, self._reader, self._may_share = job, GroupReader(job, source), may_share

    def __iter__(self) -> Iterator[Turn]:
        yield from Evaluation(self._job, self._reader, self._may_share)


def _unless_stand_in(hook: Callable[..., Any], module: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch if isinstance(batch, Step | Turn) else hook(module, batch, *args, **kwargs)


def _moved(batch: Any, device: torch.device) -> Any:
    """As Lightning's three hooks would move it. None unless it is a dict, list or tuple of tensors."""
    kind = type(batch)
    if kind not in (dict, list, tuple):
        return None
    values = batch.values() if kind is dict else batch
    if not all(type(each) is Tensor for each in values):
        return None
    moved = [each.to(device, non_blocking=device.type != "cpu") for each in values]
    return dict(zip(batch, moved, strict=True)) if kind is dict else kind(moved)


def _versions(batch: Any) -> list[tuple[int, int]]:
    return [(id(each), torch_internals.writes(each)) for each in nested.tensors(batch, nested.batch_children)]


def _loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not isinstance(loss, Tensor):
        raise TypeError("training_step must return a loss tensor, a dict with one under 'loss', or None")
    return loss


def _require_supported(trainer: Any, lightning: Any, module: Any = None) -> None:
    """`module` is given if it is to be trained."""
    strategy = next(each for each in type(trainer.strategy).__mro__ if each.__module__.startswith(lightning.__name__))
    callbacks = lightning.callbacks

    def has(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in trainer.callbacks)

    has_statistics = module is not None and any(isinstance(each, torch_internals.Norm) for each in module.modules())
    refusals = {
        f"{strategy.__name__} divides the model or sums gradients in an order of its own: use strategy='ddp', and "
        "PEFT or activation checkpointing if the model does not fit": strategy.__name__
        not in ("SingleDeviceStrategy", "DDPStrategy"),
        "under manual optimization the optimizers step inside a micro-batch, before the gradient is global. Use "
        "automatic optimization, or for several optimizers a loop of your own with instep.Exact": module is not None
        and not module.automatic_optimization,
        _CHANGED_ACCUMULATION: has(callbacks.GradientAccumulationScheduler),
        "a finder of the batch size or learning rate runs trial steps by each rank's memory and loss: tune first, and "
        "call make_exact after that": has(callbacks.BatchSizeFinder, callbacks.LearningRateFinder),
        "StochasticWeightAveraging recomputes BatchNorm's statistics from each rank's own batches: use the "
        "WeightAveraging callback": has_statistics and has(callbacks.StochasticWeightAveraging),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ExactError(reason)
