"""One call of a Transformers Trainer's `train`."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from instep.exact.errors import ExactError
from instep.exact.step import Step
from instep.exact.trainers.effects import Record
from instep.exact.trainers.job import Job
from instep.exact.trainers.micro_batches import TrainingLoader, source_of, steps_of
from instep.exact.trainers.patches import Patches, do_nothing, overrides
from instep.torch_compat.frameworks import huggingface as internals
from instep.torch_compat.modules import all_training

if TYPE_CHECKING:
    from instep.exact.trainers.huggingface import ExactTrainer

STATE_FILE = "instep_state.pt"
_ACCUMULATION = "gradient_accumulation_steps"
_SET_MODES = nn.Module.train, PreTrainedModel.train


class _Mean:
    """Of the steps' losses. The Trainer's own is a mean over the ranks too, which rounds by their number."""

    def __init__(self, total: float = 0.0, steps: int = 0) -> None:
        self.total, self.steps = total, steps

    def add(self, loss: float) -> None:
        self.total, self.steps = self.total + loss, self.steps + 1

    @property
    def value(self) -> float:
        return self.total / max(self.steps, 1)


class _Epochs(TrainingLoader):
    """The Trainer names each epoch. For a stream without a length, it counts from 0 again after a resume."""

    first = current = 0

    def set_epoch(self, epoch: int) -> None:
        self.current = self.first + epoch


class TrainerSession:
    """The job starts when the Trainer asks for its loader. By then `model_init` and a search's trial have run."""

    _job: Job
    _loader: _Epochs

    def __init__(self, exact: "ExactTrainer", patches: Patches) -> None:
        self._exact, self._trainer, self._patches = exact, exact.trainer, patches
        self._accumulation = 0  # the script's, once the job has started
        self._shows_script = False  # whether the script's own code is running between steps
        self._since_log, self._whole_run = _Mean(), _Mean()
        self._loss = 0.0
        self._epoch = 0
        self._operations: dict[Any, int] = {}  # by the shapes in a batch
        self._sets_only_modes = False  # whether the model's `train()` is known to do nothing else
        patches.wrap(self._trainer, "get_train_dataloader", self._get_loader)

    def finish(self, output: Any) -> Any:
        if not self._accumulation:
            raise ExactError(
                f"{type(self._trainer).__name__}.train ran a loop of its own, which make_exact had no part in, so its "
                "results depend on the number of ranks. Use instep.Exact in that loop"
            )
        return output._replace(training_loss=self._whole_run.value) if isinstance(output, TrainOutput) else output

    def _start(self) -> None:
        trainer, patches = self._trainer, self._patches
        accumulation = trainer.args.gradient_accumulation_steps
        self._job = self._exact.open(patches, accumulation)
        self._job.start(step=0, epoch=0)
        self._accumulation = accumulation
        patches.set(trainer.args, gradient_accumulation_steps=1)
        patches.wrap(trainer.accelerator, "prepare_model", _without_ddp)
        for undo in internals.remember_installed_packages():
            patches.callback(undo)
        patches.wrap(trainer.accelerator, "backward", self._backward)
        patches.wrap(trainer.callback_handler, "call_event", self._call_event)
        wrappers: dict[str, Callable[..., Any]] = {
            "get_resumed_dataloader": lambda _, loader, *args: loader,
            "get_total_train_batch_size": self._as_written,
            "get_batch_samples": self._next_step,
            "training_step": self._training_step,
            "floating_point_ops": self._count_operations,
            "log": self._log,
            "save_model": self._as_written,
            internals.COUNT_INPUT_TOKENS: self._count_input_tokens,
            internals.SAVE_GENERATORS: self._save,
            internals.LOAD_GENERATORS: do_nothing,
            internals.LOAD_OPTIMIZER: self._load,
        }
        for name, wrapper in wrappers.items():
            patches.wrap(trainer, name, wrapper)

    def _as_one_process(self) -> Patches:
        return self._exact.one_process().set(self._trainer.args, gradient_accumulation_steps=self._job.engine.shards)

    def _as_written(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Callbacks, loggers and the saved arguments see the script's own accumulation."""
        arguments = self._trainer.args
        before = arguments.gradient_accumulation_steps, self._shows_script
        arguments.gradient_accumulation_steps, self._shows_script = self._accumulation, True
        try:
            result = function(*args, **kwargs)
            if arguments.gradient_accumulation_steps != self._accumulation:
                raise ExactError(
                    f"a callback changed {_ACCUMULATION}, and the micro-batches of a step are fixed for a run: start a "
                    "new run for each value"
                )
        finally:
            arguments.gradient_accumulation_steps, self._shows_script = before
        return result

    def _get_loader(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._shows_script:
            return get(*args, **kwargs)
        if not self._accumulation:
            self._start()
        arguments = self._trainer.args
        with self._as_one_process().wrap(self._trainer.accelerator, "prepare_data_loader", _unprepared):
            source = source_of(get(*args, **kwargs))
        name = "training" if arguments.data_seed is None else f"training with data seed {arguments.data_seed}"
        self._loader = loader = _Epochs(self._job, source, lambda: loader.current, name)
        return loader

    def _call_event(self, call: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        job = self._job
        if event == "on_step_end":
            job.commit()
            filtered = self._trainer.args.logging_nan_inf_filter and not math.isfinite(self._loss)
            loss = self._since_log.value if filtered else self._loss
            self._since_log.add(loss)
            self._whole_run.add(loss)
        elif event in ("on_epoch_begin", "on_epoch_end"):
            job.reseed(event, self._epoch)
            self._epoch += event == "on_epoch_end"
        return self._as_written(call, event, *args, **kwargs)

    def _next_step(
        self, get: Callable[..., Any], steps: Iterator[Step], count: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """The count of a step's labels is over all its micro-batches, whichever rank has them."""
        if self._shows_script:
            return get(steps, count, device)
        if (step := next(steps, None)) is None:
            return [], None
        with self._job.engine.channel.reporting_errors(), self._as_one_process():
            own = [_plain(get(iter([batch]), 1, torch.device("cpu"))[1]) for batch in step.batches]
        counts = [each for rank in self._job.gather(f"the start of step {self._job.engine.step}", own) for each in rank]
        self._job.reseed("before", self._job.engine.step)
        if None in counts:
            return [step], None
        total = math.fsum(counts)  # which does not depend on the order
        return [step], torch.tensor(int(total) if isinstance(counts[0], int) else total, device=device)

    def _training_step(self, run: Callable[..., Any], model: Any, step: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(step, Step):
            return run(model, step, *args, **kwargs)

        def train(batch: Any, record: Record) -> Tensor:
            return run(model, self._exact.to_device(batch), *args, **kwargs)

        with self._as_one_process().set(self._trainer, current_gradient_accumulation_steps=step.shards) as patches:
            if self._sets_only_modes and "train" not in vars(model):
                vars(model)["train"] = MethodType(_train_unless_training, model)
                patches.callback(vars(model).pop, "train")
            records = self._job.train(step, train)
        if self._job.engine.monitor.compares_values:  # after the first step, in which Transformers chooses kernels
            self._sets_only_modes = all(getattr(each.train, "__func__", None) in _SET_MODES for each in model.modules())
        self._exact.replay_logs(records, "train")
        loss = (step.loss * step.shards).to(self._trainer.args.device)
        self._loss = loss.item()
        return loss

    def _backward(self, backward: Callable[..., Any], loss: Tensor, **options: Any) -> None:
        """Accelerate would divide by an accumulation of 1."""
        accelerator = self._trainer.accelerator
        if options or accelerator.scaler is not None or accelerator.gradient_accumulation_steps != 1:
            backward(loss, **options)
        else:
            loss.backward()

    def _count_operations(self, count: Callable[..., Any], step: Any) -> int:
        """The Trainer's own count goes through all parameters for each batch, and depends only on the shapes."""
        if not isinstance(step, Step):
            return count(step)
        if overrides(self._trainer, Trainer, "floating_point_ops"):
            return sum(map(count, step.batches))
        total = 0
        for batch in step.batches:
            shapes = tuple(each.numel() for each in getattr(batch, "values", tuple)() if isinstance(each, Tensor))
            if shapes not in self._operations:
                self._operations[shapes] = count(batch)
            total += self._operations[shapes]
        return total

    def _count_input_tokens(self, count: Callable[..., Any], step: Step) -> None:
        state = self._trainer.state
        if self._trainer.args.include_num_input_tokens_seen != "no":
            before = state.num_input_tokens_seen
            with self._exact.one_process():
                for batch in step.batches:
                    count(batch)
            everyone = self._job.gather("counting input tokens", state.num_input_tokens_seen - before)
            state.num_input_tokens_seen = before + sum(everyone)

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._shows_script or self._job.effects.current):
            if {"loss", "learning_rate"} <= logs.keys() and self._since_log.steps:
                logs["loss"], self._since_log = self._since_log.value, _Mean()
            if {"train_loss", "train_runtime"} <= logs.keys():
                logs["train_loss"] = self._whole_run.value
        return log(logs, *args, **kwargs)

    def _save(self, save_generators: Callable[..., Any], folder: str) -> None:
        save_generators(folder)  # for a resume without make_exact
        if self._trainer.args.should_save:
            losses = [(each.total, each.steps) for each in (self._since_log, self._whole_run)]
            state = self._job.progress.state() | {"losses": losses, "collected": self._job.effects.state()}
            torch.save(state, os.path.join(folder, STATE_FILE))

    def _load(self, load_optimizer: Callable[..., Any], folder: str | None) -> None:
        load_optimizer(folder)
        if folder is None:
            return
        job, trainer, path = self._job, self._trainer, Path(folder, STATE_FILE)
        state = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
        steps, step = steps_of(self._loader.source, job.engine.shards), trainer.state.global_step
        self._epoch, done = divmod(step, steps) if steps else (0, step)
        if not job.load(state, _ACCUMULATION):
            job.start(step, self._epoch)
            return
        assert state is not None
        if trainer.args.ignore_data_skip:
            job.refuse(
                "ignore_data_skip starts the interrupted epoch again: leave it out, as skipping loads no samples"
            )
            job.start(step, self._epoch)
        elif not steps:
            self._epoch = self._loader.first = job.cursor.epoch
        elif divmod(job.cursor.epoch * steps + job.steps_in_epoch(job.cursor), steps) != (self._epoch, done):
            job.refuse(
                f"the checkpoint is from step {job.steps_in_epoch(job.cursor)} of epoch {job.cursor.epoch}, and with "
                f"{steps} steps an epoch the Trainer resumes from step {done} of epoch {self._epoch}. Keep the "
                "dataset and the batch size for each device, and let each epoch run to its end"
            )
        self._since_log, self._whole_run = (_Mean(*each) for each in state["losses"])
        job.effects.load(state["collected"], job.engine.device)
        if not trainer.args.restore_callback_states_from_checkpoint:
            _restore_callbacks(trainer)


def _restore_callbacks(trainer: Any) -> None:
    """Their counters, such as early stopping's. Their arguments stay as the script gave them."""
    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
    for name, saved in trainer.state.stateful_callbacks.items():
        alike = [each for each in callbacks if type(each).__name__ == name]
        # For several callbacks of one class, the Trainer appends their states at each save.
        for callback, state in zip(alike, saved[-len(alike) :] if isinstance(saved, list) else [saved], strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _train_unless_training(model: nn.Module, mode: bool = True) -> nn.Module:
    """The Trainer sets every module's mode for each micro-batch, which takes many times as long as reading them."""
    return model if mode is True and all_training(model) else type(model).train(model, mode)


_train_unless_training.__name__ = "train"  # by which a model that holds it is pickled


def _without_ddp(prepare: Callable[..., Any], model: Any, device_placement: Any = None, **options: Any) -> Any:
    """Autocast and torch.compile are applied in either mode."""
    return prepare(model, device_placement, evaluation_mode=True)


def _unprepared(prepare: Callable[..., Any], data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    return data_loader


def _plain(count: Any) -> Any:
    return count.item() if isinstance(count, Tensor) else count
