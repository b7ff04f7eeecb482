"""Two ways to keep ranks together at a branch: take the same one, or keep the graph the same."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

import numpy as np
import torch
import torch.distributed as dist

from instep.library import ranks

T = TypeVar("T")
_NUMERIC = ("min", "max", "sum", "mean")


@overload
def agree(value: object, how: Literal["any", "all"] = "any", *, group: ranks.Group = None) -> bool: ...
@overload
def agree(value: T, how: Literal["first"], *, group: ranks.Group = None) -> T: ...
@overload
def agree(value: object, how: Literal["min", "max", "sum", "mean"], *, group: ranks.Group = None) -> float: ...
def agree(value: Any, how: str = "any", *, group: ranks.Group = None) -> Any:
    """One answer on all ranks, each of which must make this call.

    "any" and "all" give a bool, over all elements of all ranks. "min", "max", "sum" and "mean" give a Python number.
    "first" gives rank 0's value, which may be any object.
    """
    if how not in ("any", "all", "first", *_NUMERIC):
        raise ValueError(f"how={how!r} is none of 'any', 'all', 'first', 'min', 'max', 'sum' and 'mean'")
    alone = ranks.alone("instep.agree", group)
    if how == "first":
        return value if alone else _first(value, group)
    if how in _NUMERIC:
        number = value.item() if hasattr(value, "item") else value
        table = _gather([number, not isinstance(number, int)], group, alone)
        result = getattr(table[:, 0], how)().item()
        return result if how == "mean" or table[:, 1].any() else int(result)
    flag = bool(getattr(value, how)() if hasattr(value, how) else value)
    if alone:
        return flag
    vote = torch.full((1,), flag, dtype=torch.int32, device=ranks.communication_device(group))
    dist.all_reduce(vote, dist.ReduceOp.MAX if how == "any" else dist.ReduceOp.MIN, group)
    return bool(vote)


def _gather(numbers: list[float], group: ranks.Group, alone: bool) -> np.ndarray:
    if alone:
        return np.array([numbers], np.float64)
    # With one writer a row the sum is exact, and gloo does it sooner than an all_gather.
    rows = np.zeros((dist.get_world_size(group), len(numbers)))
    rows[dist.get_rank(group)] = numbers
    table = torch.from_numpy(rows).to(ranks.communication_device(group))
    dist.all_reduce(table, group=group)
    return table.cpu().numpy()


def _first(value: Any, group: ranks.Group) -> Any:
    # A tensor arrives on the device that this rank's own was on, not on rank 0's.
    device = value.device if isinstance(value, torch.Tensor) else None
    box = [value.detach().cpu() if device else value]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0].to(device) if device and isinstance(box[0], torch.Tensor) else box[0]


def keep(value: torch.Tensor, *links: object) -> torch.Tensor:
    """`value` with the same bits, through which backward also reaches `links`, with a gradient of zero.

    A link is a tensor, a module (for its parameters) or a container of them. Unlike `value + 0 * link.sum()`, an
    infinite link gives no NaN.
    """
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"backward passes only through floating-point tensors, so keep cannot link to {found}")
    tensors = [tensor for tensor in _tensors(links) if tensor.requires_grad]
    return _Keep.apply(value, *tensors) if tensors and torch.is_grad_enabled() else value


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple | Iterator):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)
    elif value is not None:
        raise TypeError(f"keep links tensors, modules and containers of them, not {type(value).__name__}")


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, *links: torch.Tensor) -> torch.Tensor:
        ctx.links = [(link.shape, link.dtype, link.device) for link in links]
        return value.clone()  # autograd forbids changing a function's view of its input in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradient, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.links)
