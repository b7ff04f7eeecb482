"""DeepSpeed without the kernels that it compiles, and with a config that was written for another number of ranks."""

import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import wrapt

from instep.check.fake_cuda import settings, substitutions
from instep.check.fake_cuda.callers import constant
from instep.instrument import fake_device
from instep.torch_compat import patch, zero

# What the constructors and ZeRO ask of the compiled module, apart from the update itself.
_NO_KERNELS = SimpleNamespace(
    multi_tensor_adam=None,
    create_adam=constant(None),
    destroy_adam=constant(None),
    adam_copy_supported=constant(False),
    adam_grad_scale_supported=constant(False),
)


def install() -> None:
    """On real GPUs too: the kernels take minutes to compile, and have no float64."""
    wrapt.register_post_import_hook(_without_triton, "deepspeed.accelerator.cuda_accelerator")
    wrapt.register_post_import_hook(_plain_adam, "deepspeed.ops.adam")
    wrapt.register_post_import_hook(_fit_batch_size, "deepspeed.runtime.config")
    zero.when_imported(_control_loss_scale)


def _without_triton(module: ModuleType) -> None:
    if fake_device.installed:
        patch.replace(module.CUDA_Accelerator, "is_triton_supported", constant(False))


def _plain_adam(module: ModuleType) -> None:
    for builder in module.fused_adam.FusedAdamBuilder, module.cpu_adam.CPUAdamBuilder:
        patch.replace(builder, "load", constant(_NO_KERNELS))
    for kind in module.FusedAdam, module.DeepSpeedCPUAdam:
        patch.replace(kind, "step", _adam_step)
    patch.wrap(module.DeepSpeedCPUAdam, "__init__", _without_cpu_info)


def _without_cpu_info(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """It starts processes and waits for a second, only to warn of some CPUs."""
    with mock.patch("cpuinfo.get_cpu_info", dict):
        original(*args, **kwargs)


def _adam_step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    """The state has the keys that the kernels give it, so checkpoints are the same."""
    substitutions.used("deepspeed-adam")
    loss = torch.enable_grad()(closure)() if closure else None
    with torch.no_grad():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, optimizer.state[parameter], group, optimizer.adam_w_mode)
    return loss


def _update(parameter: Any, state: dict[str, Any], group: dict[str, Any], decouples_decay: bool) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    gradient, (beta1, beta2), rate, decay = parameter.grad, group["betas"], group["lr"], group["weight_decay"]
    if decouples_decay:
        parameter.mul_(1 - rate * decay)
    else:
        gradient = gradient.add(parameter, alpha=decay)
    state["exp_avg"].mul_(beta1).add_(gradient, alpha=1 - beta1)
    state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    first, second = (1 - beta ** state["step"] if group["bias_correction"] else 1 for beta in (beta1, beta2))
    parameter.addcdiv_(
        state["exp_avg"], state["exp_avg_sq"].sqrt() / math.sqrt(second) + group["eps"], value=-rate / first
    )


def _fit_batch_size(module: ModuleType) -> None:
    def complete(original: Callable[[Any], None], config: Any) -> None:
        """A config that gives all three sizes suits only the number of ranks that it was written for."""
        whole, micro, count = (
            config.train_batch_size,
            config.train_micro_batch_size_per_gpu,
            config.gradient_accumulation_steps,
        )
        if whole and micro and count and whole != micro * count * config.world_size and not whole % (micro * count):
            substitutions.used("deepspeed-batch-size")
            config.train_batch_size = None
        original(config)

    patch.wrap(module.DeepSpeedConfig, zero.BATCH_SIZE_SEAM, complete)


def _control_loss_scale(engine: type) -> None:
    """DeepSpeed has a loss scaler of its own for fp16, which is off wherever GradScaler is."""

    def unless_off(value: object) -> Callable[..., Any]:
        return lambda original, self: original(self) if settings.current.grad_scaler else value

    patch.wrap(engine, "loss_scale", unless_off(1.0))
    patch.wrap(engine, "dynamic_loss_scale", unless_off(False))
