"""A short name for the exact bits of a model, an optimizer or any container of tensors."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from instep.torch_compat.modules import COMPILED_CHILD

_COMPILED = re.compile(rf"(^|(?<=\.)){COMPILED_CHILD}\.")


def fingerprint(*things: object) -> str:
    """16 hex digits that change with any bit, shape, dtype or name, and not with device, strides or key order.

    Takes tensors, arrays, plain values, anything with a `state_dict()`, and containers of these. DDP and torch.compile
    wrappers make no difference. A DTensor is gathered first, so then all ranks must make the call.
    """
    digest = xxh3_64()
    for thing in things:
        _feed(digest, thing)
    return digest.hexdigest()


def _feed(digest: xxh3_64, thing: Any) -> None:
    if isinstance(thing, torch.Tensor):
        _feed_tensor(digest, thing)
    elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        digest.update(f"array {thing.dtype.str} {thing.shape};".encode() + thing.tobytes())
    elif isinstance(thing, np.ndarray | np.generic):
        _feed(digest, thing.tolist())
    elif thing is None or isinstance(thing, int | float | complex | str | bytes | torch.dtype):
        digest.update(f"{thing!r};".encode())
    elif isinstance(thing, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        _feed(digest, thing.module)
    elif isinstance(thing, torch.nn.Module):
        _feed(digest, _unwrapped_state(thing))
    elif hasattr(thing, "state_dict"):
        _feed(digest, thing.state_dict())
    elif isinstance(thing, Mapping):
        digest.update(b"mapping")
        _feed(digest, sorted(thing.items(), key=lambda pair: repr(pair[0])))
    elif isinstance(thing, list | tuple):
        digest.update(f"sequence {len(thing)};".encode())
        for part in thing:
            _feed(digest, part)
    elif isinstance(thing, set | frozenset):
        _feed(digest, {fingerprint(part): None for part in thing})
    elif dataclasses.is_dataclass(thing):
        _feed(digest, {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)})
    else:
        raise TypeError(f"cannot fingerprint a {type(thing).__name__}: pass tensors, modules, optimizers or containers")


def _unwrapped_state(module: torch.nn.Module) -> Any:
    children = dict(module.named_children())
    if list(children) == [COMPILED_CHILD]:
        return children[COMPILED_CHILD]
    return {_COMPILED.sub("", name): value for name, value in module.state_dict().items()}


def _feed_tensor(digest: xxh3_64, tensor: Any) -> None:
    tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()
    digest.update(f"tensor {tensor.dtype} {tuple(tensor.shape)};".encode())
    if tensor.is_nested:
        _feed(digest, tensor.unbind())
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        _feed(digest, [sparse.indices(), sparse.values()])
    elif tensor.is_quantized:
        _feed(digest, tensor.dequantize())
    elif tensor.numel():
        dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        # Not through .numpy(), after which the tensor could never be resized, as quantisation's observers are.
        digest.update(np.from_dlpack(dense.as_strided([dense.numel()], [1]).view(torch.uint8)).data)
