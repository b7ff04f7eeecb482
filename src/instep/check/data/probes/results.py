"""Records what the script makes of an evaluation: the numbers that it sums over the ranks, and whether it gathers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from instep.check import events
from instep.check.probes import journal, position, timeline
from instep.torch_compat import fake_device, patch

_MOST_NUMBERS = 1024  # in a tensor that may be a metric
_MOST_RECORDS = 500
_GATHERS = ("all_gather", "all_gather_object", "all_gather_into_tensor", "all_gather_single", "gather", "gather_object")

_evaluations_at_backward = 0
_written = 0


def install() -> None:
    position.listen(backward=_backward)
    for name in ("all_reduce", "reduce"):
        patch.wrap(dist, name, _sum)
    for name in filter(vars(dist).__contains__, _GATHERS):
        patch.wrap(dist, name, _gather)


def _backward() -> None:
    global _evaluations_at_backward
    _evaluations_at_backward = timeline.evaluations


def _is_wanted() -> bool:
    evaluated = timeline.evaluations > _evaluations_at_backward
    return evaluated and _written < _MOST_RECORDS and not position.is_loading()


def _sum(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    work = original(*args, **kwargs)
    if work is None and _is_wanted():
        _note_sum(args[0] if args else kwargs["tensor"])
    return work


@journal.guarded
def _note_sum(tensor: torch.Tensor) -> None:
    global _written
    with fake_device.without_overrides():
        if tensor.numel() <= _MOST_NUMBERS and not tensor.is_complex():
            _written += 1
            numbers = [float(each) for each in tensor.detach().flatten().tolist()]
            journal.write(events.Summed(position.place(), numbers))


def _gather(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if timeline.evaluations > _evaluations_at_backward:
        journal.once(events.Gathered(position.place()))
    return original(*args, **kwargs)
