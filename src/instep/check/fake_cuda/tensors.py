"""What a tensor says of its device, and the other ways onto the device: checkpoints and legacy tensor types."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from instep.check.fake_cuda import callers
from instep.instrument import fake_device
from instep.torch_compat import cuda_seams, modes, patch

_LEGACY_TYPES = ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]


def install() -> None:
    with modes.without_overrides():
        devices = [torch.device("cuda", index) for index in range(fake_device.MAX_DEVICES)]
    _answer("device", devices.__getitem__, fake_device.STAND_INS.__getitem__)
    _answer("is_cuda", callers.constant(True), callers.constant(False))
    _answer("is_cpu", callers.constant(False), callers.constant(True))
    callers.replace_per_caller(torch.Tensor, "get_device", _get_device)
    patch.replace(torch.Tensor, "record_stream", callers.constant(None))
    for name in _LEGACY_TYPES:
        patch.replace(torch.cuda, f"{name}Tensor", _LegacyType(f"{name}Tensor", (), {"__module__": "torch.cuda"}))
    patch.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    torch.serialization.register_package(cuda_seams.BEFORE_TORCHS_DESERIALIZERS, _location, _restore)
    patch.wrap(torch.UntypedStorage, "to", _move_storage)
    warnings.filterwarnings("ignore", message=".*'pin_memory' argument is set as true")


def _answer(name: str, on_cuda: Callable[[int], Any], on_cpu: Callable[[int], Any]) -> None:
    real = getattr(cuda_seams.TensorBase, name).__get__

    def read(tensor: torch.Tensor) -> Any:
        index = fake_device.index_of(tensor)
        if index is None:
            with modes.without_overrides():
                return real(tensor)
        return on_cuda(index) if callers.sees_cuda(sys._getframe(1)) else on_cpu(index)

    patch.replace(torch.Tensor, name, property(read))


def _get_device(tensor: torch.Tensor) -> int:
    index = fake_device.index_of(tensor)
    return -1 if index is None else index


def _location(storage: Any) -> str | None:
    index = fake_device.index_of_storage(storage)
    return None if index is None else f"cuda:{index}"


def _move_storage(original: Callable[..., Any], storage: torch.UntypedStorage, *, device: Any, **kwargs: Any) -> Any:
    """As in `map_location=lambda storage, _: storage.cuda(rank)`."""
    index = fake_device.index_named(device)
    if index is None:
        return original(storage, device=device, **kwargs)
    copy = storage.clone()
    fake_device.mark_storage(copy, index)
    return copy


def _restore(storage: Any, location: str) -> torch.UntypedStorage | None:
    index = fake_device.index_named(location)
    if index is None:
        return None
    fake_device.mark_storage(storage, index)
    return storage


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    is_cuda = True

    @property
    def dtype(cls) -> torch.dtype:
        return getattr(torch, cls.__name__).dtype

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, getattr(torch, cls.__name__)) and fake_device.index_of(value) is not None


def _set_default_tensor_type(original: Callable[..., None], kind: Any) -> None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.rpartition(".")[2])
    if isinstance(kind, _LegacyType):
        torch.set_default_dtype(kind.dtype)
        torch.set_default_device("cuda")
    else:
        original(kind)
