"""Process groups, and the dispatcher's `c10d::` operators through which every collective passes."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from instep.torch_compat import autograd, dynamo, patch

GROUP_SEAM = distributed_c10d, "_new_process_group_helper"  # (size, rank, members, backend, store, name, ...)
DESTROY_SEAMS = (dist, "destroy_process_group"), (distributed_c10d, "destroy_process_group")
WAIT_SEAM = dist.Work, "wait"
START_COALESCING_SEAM = dist.ProcessGroup, "_start_coalescing"
END_COALESCING_SEAM = dist.ProcessGroup, "_end_coalescing"  # returns one Work for all calls since the start
SYMMETRIC_MEMORY, SYMMETRIC_MEMORY_SEAMS = (
    "torch.distributed._symmetric_memory",
    ("rendezvous", "get_symm_mem_workspace"),
)
ESTIMATE_SEAM = dist, "_time_estimator"  # a context in which NCCL only estimates what collectives would cost
SPAWN_SEAM = "torch.multiprocessing.spawn", "_wrap"  # runs the user's function in a child, and exits if it raises
PYTHON_API = distributed_c10d.__file__
REDUCE_OPS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}
HOST_BLOCKING = {"gloo", "mpi"}
PRETEND_BACKENDS = {"fake", "threaded"}
_ENGINE_GLOBALS = vars(torch.autograd.graph)  # of the last frame before the engine's C++

# An operator's name, and the argument whose elements all members must have the same number of.
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", "tensor"),
    "monitored_barrier_": ("monitored_barrier", "tensor"),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv_any", "tensors"),
}


@dataclass(frozen=True)
class Operator:
    """Where an operator's arguments are. The dispatcher leaves out trailing ones that have their default."""

    name: str
    payload: int | None  # None for an operator that is newer than this table
    group: int
    reduce: int | None
    root: int | None  # also the peer of a send or recv
    tag: int | None
    asynchronous: int | None


# It is given the arguments and the calling frame, of which a thread that C++ started has none.
Observer = Callable[[Operator, tuple[Any, ...], FrameType | None], Callable[[Any], None] | None]


def _operators() -> Iterator[tuple[str, Operator]]:
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("c10d::") and "." not in full_name:
            name = full_name.removeprefix("c10d::")
            at = {each.name: i for i, each in enumerate(getattr(torch.ops.c10d, name).default._schema.arguments)}
            if "process_group" in at:
                shown, payload = _OPERATORS.get(name, (name, None))
                root = at.get("root_rank", at.get("dst", at.get("src")))
                positions = at["process_group"], at.get("reduce_op"), root, at.get("tag"), at.get("async_op")
                yield name, Operator(shown, at[payload] if payload else None, *positions)


class _Kernels:
    """One kernel in front of each operator, for all observers. The dispatcher takes only one for each key."""

    def __init__(self) -> None:
        self._observers: tuple[Observer, ...] = ()
        self._library: Any = None  # a registration lasts as long as its library

    def intercept(self, observer: Observer) -> patch.Undo:
        """Call `observer` before each collective. If it returns a function, that is given the collective's Work."""
        if not self._observers:
            self._library = torch.library.Library("c10d", "IMPL")
            for name, operator in _operators():
                kernel = self._kernel(getattr(torch.ops.c10d, name).default, operator)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)
        self._observers += (observer,)
        return partial(self._remove, observer)

    def _remove(self, observer: Observer) -> None:
        at = self._observers.index(observer)
        self._observers = self._observers[:at] + self._observers[at + 1 :]
        if not self._observers:
            self._library._destroy()

    def _kernel(self, overload: Any, operator: Operator) -> Callable[..., Any]:
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        redispatch, meta = overload._handle.redispatch_boxed, torch._C.DispatchKey.Meta
        known: dict[int, tuple[bool, Any]] = {}  # by a key set's bits: whether it is meta, and its keys below this one

        @dynamo.never_compile
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            waiting: tuple[Callable[[Any], None], ...] = ()
            bits = keys.raw_repr()
            is_meta, rest = known.get(bits) or known.setdefault(bits, (keys.has(meta), keys & below))
            for observer in () if is_meta else self._observers:
                if take_work := observer(operator, args, sys._getframe().f_back):
                    waiting += (take_work,)
            try:
                result = redispatch(rest, *args, **kwargs)
            except BaseException as error:
                patch.hide_own_frames(error)
                raise
            for take_work in waiting:
                take_work(result[-1] if isinstance(result, tuple) else result)
            return result

        return kernel


intercept = _Kernels().intercept

unbox_group: Callable[[Any], dist.ProcessGroup] = dist.ProcessGroup.unbox
unbox_work: Callable[[Any], dist.Work | None] = dist.Work.unbox


def reduce_op(boxed: Any, caller: FrameType | None, node: str | None) -> int:
    """Older torch keeps the boxed value shut. There it is read from torch's Python, and C++ alone always sums.

    `node` is the autograd node that is running. To open the box takes longer than all else that is noted of a call, so
    it stays shut for DDP's reducer, which sums.
    """
    if node and autograd.accumulates_gradient(node) and (caller is None or caller.f_globals is _ENGINE_GLOBALS):
        return 0
    if boxed._has_method("op"):
        return boxed.op()
    if caller is None:
        return 0
    if caller.f_code.co_filename == PYTHON_API:
        options = (each for name, each in caller.f_locals.items() if name.endswith("opts"))
        return next((each.reduceOp.op.value for each in options if hasattr(each, "reduceOp")), 0)
    words = caller.f_locals.get("args", ()) if caller.f_code.co_filename == torch._ops.__file__ else ()
    names = [each.upper() for each in words if isinstance(each, str)]  # of a functional collective
    return next((value for value, name in REDUCE_OPS.items() if name in names[:1]), 0)


def sends_objects(frame: FrameType) -> bool:
    """Whether this is `all_gather_object` or one of its kin."""
    return frame.f_code.co_filename == PYTHON_API and frame.f_code.co_name.endswith(("_object", "_object_list"))


def splits_for_new_groups() -> bool:
    """Whether a new NCCL group is split off the default one, which every rank takes part in, member or not."""
    world = distributed_c10d._get_default_group()
    return bool(world.bound_device_id and distributed_c10d._get_split_source(world))


def members(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    """Global ranks in the group's order, or None for a group that was not made through torch.distributed."""
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    return tuple(sorted(ranks, key=ranks.__getitem__)) if ranks else None


def is_written_in_python(group: Any) -> bool:
    """The calls of such a group do not pass through the dispatcher."""
    return isinstance(group, dist.ProcessGroup) and inspect.isfunction(type(group).allreduce)


def ordinal(group: dist.ProcessGroup) -> int:
    """Its place among the groups of the same members. In torch 2.9 `split_group` may name it otherwise on each."""
    ranks = distributed_c10d._world.pg_group_ranks
    return [each for each in ranks if ranks[each] == ranks[group]].index(group)


def backend_name(group: dist.ProcessGroup, device_type: str) -> str:
    pairs = (pair.partition(":") for pair in distributed_c10d._world.pg_backend_config[group].split(","))
    return {device: backend for device, _, backend in pairs}.get(device_type, "")


def tcp_address(store: dist.Store) -> tuple[str, int] | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def current_stream(device: torch.device) -> int:
    """An identity for the stream, which starts no device and waits for none."""
    if device.type == "cuda":
        return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if device.index is None else device.index)
    return 0 if device.type == "cpu" else torch.accelerator.current_stream(device).stream_id


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor is being put into a CUDA graph rather than run."""
    return tensor.is_cuda and _cuda_has_started() and torch.cuda.is_current_stream_capturing()


def _cuda_has_started() -> bool:
    return _has_cuda() and torch.cuda.is_initialized()


@cache
def _has_cuda() -> bool:
    return torch.backends.cuda.is_built()


def waiting_stream() -> int:
    """The stream that a `wait()` called now would hold up."""
    return current_stream(torch.device("cuda")) if _cuda_has_started() else 0
