"""What DeepSpeed's engine and its ZeRO optimizers keep privately. DeepSpeed is never imported here."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import wrapt

ENGINE_MODULE = "deepspeed.runtime.engine"
STEP_SEAM = "_take_model_step"  # of the engine: it unscales, clips and updates, once the gradients are reduced
BATCH_SIZE_SEAM = "_set_batch_related_parameters"  # of the config: it computes the batch sizes that were left out
SHARDING_MODULES = "deepspeed.runtime.zero."  # they gather and partition, but for the one below
LINEAR_MODULE = "deepspeed.runtime.zero.linear"  # it computes a model's linear layers

_MODEL_GROUPS = "bit16_groups", "fp16_groups", "bf16_groups"  # each kind of optimizer has one of these


def when_imported(listener: Callable[[type], object]) -> None:
    """`listener(DeepSpeedEngine)`, now or when the script imports it. This cannot be taken back."""
    wrapt.register_post_import_hook(lambda module: listener(module.DeepSpeedEngine), ENGINE_MODULE)


def is_engine(module: Any) -> bool:
    kind = getattr(sys.modules.get(ENGINE_MODULE), "DeepSpeedEngine", None)
    return kind is not None and isinstance(module, kind)


def is_initializing_state(frame: FrameType | None) -> bool:
    """Without ZeRO, a half-precision optimizer steps once on zero gradients as it is made, to allocate its state."""
    while frame and frame.f_code.co_name != "initialize_optimizer_states":
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("deepspeed.")


def sharding_ranks(engine: Any) -> list[int]:
    """Those among which ZeRO divides the update; none at stage 0."""
    return data_parallel_ranks(engine) if engine.zero_optimization_stage() else []


def data_parallel_ranks(engine: Any) -> list[int]:
    return torch.distributed.get_process_group_ranks(engine.data_parallel_group or torch.distributed.group.WORLD)


def trained_parameters(engine: Any) -> list[list[torch.Tensor]]:
    """The model's own, by group. The optimizer's groups hold flat float32 copies in their place."""
    return _model_groups(engine) or [group["params"] for group in engine.basic_optimizer.param_groups]


def replicated_parameters(engine: Any) -> list[list[torch.Tensor]]:
    """The model's own, by group, if the optimizer holds master weights and the data-parallel ranks hold these whole.

    Experts, pipelines, 1-bit optimizers and ZenFlow are left out, as theirs may differ on purpose.
    """
    if engine.zero_optimization_stage() > 2 or engine.has_moe_layers or not engine.enable_backward_allreduce:
        return []
    return [] if getattr(engine, "zenflow", False) else _model_groups(engine)


def _model_groups(engine: Any) -> list[list[torch.Tensor]]:
    return next((found for name in _MODEL_GROUPS if (found := vars(engine.optimizer).get(name))), [])


@contextmanager
def holding_master_weights(engine: Any) -> Iterator[None]:
    """ZeRO-3 leaves the optimizer's groups empty between updates. It fills them in the same way for a checkpoint."""
    is_empty = not any(group["params"] for group in engine.basic_optimizer.param_groups)
    if fills := is_empty and hasattr(engine.optimizer, "_set_fp32_optimizer_param_groups"):
        engine.optimizer._set_fp32_optimizer_param_groups()
    try:
        yield
    finally:
        if fills:
            engine.optimizer._clear_fp32_optimizer_param_groups()


def full_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Reduced and not yet clipped. This is a collective, to be called as the engine's step begins."""
    deepspeed = sys.modules["deepspeed"]
    deepspeed.get_accelerator().synchronize()  # an offloaded gradient is copied on a stream of its own
    return deepspeed.utils.safe_get_full_grad(parameter)
