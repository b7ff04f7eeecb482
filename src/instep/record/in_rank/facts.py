"""Versions, hardware and numeric settings. Nothing here starts CUDA, and only the named variables are read."""

import os
import platform
import sys
from collections.abc import Mapping
from functools import cache, lru_cache

import torch
import torch.distributed as dist

from instep.library.hardware import processor_name
from instep.torch_compat import observing

_PACKAGES = "torch numpy triton torchvision lightning pytorch_lightning accelerate transformers deepspeed flash_attn"
_VARIABLES = (
    "PYTHONHASHSEED OMP_NUM_THREADS MKL_NUM_THREADS MKL_CBWR ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA "
    "CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE NCCL_ALGO NCCL_PROTO"
)


def gather() -> Mapping[str, str]:
    """This is asked in each step, and gives the same object for as long as nothing changes."""
    return _described(torch.cuda.is_initialized(), tuple(observing.numeric_settings().items()))


@lru_cache(maxsize=1)
def _described(on_gpu: bool, settings: tuple[tuple[str, object], ...]) -> Mapping[str, str]:
    return _installation(on_gpu) | {name: str(value) for name, value in settings}


@cache
def _installation(on_gpu: bool) -> dict[str, str]:
    facts: dict[str, object] = {
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}".strip(),
        "processor": processor_name(),
        "CPU kernels": torch.backends.cpu.get_cpu_capability(),
    }
    facts |= {name: vars(sys.modules[name]).get("__version__") for name in _PACKAGES.split() if sys.modules.get(name)}
    facts |= {name: os.environ.get(name) for name in _VARIABLES.split()}
    if dist.is_available() and dist.is_initialized():
        facts["backend"] = dist.get_backend()
    if on_gpu:
        facts |= {"GPU": torch.cuda.get_device_name(), "CUDA": torch.version.cuda or torch.version.hip}
        facts["cuDNN"] = torch.backends.cudnn.version()
        facts["NCCL"] = torch.cuda.nccl.version() if dist.is_available() and dist.is_nccl_available() else None
    return {name: ascii(str(value))[1:-1] for name, value in facts.items() if value is not None}
