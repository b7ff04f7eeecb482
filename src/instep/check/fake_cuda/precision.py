"""Autocast and GradScaler: left to real GPUs, moved to the CPU, or turned off to judge in full precision."""

import functools
from typing import Any

import torch

from instep.check.fake_cuda import settings, substitutions
from instep.check.fake_cuda.arguments import edit_arguments
from instep.instrument import fake_device
from instep.torch_compat import cuda_seams

# The functions that refuse mixed precisions unless autocast reconciles them.
_STRICT = """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addbmm baddbmm dot einsum tensordot cross
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu grid_sample cdist
    scaled_dot_product_attention multi_head_attention_forward layer_norm group_norm batch_norm instance_norm rms_norm
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell mse_loss smooth_l1_loss huber_loss cross_entropy nll_loss
    binary_cross_entropy_with_logits index_put scatter_add
""".split()  # noqa: SIM905
# These write into their first argument, whose precision was chosen to suit what autocast would have produced.
_WRITERS = frozenset("__setitem__ index_put_ index_add_ index_copy_ scatter_ scatter_add_ masked_scatter_".split())  # noqa: SIM905
_HALVES = {torch.float16, torch.bfloat16}

widened: set[str] = set()  # empty until an autocast has been turned off


def install() -> None:
    edit_arguments(torch.autocast, "__init__", _autocast)
    edit_arguments(torch.amp.GradScaler, "__init__", _scaler)


def widen(name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Where half-precision weights meet wider inputs, cast up, as the autocast that was turned off would cast down."""
    dtypes = {tensor.dtype for tensor in fake_device.tensors_in(args, kwargs) if tensor.is_floating_point()}
    if len(dtypes) < 2 or not dtypes & _HALVES:
        return args, kwargs
    wanted = args[0].dtype if name in _WRITERS else functools.reduce(torch.promote_types, dtypes)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == wanted or not tensor.is_floating_point():
            return tensor
        wide = tensor.to(wanted)
        if (index := fake_device.index_of(tensor)) is not None:
            fake_device.mark(wide, index)
        return wide

    return cuda_seams.map_only(torch.Tensor, cast, (args, kwargs))


def _autocast(given: dict[str, Any]) -> None:
    wanted = settings.current.autocast
    if wanted is False or (wanted is None and fake_device.installed):
        if given["enabled"]:
            substitutions.used("autocast-off")
            widened.update(_STRICT, _WRITERS)
        given["enabled"] = False
    elif fake_device.installed and given["device_type"] == "cuda":
        given.update(device_type="cpu", dtype=given["dtype"] or torch.get_autocast_dtype("cuda"))


def _scaler(given: dict[str, Any]) -> None:
    if given["enabled"] and not settings.current.grad_scaler:
        substitutions.used("grad-scaler-off")
        given["enabled"] = False
    if fake_device.installed and fake_device.index_named(given["device"]) is not None:
        given["device"] = "cpu"
