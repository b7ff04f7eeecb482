"""The collectives in which NCCL accepts more than gloo does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from instep.check.fake_cuda import callers
from instep.check.fake_cuda.arguments import edit_arguments
from instep.check.fake_cuda.groups import replaces_nccl
from instep.torch_compat import patch
from instep.torch_compat.cuda_seams import c10d

# Older and newer names of the two collectives between one large tensor and a small one on each rank.
_FLAT = ["all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"]


def install() -> None:
    flat = [name for name in _FLAT if hasattr(c10d, name)]
    for name in flat:
        edit_arguments(c10d, name, _flatten)
        patch.wrap(c10d, name, _without_autograd)
        if name.startswith("reduce_scatter"):
            patch.wrap(c10d, name, _with_future)
    patch.wrap(c10d, "all_gather", _all_gather)
    patch.wrap(c10d, "all_to_all", _all_to_all)
    patch.wrap(c10d, "all_reduce", _all_reduce)
    reductions = ["all_reduce", "reduce", "reduce_scatter", *(name for name in flat if name.startswith("reduce"))]
    for name in reductions:
        edit_arguments(c10d, name, _premultiply)
    for name in "all_gather", "all_to_all", *reductions, *flat:
        patch.replace(dist, name, getattr(c10d, name))


class _Pending:
    """Stands for the work of a collective that is finished by `wait`, and has a future all the same."""

    def __init__(self, work: Any, results: list[torch.Tensor], finish: Callable[[], object] = lambda: None) -> None:
        self._work, self._results, self._finish = work, results, finish
        self._waited = False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if not self._waited:
            self._work.wait(*args, **kwargs)
            self._finish()
            self._waited = True
        return True

    def as_result(self, async_op: bool) -> "_Pending | None":
        if async_op:
            return self
        self.wait()
        return None

    def is_completed(self) -> bool:
        return self.wait()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._results)
        return future


def _flatten(given: dict[str, Any]) -> None:
    """NCCL counts elements only, while gloo wants the large tensor to be the small ones joined along dimension 0."""
    names = list(given)[:2]
    small, large = sorted(names, key=lambda name: given[name].numel())
    if replaces_nccl(given["group"]) and given[large].is_contiguous():
        shape = given[small].shape
        if not shape:
            given[small] = given[small].view(1)
        if given[small].numel() and given[large].numel() % given[small].numel() == 0:
            given[large] = given[large].view(-1, *shape[1:])


def _premultiply(given: dict[str, Any]) -> None:
    """NCCL's PREMUL_SUM multiplies each rank's part before the sum. FSDP2 uses it for a gradient divide factor."""
    if given["op"] != dist.ReduceOp.PREMUL_SUM or not replaces_nccl(given["group"]):
        return
    _, factor = given["op"].__getstate__()
    given["op"] = dist.ReduceOp.SUM
    if "tensor" in given and given.get("dst") is given.get("group_dst") is None:
        given["tensor"].detach().mul_(factor)
    elif "tensor" in given:  # `reduce` writes only to its destination
        is_destination = given["dst"] == dist.get_rank() or given["group_dst"] == dist.get_rank(given["group"])
        given["tensor"] = (given["tensor"].detach() if is_destination else given["tensor"].clone()).mul_(factor)
    elif "input_list" in given:
        given["input_list"] = [each * factor for each in given["input_list"]]
    else:
        given["input"] = given["input"] * factor


def _without_autograd(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gloo copies its result with operations that autograd refuses for a tensor with a gradient, as TRL gathers."""
    with torch.no_grad():
        return original(*args, **kwargs)


def _with_future(original: Callable[..., Any], output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    work = original(output, *args, **kwargs)
    return _Pending(work, [output]) if work is not None and callers.caller_sees_cuda() else work


def _all_reduce(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    **options: Any,
) -> Any:
    """NCCL averages integers too, as a sum and a division that truncates. Lightning's logging relies on it."""
    if op != dist.ReduceOp.AVG or tensor.is_floating_point() or tensor.is_complex() or not replaces_nccl(group):
        return original(tensor, op, group, async_op, **options)
    work = original(tensor, dist.ReduceOp.SUM, group, True, **options)
    pending = _Pending(work, [tensor], lambda: tensor.div_(dist.get_world_size(group), rounding_mode="trunc"))
    return pending.as_result(async_op)


def _all_gather(
    original: Callable[..., Any],
    tensor_list: Any,
    tensor: torch.Tensor,
    group: Any = None,
    async_op: bool = False,
    **options: Any,
) -> Any:
    """NCCL gathers tensors of different sizes, by a broadcast from each rank; gloo refuses them."""
    if not replaces_nccl(group) or all(each.shape == tensor.shape for each in tensor_list):
        return original(tensor_list, tensor, group=group, async_op=async_op, **options)
    own = tensor_list[dist.get_rank(group)]
    own.detach().copy_(tensor.detach().reshape(own.shape))
    works = [dist.broadcast(each, group=group, group_src=rank, async_op=True) for rank, each in enumerate(tensor_list)]
    for work in works:
        work.wait()
    return works[-1] if async_op else None


def _all_to_all(
    original: Callable[..., Any],
    output_tensor_list: list[torch.Tensor],
    input_tensor_list: list[torch.Tensor],
    group: Any = None,
    async_op: bool = False,
    **options: Any,
) -> Any:
    """NCCL exchanges tensors of different sizes; gloo does so only as parts of one."""
    if not replaces_nccl(group):
        return original(output_tensor_list, input_tensor_list, group=group, async_op=async_op, **options)
    wanted, given = ([each.numel() for each in tensors] for tensors in (output_tensor_list, input_tensor_list))
    sent = torch.cat([each.detach().reshape(-1) for each in input_tensor_list])
    received = sent.new_zeros(sum(wanted))

    def unpack() -> None:
        for output, part in zip(output_tensor_list, received.split(wanted), strict=True):
            output.detach().copy_(part.view(output.shape))

    work = dist.all_to_all_single(received, sent, wanted, given, group=group, async_op=True)
    return _Pending(work, output_tensor_list, unpack).as_result(async_op)
