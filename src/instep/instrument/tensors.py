"""Reads and writes the values that a tensor has on this rank, whatever its kind."""

import numpy as np
import torch

from instep.torch_compat import modes, sharding


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain dense tensors that hold its values on this rank. A sparse tensor's are computed."""
    tensor = sharding.local_part(tensor)
    if inner := sharding.inner_tensors(tensor):
        return [part for each in inner for part in dense_parts(each)]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_sparse:
        return [tensor.detach().coalesce().values()]
    if not is_dense(tensor):
        return [tensor.detach().to_dense()]
    # FSDP frees a parameter's memory and keeps its shape.
    return [tensor] if tensor.untyped_storage().nbytes() else []


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """A copy of a plain tensor's values. Memory that numpy has seen can never be resized, which FSDP counts on."""
    with modes.without_modes():
        tensor = tensor.detach().to("cpu", copy=True)
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
            tensor = tensor.float()
        return tensor.resolve_conj().resolve_neg().numpy()


def fill(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Write without autograd knowing, so that a graph that holds the tensor stays valid."""
    with modes.without_modes():
        tensor.data.copy_(torch.from_numpy(array))
