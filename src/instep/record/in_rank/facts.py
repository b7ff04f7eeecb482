"""Versions, hardware and numeric settings. Nothing here starts CUDA, and only the named variables are read."""

import os
import platform
import sys
from functools import cache

import torch
import torch.distributed as dist

from instep.library.hardware import processor_name
from instep.torch_compat import observing

_PACKAGES = "torch numpy triton torchvision lightning pytorch_lightning accelerate transformers deepspeed flash_attn"
_VARIABLES = (
    "PYTHONHASHSEED OMP_NUM_THREADS MKL_NUM_THREADS MKL_CBWR ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA "
    "CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE NCCL_ALGO NCCL_PROTO"
)


def gather() -> dict[str, str]:
    return {
        **_installation(torch.cuda.is_initialized()),
        **{k: str(v) for k, v in observing.numeric_settings().items()},
    }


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
