"""The changes to a script's arithmetic that test an explanation of a difference."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.torch_compat.modules import BatchNorm


class Adjustments(ScalingProbe):
    def install(self) -> None:
        if self.config.fixed_norms:
            for kind in (BatchNorm, nn.SyncBatchNorm):
                self.replace(kind, "forward", _without_batch_statistics)
        if self.config.rescaled or self.config.fixed_factors:
            self.enter(_FactorMode(self.context))


def _without_batch_statistics(module: BatchNorm, input: torch.Tensor) -> torch.Tensor:
    """Weights that were trained under normalization overflow without any, so each position is scaled by itself."""
    zeros, bounded = input.new_zeros(input.shape[1]), input / (1 + input.abs().mean(1, keepdim=True))
    return functional.batch_norm(bounded, zeros, zeros + 1, module.weight, module.bias, training=False)


class _FactorMode(TorchFunctionMode):
    """Corrects the numbers that a script computes from its batch size, where the reference has a larger batch."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__()
        self._config, self._sites = context.config, context.sites

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        site = f"{self._sites.of_operation(name)}:0" if "div" in name or "mul" in name else ""
        if site in self._config.fixed_factors:
            args = [self._config.fixed_factors[site] if type(each) in (int, float) else each for each in args]
        result = function(*args, **(kwargs or {}))
        if factor := self._config.rescaled.get(site):
            return result.mul_(factor) if name.endswith("_") and result is args[0] else result * factor
        return result
