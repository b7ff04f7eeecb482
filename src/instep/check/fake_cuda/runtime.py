"""`torch.cuda` and `torch.accelerator` as a machine with GPUs would answer them."""

import collections
import time
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from instep.check.fake_cuda import settings, substitutions
from instep.check.fake_cuda.callers import constant, replace_per_caller
from instep.instrument import fake_device
from instep.torch_compat import cuda_seams, patch

_NAME = "instep simulated GPU"
_MEMORY = 80 * 2**30
_CAPABILITY = 8, 0  # bfloat16 and TF32, and none of the later kernels that libraries would reach for
_CUDNN = 91000

_DO_NOTHING = """
    init synchronize empty_cache ipc_collect set_stream set_sync_debug_mode set_per_process_memory_fraction
    reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached
""".split()  # noqa: SIM905
_ZERO = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached
    utilization memory_usage device_memory_used temperature power_draw clock_rate get_sync_debug_mode
""".split()  # noqa: SIM905


class Device:
    """`torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        self.idx = fake_device.index_named(device)

    def __enter__(self) -> None:
        self.prev_idx = fake_device.thread.device
        if self.idx is not None:
            fake_device.thread.device = self.idx

    def __exit__(self, *error: object) -> None:
        fake_device.thread.device = self.prev_idx


class Event(torch.Event):
    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, device="cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, other: Any) -> float:
        return (other._time - self._time) * 1000

    wait = synchronize = constant(None)
    query = constant(True)


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stream":
        return super().__new__(cls, device="cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        substitutions.used("streams")

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    wait_event = wait_stream = synchronize = __exit__ = constant(None)
    query = constant(True)


def install() -> None:
    for owner in torch.cuda, torch.accelerator:
        replace_per_caller(owner, "is_available", constant(True), constant(False))
        replace_per_caller(owner, "device_count", lambda: settings.current.devices, constant(0))
    replace_per_caller(torch.cuda, "is_initialized", lambda: fake_device.in_use, constant(False))
    replace_per_caller(torch.accelerator, "current_accelerator", constant(torch.device("cuda")), constant(None))
    replace_per_caller(torch, "get_device_module", _device_module(torch.get_device_module))
    replace_per_caller(torch, "get_default_device", _default_device(torch.get_default_device))
    replace_per_caller(torch.backends.cuda, "is_built", constant(True))
    replace_per_caller(cuda_seams.CUDNN, "is_available", constant(True))
    replace_per_caller(cuda_seams.CUDNN, "version", constant(_CUDNN))
    patch.replace(*cuda_seams.BUILT_ACCELERATOR, constant(torch.device("cpu")))
    patch.replace(*cuda_seams.CUDA_STARTED, True)  # or checkpointing would not restore the device's generator
    replace_per_caller(torch.backends.mps, "is_available", constant(False), constant(False))
    patch.replace(torch.version, "cuda", torch.version.cuda or "12.8")
    patch.replace(torch.cuda.nccl, "version", constant((2, 27, 0)))
    for name in "range_push", "range_pop", "range_start", "range_end", "mark":
        patch.replace(torch.cuda.nvtx, name, constant(0))
    for name in "start", "stop":
        patch.replace(torch.cuda.profiler, name, constant(None))
    for owner in torch.cuda, torch.cuda.memory, torch.accelerator:
        for name, answer in _answers().items():
            if hasattr(owner, name):  # each module has some of them, and which depends on torch's version
                patch.replace(owner, name, answer)


def _answers() -> dict[str, Any]:
    stream = Stream.__new__(Stream)
    properties = SimpleNamespace(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_MEMORY,
        multi_processor_count=108,
        warp_size=32,
        uuid="00000000-0000-0000-0000-000000000000",
        gcnArchName=_NAME,
    )
    return {
        **dict.fromkeys([*_DO_NOTHING, *cuda_seams.MEMORY_HISTORY], constant(None)),
        **dict.fromkeys(_ZERO, constant(0)),
        **dict.fromkeys(["current_device", "current_device_index", "current_device_idx"], _current_device),
        **dict.fromkeys(["set_device", "set_device_index", "set_device_idx"], _set_device),
        **dict.fromkeys(["device", "device_index"], Device),
        **dict.fromkeys(["current_stream", "default_stream"], constant(stream)),
        **dict.fromkeys(["stream", "StreamContext"], _on_stream),
        **dict.fromkeys(["mem_get_info", "get_memory_info"], constant((_MEMORY, _MEMORY))),
        **dict.fromkeys(["is_bf16_supported", "is_tf32_supported", "can_device_access_peer"], constant(True)),
        "device_of": lambda tensor: Device(fake_device.index_of(tensor)),
        "Stream": Stream,
        "Event": Event,
        "is_current_stream_capturing": constant(False),
        "get_device_name": constant(_NAME),
        "get_device_capability": constant(_CAPABILITY),
        "get_device_properties": constant(properties),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        **dict.fromkeys(["memory_summary", "list_gpu_processes"], constant("")),
        "memory_snapshot": lambda *args, **kwargs: [],
        "get_allocator_backend": constant("native"),
    }


def _current_device() -> int:
    return fake_device.thread.device


def _set_device(device: Any) -> None:
    if (index := fake_device.index_named(device)) is not None:
        fake_device.thread.device = index


def _on_stream(stream: Any) -> AbstractContextManager[None]:
    return nullcontext()


def _default_device(original: Any) -> Any:
    return lambda: fake_device.as_cuda_device(original())


def _device_module(original: Any) -> Any:
    return lambda device=None: original("cuda" if device is None else device)
