"""Of a Lightning Trainer, from `lightning` or `pytorch_lightning`."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from instep.torch_compat import patch
from instep.torch_compat.frameworks import metrics

TESTED = "Lightning 2.6"

RUN = "_run"  # (module, ...), in each process of a fit, validate, test or predict
RUN_LOOP = "_run_stage"  # within that, once the module is set up and the checkpoint restored
BEFORE_TRANSFER = "_on_before_batch_transfer"  # of LightningModule: calls the module's hook or the data module's
SHARE_SIGTERM = "_broadcast_sigterm_tensor"  # of the epoch loop, in some versions: a broadcast before each batch
CACHES = ("_metric_attributes",)  # of LightningModule, which `log` fills

NAMES = (
    *(RUN, RUN_LOOP, "_accelerator_connector.use_distributed_sampler"),
    *("_logger_connector._callback_metrics", "_logger_connector._first_loop_iter"),
    *("fit_loop._combined_loader", "fit_loop.on_iteration_done", "fit_loop.epoch_progress.increment_by"),
    *("fit_loop.epoch_loop._batches_that_stepped", "fit_loop.epoch_loop._skip_next_val"),
    *("fit_loop.epoch_loop._results", "fit_loop.epoch_loop.val_loop._results"),
    *("fit_loop.epoch_loop.automatic_optimization.run", "fit_loop.epoch_loop.update_lr_schedulers"),
)
MODULE_NAMES = (BEFORE_TRANSFER, *CACHES)

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx", "metric_attribute")
_TOTALS = ("value", "cumulated_batch_size")


def keep_samplers(trainer: Any) -> patch.Undo:
    """Put no DistributedSampler into the loaders."""
    return patch.replace(trainer._accelerator_connector, "use_distributed_sampler", False)


def shorten_logging(package: str) -> list[patch.Undo]:
    """Each `log` would inspect the step's signature, and move the logged metric to the device that has it."""
    undo = patch.remember(f"{package}.core.module", "is_param_in_hook_signature")
    kind = getattr(sys.modules.get(f"{package}.trainer.connectors.logger_connector.result"), "_ResultMetric", None)
    return [*undo, patch.wrap(kind, "to", _unless_there)] if kind else undo


def _unless_there(move: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
    devices = {each.device for each in vars(metric).values() if type(each) is torch.Tensor}
    is_there = metric.is_tensor and not kwargs and list(devices) == list(args)
    return metric if is_there else move(metric, *args, **kwargs)


def forget_training_loader(trainer: Any) -> None:
    """The fit loop asks for it again."""
    trainer.fit_loop._combined_loader = None


def results(loop: Any) -> Any:
    """What `LightningModule.log` calls `log(hook, name, value, **options)` on, with the defaults filled in."""
    return loop._results


def callback_metrics(trainer: Any) -> dict[str, Any]:
    """As they are. The public property computes an epoch's values."""
    return trainer._logger_connector._callback_metrics


def epoch_totals(trainer: Any) -> list[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """For each value that training logs by epoch: its hook, its name, its options and its sums so far."""
    return [
        (
            each.meta.fx,
            each.meta.name,
            {name: getattr(each.meta, name) for name in _OPTIONS} | {"reduce_fx": each.meta.reduce_fx.__name__},
            {name: getattr(each, name) for name in _TOTALS if each.is_tensor and hasattr(each, name)},
        )
        for each in results(trainer.fit_loop.epoch_loop).values()
        if each.meta.on_epoch and not each.has_reset
    ]


def set_epoch_totals(trainer: Any, hook: str, name: str, totals: dict[str, Any]) -> None:
    """Of a value that has just been logged."""
    vars(results(trainer.fit_loop.epoch_loop)[f"{hook}.{name}"]).update({**totals, metrics.BATCH_VALUE: None})
    trainer._logger_connector._first_loop_iter = False  # or the next `log` would start them again


def set_logged_steps(trainer: Any, steps: int) -> None:
    """The step that loggers are given."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = steps


def skip_next_validation(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop._skip_next_val = True
