"""Chooses the substitutes that this machine needs, and puts them in place."""

import torch

from instep.check.fake_cuda import (
    collectives,
    data_parallel,
    deepspeed_runtime,
    determinism,
    frameworks,
    generators,
    groups,
    interception,
    kernels,
    placement,
    precision,
    runtime,
    settings,
    shared_gpus,
    substitutions,
    sync_batch_norm,
    tensors,
    wrappers,
)
from instep.instrument import fake_device

_installed = False


def install(asked: settings.DeviceSettings, notify: settings.Notify) -> None:
    global _installed
    settings.current = asked
    substitutions.report_to(notify)
    if not _installed:
        _put_in_place(asked)
        _installed = True
    if fake_device.installed:
        generators.start_afresh()


def _put_in_place(asked: settings.DeviceSettings) -> None:
    gpus = 0 if asked.device == "cpu" else torch.cuda.device_count()
    if asked.device == "cuda" and not gpus:
        raise settings.NoGpu("--device cuda needs a GPU, and torch sees none; --device cpu simulates CUDA on the CPU")
    if asked.device == "auto" and 0 < gpus < max(asked.devices, asked.gpus_needed):
        # Ranks that share a GPU need gloo, which lacks sends and several collectives for CUDA tensors.
        substitutions.used("too-few-gpus")
        gpus = 0
    if gpus:
        interception.install(shared_gpus.install(gpus))
        determinism.DeterministicKernels().install()
    else:
        _simulate_cuda()
    groups.install(gpus)
    collectives.install()
    precision.install()
    data_parallel.install()
    frameworks.install()
    deepspeed_runtime.install()


def _simulate_cuda() -> None:
    fake_device.installed = True
    runtime.install()
    generators.install()
    tensors.install()
    wrappers.install()
    kernels.install()
    sync_batch_norm.install()
    interception.install(placement.call)
