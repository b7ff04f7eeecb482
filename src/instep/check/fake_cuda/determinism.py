"""On real GPUs: the kernels that give the same bits in each run, so that a difference between runs is the script's."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from instep.check.fake_cuda import substitutions
from instep.instrument import hooks
from instep.instrument.probe import Probe
from instep.library import early_settings
from instep.torch_compat import cuda_seams


class DeterministicKernels(Probe):
    """Whatever the script sets. Operations with no such kernel still run, unless the script itself forbids them."""

    def install(self) -> None:
        early_settings.fix_cublas_workspace()
        os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"  # which Transformers passes on to flash-attn
        warnings.filterwarnings("ignore", message=".*(does not have a deterministic implementation|non-deterministic)")
        self.wrap(*cuda_seams.SET_DETERMINISTIC, _at_least_warn_only)
        getattr(*cuda_seams.SET_DETERMINISTIC)(is_asked_for())
        # It would fill `torch.empty` with NaN, which the script does not get in its real job.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        self._keep_benchmark_off()
        # With `warn_only`, the fused kernels keep their nondeterministic backward pass.
        for seam in cuda_seams.ALLOW_FUSED_ATTENTION:
            self._hold(seam, False)
        self._hold(cuda_seams.ALLOW_PLAIN_ATTENTION, True)
        self.keep(hooks.on_backward(_note_the_gpus))

    def _keep_benchmark_off(self) -> None:
        """cuDNN would choose its algorithms by timing them. The script reads back what it set."""
        asked = [torch.backends.cudnn.benchmark]
        self._hold(cuda_seams.SET_CUDNN_BENCHMARK, False)
        setting = property(lambda module: asked[0], lambda module, value: asked.__setitem__(0, value))
        self.replace(type(torch.backends.cudnn), "benchmark", setting)

    def _hold(self, seam: tuple[Any, str], value: bool) -> None:
        getattr(*seam)(value)
        self.wrap(*seam, lambda original, asked: original(value))


def is_asked_for() -> bool:
    """Whether the script itself has turned on `torch.use_deterministic_algorithms`, and not merely its warnings."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _at_least_warn_only(original: Callable[..., None], mode: bool, warn_only: bool = False) -> None:
    original(True, warn_only=warn_only or not mode)


def _note_the_gpus(call: hooks.BackwardCall) -> None:
    if torch.cuda.is_initialized():
        substitutions.used("deterministic")
