"""Calls that torch's optimizers and schedulers make by themselves, told by the frames that are running."""

from collections.abc import Iterable
from types import FrameType

ZERO_MAKES_OPTIMIZER = "_init_local_optimizer"  # a method of ZeroRedundancyOptimizer
SCHEDULER_STARTS = "_initial_step"  # a method of LRScheduler


def is_made_by_zero(frames: Iterable[FrameType]) -> bool:
    """Whether the optimizer that is being made is the one that ZeRO keeps for this rank's shard."""
    return any(frame.f_code.co_name == ZERO_MAKES_OPTIMIZER for frame in frames)


def is_initial_step(frames: Iterable[FrameType]) -> bool:
    """Whether a scheduler is taking the step with which it sets the first learning rate."""
    return any(frame.f_code.co_name == SCHEDULER_STARTS for frame in frames)
