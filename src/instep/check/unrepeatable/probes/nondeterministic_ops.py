"""Records the operations used that CUDA does not compute in a fixed order.

The list follows the documentation of `torch.use_deterministic_algorithms`.
"""

from collections.abc import Callable
from typing import Any

import torch

from instep.check import events
from instep.check.fake_cuda import determinism, interception
from instep.check.probes import journal, position
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import kernels

_FORWARD = {
    "scatter_add": "scatter_add",
    "scatter_add_": "scatter_add",
    "scatter_reduce.two": "scatter_reduce",
    "scatter_reduce_.two": "scatter_reduce",
    "index_add": "index_add",
    "index_add_": "index_add",
    "index_copy": "index_copy",
    "index_copy_": "index_copy",
    "put_": "put_",
    "histc": "histc",
    "cumsum": "cumsum",
    "nll_loss2d_forward": "nll_loss over images",
    "max_unpool2d": "max_unpool2d",
    "max_unpool3d": "max_unpool3d",
}
_BACKWARD = {
    "convolution": "convolution",
    "gather": "gather",
    "upsample_linear1d": "interpolate",
    "upsample_bilinear2d": "interpolate",
    "upsample_bicubic2d": "interpolate",
    "upsample_trilinear3d": "interpolate",
    "grid_sampler_2d": "grid_sample",
    "grid_sampler_3d": "grid_sample",
    "_ctc_loss": "ctc_loss",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d",
    "adaptive_max_pool2d": "adaptive_max_pool2d",
    "avg_pool3d": "avg_pool3d",
    "max_pool3d_with_indices": "max_pool3d",
    "reflection_pad1d": "reflection padding",
    "reflection_pad2d": "reflection padding",
    "replication_pad1d": "replication padding",
    "replication_pad2d": "replication padding",
}


class NondeterministicOpsProbe(Probe):
    def install(self) -> None:
        self.keep(Handle(kernels.intercept([*_FORWARD, *_BACKWARD], _around)))
        self.keep(interception.observe(_observe))


def _observe(name: str, args: tuple[Any, ...], result: Any) -> None:
    if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        _note_attention(name, result)


@journal.shielded
def _note_attention(name: str, result: Any) -> None:
    """By its function, since a check may run the plain kernel where the real job runs one of three fused ones."""
    output, weights = result if name == "multi_head_attention_forward" else (result, None)
    is_fused = weights is None and output.requires_grad  # no fused kernel gives the weights
    if is_fused and not (position.process.in_backward or determinism.is_asked_for()):
        journal.once(events.NondeterministicOp("scaled_dot_product_attention (backward)", position.place()))


def _around(name: str, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (position.process.in_backward or position.is_loading() or determinism.is_asked_for()):
        _note(name, args)
    return kernel(*args, **kwargs)


@journal.shielded
def _note(name: str, args: tuple[Any, ...]) -> None:
    if name == "convolution" and torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark:
        return
    if name in _FORWARD and args[0].is_floating_point() and (position.thread.depth or args[0].requires_grad):
        journal.once(events.NondeterministicOp(_FORWARD[name], position.place()))
    elif name in _BACKWARD and any(getattr(each, "requires_grad", False) for each in args[:2]):
        journal.once(events.NondeterministicOp(f"{_BACKWARD[name]} (backward)", position.place()))
