"""The private places in torch that simulated CUDA replaces. Those given as pairs are `(owner, attribute)`."""

import importlib
from typing import Any

import torch
from torch import overrides
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import _functions as parallel_functions
from torch.utils import _device, _pytree

# Parts of torch that hold no kernel and must take their GPU paths, so they see the devices that the script sees.
MODULES_THAT_SEE_CUDA = frozenset(
    {
        "torch._utils",
        "torch.cuda.amp.common",
        "torch.nn.modules.batchnorm",
        "torch.nn.modules.module",
        "torch.nn.parallel.data_parallel",
        "torch.random",
        "torch.utils.checkpoint",
    }
)
FUNCTIONS_THAT_SEE_CUDA = frozenset({"determine_local_world_size", "_check_comm_hook"})
# This one compares devices that it read before and after a result was marked.
FUNCTIONS_THAT_SEE_CPU = frozenset({"_default_meta_extractor"})

# `torch.nn.parallel.data_parallel` and `torch.multiprocessing.spawn` are functions that hide their modules.
data_parallel_module = importlib.import_module("torch.nn.parallel.data_parallel")
spawn_module = importlib.import_module("torch.multiprocessing.spawn")

BUILT_ACCELERATOR = torch._C, "_get_accelerator"
CUDA_STARTED = torch.cuda, "_initialized"
IN_BAD_FORK = torch.cuda, "_is_in_bad_fork"
NEW_GROUP = c10d, "_new_process_group_helper"
REFUSE_SYNC_BATCH_NORM = torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
CHECK_BALANCE = data_parallel_module, "_check_balance"
ALLOW_PLAIN_ATTENTION = torch._C, "_set_sdp_use_math"
ALLOW_FUSED_ATTENTION = [
    (torch._C, "_set_sdp_use_flash"),
    (torch._C, "_set_sdp_use_mem_efficient"),
    (torch._C, "_set_sdp_use_cudnn"),
]
SET_DETERMINISTIC = torch._C, "_set_deterministic_algorithms"
SET_CUDNN_BENCHMARK = torch._C, "_set_cudnn_benchmark"
SCRIPTED = [getattr(torch._C, name) for name in ("ScriptFunction", "ScriptMethod") if hasattr(torch._C, name)]
REFUSE_FLEX_ATTENTION = "_validate_device"
REFUSE_TO_SYNC_FSDP = "torch.distributed.fsdp._init_utils", "_check_module_states_for_sync_module_states"
OFFLOAD_GATHERED_FSDP = "torch.distributed.fsdp._flat_param", "FlatParamHandle", "to_cpu"
CUDNN = torch.backends.cudnn.m  # type: ignore[attr-defined]  # the module behind the one with properties
MEMORY_HISTORY = ["_record_memory_history", "_dump_snapshot"]  # in torch.cuda.memory, and in torch's own manual
SCATTER = parallel_functions.Scatter, "apply"
GATHER = parallel_functions.Gather, "apply"
BROADCAST = parallel_functions.Broadcast, "apply"
PARSE_TO = "_parse_to"  # the function with which Module.to reads its arguments
BEFORE_TORCHS_DESERIALIZERS = 5  # a priority for `register_package`; torch's own begin at 10

TensorBase = torch._C.TensorBase
map_only = _pytree.tree_map_only
leaves = _pytree.tree_leaves


def default_device_for(function: Any) -> torch.device | None:
    """The device that `torch.set_default_device` or `with torch.device(...)` would give this function."""
    device = _device.CURRENT_DEVICE
    return device if device is not None and function in _device._device_constructors() else None


def is_active(mode: overrides.TorchFunctionMode) -> bool:
    return mode in overrides._get_current_function_mode_stack()
