"""What DDP and the sharding wrappers keep about their parameters."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from instep.torch_compat import patch
from instep.torch_compat.sharding import local_part

FORWARD_SEAM = DistributedDataParallel, "_pre_forward"
SOURCE_FILE = DistributedDataParallel.forward.__code__.co_filename

_PLAIN = torch.Tensor, torch.nn.Parameter
_VERSION = operator.attrgetter("_version")
_UNREDUCED = "Expected to have finished reduction in the prior iteration"


def keep_first_buckets() -> patch.Undo:
    """DDP regroups its gradients after the first step, which changes the order of sums on three ranks or more."""
    return patch.replace(torch.distributed.Reducer, "_rebuild_buckets", lambda reducer: False)


def managed(wrapper: DistributedDataParallel) -> list[torch.nn.Parameter]:
    """The parameters that were made equal at the wrap; those that required a gradient then are also reduced."""
    return [*wrapper._module_parameters, *wrapper._delay_all_reduce_params]


def uses_local_sgd(wrapper: DistributedDataParallel) -> bool:
    return any("localSGD" in getattr(hook, "__name__", "") for hook, _ in wrapper._comm_hooks)


def version_of(tensors: Iterable[torch.Tensor]) -> int:
    """It grows with each write in place, but for one through `.data`."""
    return sum(map(_VERSION, tensors))


def is_joining(wrapper: DistributedDataParallel) -> bool:
    """Under `join`, ranks that run out of data early lag behind on purpose."""
    return wrapper._join_config.enable


def unreduced_parameters(error: BaseException, wrapper: Any) -> list[str] | None:
    """The names that DDP's complaint about unused parameters means by its indices; None for any other error."""
    if _UNREDUCED not in str(error):
        return None
    listed = re.search(r"did not receive grad for rank \d+:([ \d]+)", str(error))
    if not (wrapper and listed):
        return []
    names = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
    reduced = [parameter for parameter in wrapper._module_parameters if parameter.requires_grad]
    return [names[id(reduced[index])] for index in map(int, listed[1].split()) if index < len(reduced)]


def is_flat_shard(parameter: torch.Tensor) -> bool:
    """A piece of a parameter under FSDP1 or DeepSpeed, which differs between ranks on purpose."""
    return any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))


def local(tensor: Any) -> torch.Tensor | None:
    """The plain dense tensor that holds this rank's bits, if there is one."""
    if type(tensor) not in _PLAIN and type(tensor := local_part(tensor)) not in _PLAIN:
        return None
    return tensor if tensor.layout is torch.strided and tensor.data_ptr() else None  # a meta tensor's is 0
