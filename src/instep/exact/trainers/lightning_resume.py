"""Where Lightning's fit loop stands, and how it goes on from there.

Lightning's own restart starts the data again, and leaves out what was still due when the checkpoint was saved: a
validation, the hooks at the end of the epoch, a step of ReduceLROnPlateau. So its loops are not told of a restart.
Their counters are set, and what was due is run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch

from instep.exact.order import Cursor
from instep.exact.trainers.effects import map_tensors
from instep.exact.trainers.job import Job
from instep.exact.trainers.lightning_logs import Call, Logs
from instep.exact.trainers.lightning_signals import HeldSignals
from instep.exact.trainers.patches import Patches
from instep.torch_compat.frameworks import lightning as internals

Due = Literal["validation", "step scheduler", "epoch scheduler", ""]  # the first thing that is still to be done


class FitPosition:
    def __init__(self, trainer: Any, job: Job, logs: Logs, signals: HeldSignals, patches: Patches) -> None:
        self._trainer, self._job, self._logs, self._signals = trainer, job, logs, signals
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._due: Due = ""
        self._was_last_batch = False
        self._saved: dict[str, Any] | None = None  # of an epoch that is yet to be taken up again
        self._deferred: list[Callable[[], None]] = []
        patches.wrap(self._fit_loop, "on_advance_start", self._begin_epoch)
        patches.wrap(self._fit_loop, "on_advance_end", self._end_epoch)
        patches.wrap(self._epoch_loop, "on_run_start", self._begin_batches)
        patches.wrap(self._epoch_loop, "advance", self._run_batch)
        patches.wrap(self._epoch_loop, "on_advance_end", self._end_batch)
        patches.wrap(self._epoch_loop.automatic_optimization, "run", self._optimize)
        for callback in trainer.checkpoint_callbacks:
            patches.wrap(callback, "on_train_batch_end", self._defer)
        self._patches = patches

    def state(self) -> dict[str, Any]:
        progress = self._job.progress
        values = internals.callback_metrics(self._trainer)
        state = progress.state() | {"due": self._due, "callback_metrics": map_tensors(torch.Tensor.cpu, values)}
        if self._saved:
            return state | {"epoch": self._saved}
        if progress.cursor.position:
            collected, totals = self._job.effects.state(), internals.epoch_totals(self._trainer)
            state["epoch"] = {"was_last_batch": self._was_last_batch, "collected": collected, "totals": totals}
        return state

    def start(self, resumes: bool, state: dict[str, Any] | None) -> None:
        job, trainer = self._job, self._trainer
        if not (resumes and job.load(state, "accumulate_grad_batches")):
            job.start(trainer.global_step, trainer.current_epoch)
        elif state:
            self._due, self._saved = state["due"], state.get("epoch")
        if resumes:
            self._patches.wrap(self._fit_loop, "run", partial(self._resume, (state or {}).get("callback_metrics", {})))

    def before_validation_batches(self, place: str) -> None:
        """A validation may outlast the notice of a requeue. A checkpoint from within it has it run again."""
        with Patches().set(self, _due="validation" if self._due == "step scheduler" else self._due):
            self._signals.handle(place, may_stop=False)

    def _resume(self, callback_metrics: dict[str, Any], run: Callable[[], None]) -> None:
        fit_loop, epoch_loop, job = self._fit_loop, self._epoch_loop, self._job
        for loop in fit_loop, epoch_loop, epoch_loop.val_loop:
            loop.on_iteration_done()  # which ends a restart
        fit_loop.epoch_progress.reset()
        fit_loop.epoch_progress.increment_by(job.cursor.epoch)
        epoch_loop.batch_progress.reset()
        epoch_loop.batch_progress.total.increment_by(job.progress.step)
        step_is_open = self._due in ("validation", "step scheduler")
        internals.set_logged_steps(self._trainer, job.progress.step - step_is_open)
        internals.callback_metrics(self._trainer).update(callback_metrics)
        if self._due == "epoch scheduler":
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._due = ""
        run()

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        if not self._saved:
            self._job.reseed("epoch start", self._trainer.current_epoch)
            begin()
            return
        # As in Lightning, the hooks for the start of an epoch do not run a second time.
        self._fit_loop.epoch_progress.increment_ready()
        self._fit_loop.epoch_progress.increment_started()
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _begin_batches(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        if not (saved := self._saved):
            begin(fetcher)
            return
        job, epoch_loop, device = self._job, self._epoch_loop, self._job.engine.device
        epoch_loop.batch_progress.current.increment_by(job.steps_in_epoch(job.cursor))
        epoch_loop.batch_progress.is_last_batch = self._was_last_batch = saved["was_last_batch"]
        begin(fetcher)
        job.effects.load(saved["collected"], device)
        for hook, name, options, totals in map_tensors(lambda each: each.to(device), saved["totals"]):
            self._logs.log(internals.results(epoch_loop), Call(hook, name, totals.get("value"), 1, options))
            internals.set_epoch_totals(self._trainer, hook, name, totals)
        self._saved = None
        if self._due == "step scheduler":
            internals.skip_next_validation(self._trainer)
        if self._due:
            epoch_loop.on_advance_end(fetcher)

    def _optimize(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = run(*args, **kwargs)
        self._job.commit()
        self._due, self._was_last_batch = "validation", self._epoch_loop.batch_progress.is_last_batch
        return output

    def _defer(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Lightning saves before the module's own `on_train_batch_end`, whose work a resume would then lack."""
        self._deferred.append(partial(save, *args, **kwargs))

    def _run_batch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        run(fetcher)
        while self._deferred:
            self._deferred.pop(0)()

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._due = "step scheduler"  # for a checkpoint, which is saved when the validation has ended
        end(fetcher)
        self._due = ""
        if not self._epoch_loop.done:  # as in Lightning, the end of an epoch comes first
            self._signals.handle(f"step {self._job.progress.step}")

    def _end_epoch(self, end: Callable[[], None]) -> None:
        """Lightning also ends an epoch in which training stops. A resume goes on inside that one."""
        trainer, epoch = self._trainer, self._trainer.current_epoch
        stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        is_whole = self._epoch_loop.batch_progress.is_last_batch
        if is_whole or not stops:
            self._job.progress.cursor = Cursor(epoch + 1, moved=self._job.cursor.moved)
            self._due = "epoch scheduler" if is_whole else ""
        else:
            self._saved = self.state().get("epoch")  # before the hooks clear what was collected
        self._job.reseed("epoch end", epoch)
        end()
        self._due = ""
        self._signals.handle(f"the end of epoch {epoch}")
