"""`make_exact` for a Transformers Trainer and its subclasses."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from inspect import unwrap
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import send_to_device
from transformers import Trainer

from instep.exact.errors import ExactError
from instep.exact.trainers import metrics
from instep.exact.trainers.effects import Record, own_copy
from instep.exact.trainers.evaluation import Evaluation, Turn
from instep.exact.trainers.job import Job, Options, TrainingPosition
from instep.exact.trainers.micro_batches import GroupReader, LoaderView, Source, source_of
from instep.exact.trainers.patches import Patches, overrides, require_names
from instep.library.first_seeding import FIRST_SEEDING
from instep.torch_compat import patch
from instep.torch_compat.frameworks import huggingface as internals

# What the base class sets up. Comparing all that around each micro-batch would take as long as a small model's layer.
_TRAINERS_OWN = frozenset(unwrap(Trainer.__init__).__code__.co_names) - {"compute_loss_func"}
_UNSEEDED = (
    "torch's generator was drawn from before the Trainer set its seed, so weights that were initialised at random, "
    "such as a new head, differ in each run. Call instep.seed(0) before making the model"
)
_OWN_EVALUATION = (
    "this trainer's `evaluate` did not call `evaluation_loop`, so its metrics are computed as without make_exact, and "
    "may depend on the number of ranks"
)


class ExactTrainer:
    """Lasts as long as the trainer. Evaluation is here, and training in `huggingface_training.py`."""

    def __init__(self, trainer: Any, options: Options) -> None:
        require_names(trainer, internals.NAMES, internals.TESTED)
        _require_supported(trainer)
        self.trainer, self.options, self.progress = trainer, options, TrainingPosition()
        self.job: Job | None = None
        self._evaluations = 0
        if FIRST_SEEDING.was_late and trainer.model_init is None and trainer.args.world_size == 1:
            warnings.warn(_UNSEEDED, stacklevel=3)  # several ranks compare their weights
        self._unprepared: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        patch.wrap(trainer, "train", self._train)
        patch.wrap(trainer, "evaluate", self._evaluate)
        patch.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        patch.wrap(trainer.accelerator, "prepare_data_loader", self._prepare_data_loader)

    def open(self, patches: Patches, accumulation: int | None) -> Job:
        trainer, args = self.trainer, self.trainer.args
        _require_supported(trainer)
        on_host = all(each.is_cpu for each in trainer.model.parameters())
        job = Job(
            patches,
            self.options,
            self.progress,
            trainer.model,
            trainer,
            seed=args.seed if self.options.seed is None else self.options.seed,
            world_size=args.world_size,
            accumulation=accumulation,
            device=args.device if on_host and args.device.type != "cpu" else None,
            counters=internals.counters(trainer),
            ignored=(internals.TOKEN_LOGS,),
            skipped=_TRAINERS_OWN,
        )
        metrics.stop_syncing(patches.set(self, job=job).wrap(trainer, "log", self._log))
        return job

    def one_process(self) -> Patches:
        """Inside, Accelerate's gathers return their input, and nothing is multiplied by the number of processes."""
        patches = Patches()
        for state in PartialState(), self.trainer.accelerator.state, self.trainer.args.distributed_state:
            if state is not None:
                patches.set(state, distributed_type=DistributedType.NO, num_processes=1)
        return patches

    def to_device(self, batch: Any) -> Any:
        """As a prepared loader does."""
        accelerator = self.trainer.accelerator
        if accelerator.device.type == "cpu":
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)

    def replay_logs(self, records: list[Record], mode: str) -> None:
        internals.log_token_count(self.trainer, mode)
        for record in records:
            for args, kwargs in record.logs:
                self.trainer.log(*args, **kwargs)

    def _log(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.job and (record := self.job.effects.current):
            return record.logs.append(own_copy((args, kwargs)))
        return log(*args, **kwargs)

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from instep.exact.trainers.huggingface_training import TrainerSession

        with Patches() as patches:
            training = TrainerSession(self, patches)
            return training.finish(train(*args, **kwargs))

    def _prepare_data_loader(self, prepare: Callable[..., Any], data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if (prepared := prepare(data_loader, *args, **kwargs)) is not data_loader:
            self._unprepared[prepared] = data_loader
        return prepared

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._evaluations
        result = evaluate(*args, **kwargs)
        if self._evaluations == before:
            warnings.warn(_OWN_EVALUATION, stacklevel=2)
        return result

    def _evaluation_loop(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._evaluations += 1
        source = source_of(self._unprepared.get(dataloader, dataloader))
        with Patches() as patches:
            job = self.job or self.open(patches, None)
            loader = _EvaluationLoader(self, job, source, patches)
            with self.one_process():
                return loop(loader, *args, **kwargs)


class _EvaluationLoader(LoaderView):
    """On every rank the Trainer goes through all batches as one process, with results from the ranks that ran them."""

    def __init__(self, exact: ExactTrainer, job: Job, source: Source, patches: Patches) -> None:
        super().__init__(source, source.length())
        self._exact, self._job, trainer = exact, job, exact.trainer
        self._turn: Turn | None = None
        self._inputs: Any = None
        self._preprocess = trainer.preprocess_logits_for_metrics
        self.end_of_dataloader, self.remainder = False, 0  # Accelerate trims the last batch's repeated loss by these
        state = trainer.accelerator.gradient_state
        patches.set(state, dataloader_references=[*state.dataloader_references, self])
        # A subclass's loop may do anything with a batch, so there every rank runs them all.
        self._is_own_loop = overrides(trainer, Trainer, "evaluation_loop")
        if not self._is_own_loop:
            patches.wrap(trainer, "prediction_step", self._prediction_step)
            patches.set(trainer, preprocess_logits_for_metrics=None)

    def __iter__(self) -> Iterator[Any]:
        needs_inputs = self._is_own_loop or "inputs" in self._exact.trainer.args.include_for_metrics
        for turn in Evaluation(self._job, GroupReader(self._job, self.source)):
            self._turn = turn
            if needs_inputs:
                self._inputs = self._exact.to_device(own_copy(turn.batch()))
            else:
                self._inputs = {"samples": torch.empty(turn.samples, 0)}
            if self._is_own_loop:
                turn.reseed("before")
                self._arrive(turn)
            yield self._inputs

    def _arrive(self, turn: Turn) -> None:
        self.end_of_dataloader = turn.is_last
        self.remainder = turn.samples % self._exact.trainer.args.eval_batch_size

    def _prediction_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if inputs is not self._inputs or self._turn is None:
            return step(model, inputs, *args, **kwargs)

        def predict(batch: Any, index: int) -> Any:
            loss, logits, labels = step(model, self._exact.to_device(batch), *args, **kwargs)
            if logits is not None and self._preprocess:  # before they are sent, since it makes them smaller
                logits = self._preprocess(logits, labels)
            return own_copy((loss, logits, labels))

        record = self._turn.evaluate(predict)
        self._exact.replay_logs([record], "eval")
        self._arrive(self._turn)
        return record.output


def _require_supported(trainer: Any) -> None:
    args, kind = trainer.args, type(trainer).__name__
    divided = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1 or trainer.is_model_parallel
    optimizer = str(getattr(args.optim, "value", args.optim))
    refusals = {
        "FSDP shards the model and sums gradients in an order of its own: leave out fsdp, and use PEFT or activation "
        "checkpointing if the model does not fit": trainer.is_fsdp_enabled or args.fsdp,
        "DeepSpeed sums gradients in an order of its own: leave it out of the arguments and of the launcher's "
        "configuration": trainer.is_deepspeed_enabled or args.deepspeed,
        "the model or its sequences are divided among devices: keep the whole model on one device a rank, without "
        "device_map='auto' or a parallelism_config": divided,
        f"this process sees {args.n_gpu} GPUs, and the Trainer would use DataParallel: start one process for each GPU "
        "with torchrun or accelerate launch, or choose one with CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "auto_find_batch_size lets the free memory choose the batch size: set per_device_train_batch_size "
        "yourself": args.auto_find_batch_size,
        "split_batches makes a micro-batch's size depend on the number of ranks: leave it out, and divide "
        "per_device_train_batch_size": trainer.accelerator.split_batches,
        "batch_rebalance forms micro-batches by the number of ranks: use "
        "train_sampling_strategy='group_by_length'": args.train_sampling_strategy == "batch_rebalance",
        f"the optimizer {optimizer} updates weights during backward, before the gradient is global: choose one that "
        "steps afterwards": optimizer.endswith(("lomo", "layerwise")),
        "fp8 scales each micro-batch by those that the rank saw before: use bf16": trainer.accelerator.mixed_precision
        == "fp8",
        f"{kind} keeps its generations between micro-batches, and each rank would keep others: leave make_exact out "
        "for this trainer": internals.keeps_generations(trainer),
        "precompute_ref_log_probs ran in batches that depend on the number of ranks: leave it out": getattr(
            args, "precompute_ref_log_probs", False
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ExactError(reason)
