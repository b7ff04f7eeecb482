"""Where each call's results lie: device arguments, copies between devices, and results that follow their inputs."""

from collections.abc import Callable
from typing import Any

import torch

from instep.check.fake_cuda import callers, generators, substitutions
from instep.instrument import fake_device
from instep.torch_compat import cuda_seams

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_TAKE_OUT_DTYPE = {"mm", "bmm", "addmm", "baddbmm"}


def call(function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    special = _SPECIAL.get(name)
    if special:
        return special(function, args, kwargs)
    if name in _TAKE_OUT_DTYPE:
        args, kwargs = _without_out_dtype(args, kwargs)
    device = _device_asked(function, kwargs)
    inputs = fake_device.tensors_in(args, kwargs) if fake_device.in_use else []
    if device is None:
        index = next((index for tensor in inputs if (index := fake_device.index_of(tensor)) is not None), None)
    elif (index := fake_device.index_named(device)) is not None:
        substitutions.used("cuda")
        kwargs = kwargs | {"device": "cpu"}
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    result = generators.draw(index, function, args, kwargs) if name in generators.DRAWS else function(*args, **kwargs)
    if index is not None:
        _mark_results(result, index, inputs)
    return result


def _move(tensor: torch.Tensor, index: int | None, **conversion: Any) -> torch.Tensor:
    """`Tensor.to` for a fake device, or for the host if `index` is None: a copy, unless it is there already."""
    source = fake_device.index_of(tensor)
    if source is None and index is not None:
        substitutions.used("cuda")
    if source != index:
        conversion["copy"] = True
    result = cuda_seams.TensorBase.to(tensor, "cpu", **conversion)
    if index is not None:
        fake_device.mark(result, index)
    return result


def _without_out_dtype(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Only CUDA multiplies half-precision matrices into a wider result. Wider inputs give the same."""
    options = dict(kwargs)
    if args and isinstance(args[-1], torch.dtype):
        args, options["out_dtype"] = args[:-1], args[-1]
    if (dtype := options.pop("out_dtype", None)) is None:
        return args, options

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        is_narrower = tensor.dtype != torch.promote_types(tensor.dtype, dtype)
        return _move(tensor, fake_device.index_of(tensor), dtype=dtype) if is_narrower else tensor

    return cuda_seams.map_only(torch.Tensor, widen, (args, options))


def _device_asked(function: Any, kwargs: Kwargs) -> Any:
    device = kwargs.get("device")
    return cuda_seams.default_device_for(function) if device is None else device


def _mark_results(result: Any, index: int, inputs: list[torch.Tensor]) -> None:
    if isinstance(result, torch.Tensor):
        if fake_device.index_of(result) is None:
            # `host.copy_(on_device)` and `host.view_as(on_device)` return the host's memory, which stays the host's.
            storage = fake_device.storage_of(result)
            if not any(fake_device.storage_of(tensor) is storage for tensor in inputs):
                fake_device.mark(result, index)
    elif isinstance(result, list | tuple) and result and isinstance(result[0], torch.Tensor):
        for each in result:
            _mark_results(each, index, inputs)


def _to(function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    options = dict(kwargs)
    names = ["dtype", "non_blocking", "copy"]
    if rest and not isinstance(rest[0], torch.dtype):
        names.insert(0, "device")
    if rest and isinstance(rest[0], torch.Tensor):
        names.remove("dtype")
    options.update(zip(names, rest, strict=False))
    target = options.pop("device", options.pop("tensor", None))
    if isinstance(target, torch.Tensor):
        options["dtype"], target = target.dtype, target.device
    index = fake_device.index_named(target)
    if index is None and not _leaves_device(tensor, target):
        return _stay(function, args, kwargs)
    return _move(tensor, index, **options)


def _leaves_device(tensor: torch.Tensor, target: Any) -> bool:
    """To torch the tensor is on the CPU all along, and it counts on a move there being no copy."""
    if target is None or fake_device.index_of(tensor) is None:
        return False
    return torch.device(target).type == "cpu" and callers.caller_sees_cuda()


def _stay(function: Any, args: Args, kwargs: Kwargs) -> Any:
    result = function(*args, **kwargs)
    if (index := fake_device.index_of(args[0])) is not None:
        _mark_results(result, index, [])
    return result


def _cuda(function: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    options = dict(zip(["device", "non_blocking"], args[1:], strict=False)) | kwargs
    index = fake_device.index_named(options.pop("device", None))
    return _move(args[0], fake_device.thread.device if index is None else index, **options)


def _cpu(function: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    return _move(args[0], None, **kwargs) if _leaves_device(args[0], "cpu") else _stay(function, args, kwargs)


def _type_as(function: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    other = kwargs["other"] if kwargs else args[1]
    index = fake_device.index_of(other)
    return _stay(function, args, kwargs) if index is None else _move(args[0], index, dtype=other.dtype)


def _type(function: Any, args: Args, kwargs: Kwargs) -> Any:
    wanted: Any = args[1] if len(args) > 1 else kwargs.get("dtype")
    if wanted is None and fake_device.index_of(args[0]) is not None and callers.caller_sees_cuda():
        return function(*args, **kwargs).replace("torch.", "torch.cuda.")
    if isinstance(wanted, str) and wanted.startswith("torch.cuda."):
        wanted = getattr(torch.cuda, wanted.rpartition(".")[2])
    if getattr(wanted, "is_cuda", False):
        return _move(args[0], fake_device.thread.device, dtype=wanted.dtype)
    return _stay(function, args, kwargs)


def _from_data(function: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """`torch.as_tensor` may share its argument's memory, which must not be marked."""
    device = _device_asked(function, kwargs)
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if device is None and args and isinstance(args[0], torch.Tensor):
        return _stay(function, args, kwargs)
    index = fake_device.index_named(device)
    if index is None:
        return function(*args, **kwargs)
    result = function(*args, **kwargs | {"device": "cpu"})
    if kwargs.get("requires_grad"):
        return _move(result.detach(), index).requires_grad_()
    return _move(result, index)


def _device(function: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and type(args[0]) is int:
        return function("cuda", args[0])
    if args and any(args[0] is each for each in fake_device.STAND_INS):
        return args[0]
    return function(*args, **kwargs)


def _parse_to(function: Any, args: Args, kwargs: Kwargs) -> Any:
    target = args[0] if args else kwargs.get("device")
    index = fake_device.index_of(target) if isinstance(target, torch.Tensor) else fake_device.index_named(target)
    if index is None:
        return function(*args, **kwargs)
    device = torch.device("cuda", index)
    if not args:
        kwargs = kwargs | {"device": device}
    elif not isinstance(target, torch.Tensor):
        args = (device, *args[1:])
    return device, *function(*args, **kwargs)[1:]


_SPECIAL: dict[str, Callable[[Any, Args, Kwargs], Any]] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type_as": _type_as,
    "type": _type,
    "tensor": _from_data,
    "as_tensor": _from_data,
    "asarray": _from_data,
    "device": _device,
    "pin_memory": lambda function, args, kwargs: args[0].clone(),
    "is_pinned": lambda function, args, kwargs: False,
    cuda_seams.PARSE_TO: _parse_to,
}
