"""What probes may know of the fake CUDA device: which tensors are on it, and which generator a draw uses.

A fake tensor is a CPU tensor whose storage carries a mark, so views, parameters and saved tensors agree.
Without simulated devices nothing is marked, and the answers are those of the real devices.
"""

import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from instep.torch_compat import kernels
from instep.torch_compat.modes import without_overrides

MAX_DEVICES = 64
_MARK = "_instep_device"
_WRAPPERS = frozenset({"DTensor", "AsyncCollectiveTensor"})  # they have no storage of their own to mark

# What torch's own code sees as a fake tensor's device. Each equals the CPU, and is recognised by identity
# when torch hands it back, as in `torch.rand(shape, device=self.loc.device)`.
STAND_INS = tuple(torch.device("cpu") for _ in range(MAX_DEVICES))
_STAND_IN_INDEX = {id(device): index for index, device in enumerate(STAND_INS)}

installed = False
in_use = False  # whether anything has been put on the fake device


class _ThreadDevice(threading.local):
    device = 0
    drawing = False  # the fake device's state is in torch.default_generator


thread = _ThreadDevice()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for sparse and functorch tensors, which have none."""
    with without_overrides():
        try:
            return tensor.untyped_storage()
        except (NotImplementedError, RuntimeError, ValueError):
            return None


def index_of(tensor: torch.Tensor) -> int | None:
    """The fake device that holds this tensor."""
    if not in_use:
        return None
    index = getattr(storage_of(tensor), _MARK, None)
    if index is None and type(tensor).__name__ in _WRAPPERS and not tensor.is_meta:
        return thread.device
    return index


def index_of_storage(storage: torch.UntypedStorage) -> int | None:
    return getattr(storage, _MARK, None)


def mark(tensor: torch.Tensor, index: int) -> None:
    storage = storage_of(tensor)
    if storage is not None:
        mark_storage(storage, index)


def mark_storage(storage: torch.UntypedStorage, index: int) -> None:
    global in_use
    if storage.device.type == "cpu":
        in_use = True
        setattr(storage, _MARK, index)


def index_named(device: Any) -> int | None:
    """The CUDA device that a `device=` argument asks for."""
    if isinstance(device, str) and device.startswith("cuda"):
        with without_overrides():
            device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            return _STAND_IN_INDEX.get(id(device))
        return thread.device if device.index is None else device.index
    return int(device) if isinstance(device, Integral) and not isinstance(device, bool) and int(device) >= 0 else None


def as_cuda_device(device: Any) -> Any:
    """The CUDA device for which this stands in, or else the same."""
    index = index_named(device)
    with without_overrides():
        return device if index is None else torch.device("cuda", index)


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors among an operation's arguments, and in the lists among them."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            found.extend(each for each in value if isinstance(each, torch.Tensor))
    return found


def stream_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, torch.Generator]:
    """Which stream a random operation draws from ("cpu", "cuda" or "own"), and the object that holds it now."""
    own = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)
    # `random_split` names the global generator, and a kernel may be handed another Python object for the same one.
    if own is not None and kernels.identity(own) == kernels.identity(torch.default_generator):
        return "cuda" if thread.drawing else "cpu", torch.default_generator
    if own is not None:
        return "own", own
    if thread.drawing:
        return "cuda", torch.default_generator
    index = _cuda_index(tensors_in(args, kwargs), kwargs.get("device"))
    if index is None:
        return "cpu", torch.default_generator
    torch.cuda.init()
    return "cuda", torch.cuda.default_generators[index]


def _cuda_index(tensors: list[torch.Tensor], device: Any) -> int | None:
    if installed and device is not None:
        return index_named(device)
    if installed:
        return next((index for tensor in tensors if (index := index_of(tensor)) is not None), None)
    devices = [tensor.device for tensor in tensors] if device is None else [torch.device(device)]
    gpu = next((each for each in devices if each.type == "cuda"), None)
    if gpu is None:
        return None
    return torch.cuda.current_device() if gpu.index is None else gpu.index
