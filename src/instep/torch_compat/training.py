"""What the training library needs of torch's private side."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.utils.data import BatchSampler, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from instep.torch_compat import patch
from instep.torch_compat.dynamo import is_tracing as is_tracing

Norm = _NormBase
graph_nodes = torch._C._autograd._get_sequence_nr  # how many this thread has made
copy_all, add_all = torch._foreach_copy_, torch._foreach_add_

_TWISTER_WORDS, _WORD = 624, np.dtype("<u4")
TWISTER_BYTES = 8 + 4 * _TWISTER_WORDS


@cache
def _twister() -> tuple[torch.Tensor, memoryview, np.ndarray]:
    """A freshly seeded CPU state, and its 64-bit fields: the seed, two of bookkeeping, then one for each word."""
    state = torch.Generator().manual_seed(0).get_state()
    fields = state.numpy().view(np.uint64)
    return state, fields.data, fields[3 : 3 + _TWISTER_WORDS]


def set_twister(generator: torch.Generator, data: bytes) -> None:
    """Set a CPU generator's reported seed and its whole state. `manual_seed` would keep only 32 bits."""
    state, seed, words = _twister()
    seed[0] = int.from_bytes(data[:8], "little") >> 1
    words[:] = np.frombuffer(data, _WORD, _TWISTER_WORDS, 8)
    generator.set_state(state)


def seed_gpu(index: int, seed: int) -> None:
    """Seed a GPU's generator without starting CUDA. A forked loader worker cannot use it, and is left alone."""
    if torch.cuda.is_initialized() and get_worker_info() is None:
        torch.cuda.default_generators[index].manual_seed(seed)
    elif not torch.cuda._is_in_bad_fork():
        torch.cuda.manual_seed_all(seed)  # a spawned worker's current device is not its rank's


class Consumer:
    """A DataLoader iteration, which this does not keep. With workers its counts stay readable after it is gone."""

    def __init__(self, iteration: _BaseDataLoaderIter, sampler: object) -> None:
        self._iteration = weakref.ref(iteration)
        self.has_workers = isinstance(iteration, _MultiProcessingDataLoaderIter)
        self._fields = vars(iteration) if self.has_workers else None
        batches = iteration._index_sampler
        plain = type(batches) is BatchSampler and batches.sampler is sampler
        self.batch_size: int | None = 1 if batches is sampler else batches.batch_size if plain else None
        self._batches = 0

    def is_alive(self) -> bool:
        return self._iteration() is not None

    def batches(self) -> int:
        """How many it has given."""
        if fields := self._fields or getattr(self._iteration(), "__dict__", None):
            self._batches = fields["_num_yielded"]
        return self._batches

    def is_behind(self) -> bool:
        """Whether batches were asked of the workers that it has not given."""
        return self._fields is not None and self._fields["_num_yielded"] < self._fields["_send_idx"]


def consumer_of(sampler: object) -> Consumer | None:
    """The DataLoader iteration that is asking the sampler for an index right now."""
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "_next_index":
            iteration = frame.f_locals.get("self")
            return Consumer(iteration, sampler) if isinstance(iteration, _BaseDataLoaderIter) else None
        frame = frame.f_back
    return None


def accelerate_divides() -> bool:
    """Whether a loader that Accelerate has prepared for several processes is asking for an index right now."""
    frame: Any = sys._getframe(1)
    while frame:
        divides = frame.f_code.co_qualname.startswith(("BatchSamplerShard.", "DataLoaderDispatcher."))
        if divides and frame.f_globals.get("__name__") == "accelerate.data_loader":
            return True
        frame = frame.f_back
    return False


def is_torchs(code: CodeType) -> bool:
    return code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)


def inductor_times_kernels() -> bool:
    """Whether torch.compile has run, in a torch that chooses its kernels by timing even in deterministic mode."""
    return "torch._inductor.compile_fx" in sys.modules and not hasattr(
        sys.modules["torch._inductor.config"], "deterministic"
    )


def all_gather(output: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """Into one tensor. Its name in torch has changed."""
    gather = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    gather(output, own, group=group)


def collectives_issued(group: Any = None) -> int:
    """A number that grows with each of this rank's, on that group or on any. Negative if the backend keeps none."""
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map) if group is None else [group]
    with suppress(AttributeError, RuntimeError):
        backends = [each._get_backend(device) for each in groups for device in each._device_types]
        return sum(each._get_sequence_number_for_group() for each in backends)
    return -1


def waits_for_collective(frame: FrameType | None) -> bool:
    """Whether a thread whose innermost frame this is stands in torch.distributed, or in backward, where DDP waits."""
    while frame:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module == "torch.distributed.distributed_c10d" or name == "_engine_run_backward":
            return not name.startswith(("send", "recv"))
        if module == "torch.nn.parallel.distributed" and name == "_pre_forward":
            return True
        frame = frame.f_back
    return False


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def power_iteration_buffers(module: torch.nn.Module) -> list[str]:
    """The names of the module's own buffers that spectral norm updates in forward, in either of its forms."""
    if isinstance(module, _SpectralNorm):
        return [name for name, _ in module.named_buffers(recurse=False)]
    weights = [name.removesuffix("_orig") for name, _ in module._parameters.items() if name.endswith("_orig")]
    return [name for weight in weights for name in (f"{weight}_u", f"{weight}_v") if name in module._buffers]


def writes(tensor: torch.Tensor | None) -> int:
    """How often it was changed in place, not counting writes through `.data`."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def alias(flat: torch.Tensor) -> tuple[torch.Tensor, Callable[[], bool]]:
    """The same memory under a storage of its own, and a test of whether no other tensor is on that storage."""
    storage = flat.untyped_storage()[: flat.nbytes]
    own = flat.new_empty(0).set_(storage, 0, flat.shape, (1,))
    alone = torch._C._storage_Use_Count(storage._cdata)
    return own, lambda: torch._C._storage_Use_Count(storage._cdata) == alone


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor is on its storage."""
    return _owners(tensor) > _OWNERS_OF_ONE


def _owners(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()  # held, since it counts only while it lives in some versions
    return torch._C._storage_Use_Count(storage._cdata)


_OWNERS_OF_ONE = _owners(torch.empty(1, device="cpu"))


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def before_next_batch(listener: Callable[[Any, int], None]) -> None:
    """From now on call `listener(iterator, batches given so far)` before a DataLoader gives a batch."""

    def call(original: Callable[..., Any], iterator: _BaseDataLoaderIter) -> Any:
        listener(iterator, iterator._num_yielded)
        return original(iterator)

    patch.wrap(_BaseDataLoaderIter, "__next__", call)


def steady_compilation() -> tuple[Any, dict[str, bool]]:
    """Dynamo's settings, and values that make the kernel for an input independent of the inputs seen before."""
    from torch._dynamo import config

    return config, {"fail_on_recompile_limit_hit": not config.suppress_errors, "automatic_dynamic_shapes": False}


# Some exist only in some versions of torch.
COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter", "send", "recv"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)


def before_collectives(listener: Callable[[Any, str], None]) -> None:
    """From now on call `listener(group, name)` before each collective that Python issues."""

    def around(name: str) -> Callable[..., Any]:
        def call(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
            listener(group, name)
            return original(group, *args, **kwargs)

        return call

    for name in COLLECTIVES:
        if hasattr(torch.distributed.ProcessGroup, name):
            patch.wrap(torch.distributed.ProcessGroup, name, around(name))


def works_for(thread: int) -> bool:
    """Whether this is that thread, or one that runs a backward pass, as each GPU's does."""
    return threading.get_ident() == thread or torch._C._current_graph_task_id() != -1


@cache
def let_scalers_start_late() -> None:
    """A GradScaler creates its scale in `scale()`, which a rank without shards never calls before `step()`."""

    def start(original: Callable[..., Any], scaler: torch.amp.GradScaler, *args: Any) -> Any:
        if scaler._scale is None:
            scaler.scale(torch.zeros((), device=scaler._device))
        return original(scaler, *args)

    patch.wrap(torch.amp.GradScaler, "_check_scale_growth_tracker", start)
