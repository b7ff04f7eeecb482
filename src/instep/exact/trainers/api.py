"""The one call that a script makes."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TypeVar

from instep.exact.errors import ExactError
from instep.exact.trainers.job import Options
from instep.library import early_settings

Trainer = TypeVar("Trainer")

_MARK = "made_exact_by_instep"
_LIGHTNING = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def make_exact(
    trainer: Trainer,
    *,
    seed: int | None = None,
    ignore_buffers: Iterable[str] = (),
    share_evaluation: bool = True,
    strict: bool = True,
    threads: int = 1,
    deterministic: bool = True,
    compare_data: bool = True,
    shared_memory: bool = True,
    overlap: bool | None = None,
    timeout: timedelta | None = None,
) -> Trainer:
    """Make a Transformers or Lightning Trainer end on the same bits for every split of ranks x accumulation.

    Call it on every rank, before `train()` or `fit()`. It changes the trainer, and returns it.

    Args:
        seed: Decides the order of the data and every random draw in training. By default the framework's seed.
        ignore_buffers: Names or glob patterns of buffers and attributes that micro-batches may change, and that
            change no result. Each rank keeps its own.
        share_evaluation: Give each evaluation batch to one rank. Without it, every rank evaluates them all.
        strict: Refuse initial weights that differ by rank, and a resume that cannot be exact. Without it, warn.

    The others are `Exact`'s.
    """
    if hasattr(trainer, _MARK):
        raise ExactError("make_exact was called on this trainer already: call it once, with all its options")
    for_exact = {
        "ignore_buffers": [ignore_buffers] if isinstance(ignore_buffers, str) else list(ignore_buffers),
        "compare_data": compare_data,
        "shared_memory": shared_memory,
        "overlap": overlap,
        "timeout": timeout,
    }
    options = Options(seed, share_evaluation, strict, threads, deterministic, for_exact)
    packages = {each.__module__.partition(".")[0] for each in type(trainer).__mro__ if each.__name__ == "Trainer"}
    if "transformers" in packages:
        from instep.exact.trainers.huggingface import ExactTrainer

        ExactTrainer(trainer, options)
    elif found := packages & _LIGHTNING.keys():
        from instep.exact.trainers.lightning import ExactLightning

        ExactLightning(trainer, _LIGHTNING[found.pop()], options)
    else:
        raise TypeError(
            f"make_exact takes a Transformers or Lightning Trainer, not a {type(trainer).__name__}. For a loop of your "
            "own, use instep.Exact"
        )
    if deterministic:
        early_settings.fix_cublas_workspace()
    setattr(trainer, _MARK, True)
    return trainer
