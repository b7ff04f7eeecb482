"""Asks a framework's trainer to save often, or to finish, so that the script goes on to its evaluation."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from instep.check.launch.plan import Resumable
from instep.instrument import user_code
from instep.instrument.probe import Probe


class SaveIntervalProbe(Probe):
    """The trainers test their intervals in their own code, which is not rewritten."""

    def __init__(self, resumable: Resumable) -> None:
        super().__init__()
        self._period, self._batches = resumable.period, resumable.period * resumable.batches_a_step

    def install(self) -> None:
        wrapt.register_post_import_hook(self._patch_transformers, "transformers.trainer_callback")
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wrapt.register_post_import_hook(self._patch_lightning, package)

    def _patch_transformers(self, module: ModuleType) -> None:
        self.wrap(module.DefaultFlowCallback, "on_step_end", self._end_step)

    def _patch_lightning(self, package: ModuleType) -> None:
        self.wrap(package.callbacks.ModelCheckpoint, "__init__", self._make_checkpointer)
        self.wrap(package.Trainer, "__init__", self._make_trainer)

    def _end_step(
        self, original: Callable[..., Any], flow: Any, args: Any, state: Any, control: Any, **rest: Any
    ) -> Any:
        if state.global_step % self._period == 0:
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"
        return original(flow, args, state, control, **rest)

    def _make_checkpointer(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if kwargs.pop("train_time_interval", None) or kwargs.get("every_n_train_steps"):
            kwargs["every_n_train_steps"] = self._period
        elif kwargs.get("every_n_epochs"):
            kwargs["every_n_epochs"] = 1
        original(*args, **kwargs)

    def _make_trainer(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if type(kwargs.get("val_check_interval")) is int:
            kwargs["val_check_interval"] = min(kwargs["val_check_interval"], self._batches)
        if kwargs.get("check_val_every_n_epoch"):
            kwargs["check_val_every_n_epoch"] = 1
        original(*args, **kwargs)


def is_dispatching() -> bool:
    """Whether Accelerate is reading a loader on rank 0 alone, to send the batches to the other ranks."""
    return any(frame.f_code.co_qualname.startswith("DataLoaderDispatcher.") for frame in user_code.frames())


def ask_to_finish() -> bool:
    """Whether this step was made by a trainer that can be asked."""
    for frame in user_code.frames():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("transformers", "lightning", "pytorch_lightning"):
            continue
        trainer: Any = frame.f_locals.get("self")
        if package == "transformers" and hasattr(trainer, "control") and hasattr(trainer, "args"):
            trainer.control.should_training_stop = True
            trainer.control.should_evaluate = trainer.args.eval_strategy == "steps"
            return True
        if package != "transformers" and hasattr(trainer, "fit_loop") and hasattr(trainer, "should_stop"):
            trainer.should_stop = True
            return True
    return False
