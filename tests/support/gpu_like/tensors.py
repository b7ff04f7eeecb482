"""Which tensors are on the device, where the host waits for them, and which may not be mixed."""

import sys

import torch
from support.gpu_like import streams
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from instep.check.fake_cuda import callers, placement
from instep.instrument import fake_device
from instep.torch_compat import modes, observing, patch

_HOST = "_on_host"
_READS = {"tolist", "numpy", "__array__"}
_TAKE_BOTH = set(
    """
    to copy_ type_as view_as expand_as reshape_as __getitem__ __setitem__ index_put_ __set__ set_ module_load backward
    _has_compatible_shallow_copy_type _pack_padded_sequence ctc_loss is_same_size _foreach_copy_ new_tensor
    """.split()  # noqa: SIM905
)
_PROBES = tuple(
    f"instep.{name}" for name in ("guard.", "record.", "instrument.", "torch_compat.c10d", "torch_compat.digest")
)


def is_on_host(tensor):
    """In a script that never asks for CUDA, only copies to the host are there."""
    return _was_made_on_host(tensor) if fake_device.in_use else _is_copy(tensor)


def _is_copy(tensor):
    return getattr(fake_device.storage_of(tensor), "is_copy", False)


def _was_made_on_host(tensor):
    return getattr(fake_device.storage_of(tensor), _HOST, False) and fake_device.index_of(tensor) is None


def _call(call, function, name, args, kwargs):
    inputs = fake_device.tensors_in(args, kwargs)
    to_host = name == "cpu" or (name == "to" and any(type(each) is str and each == "cpu" for each in args))
    if (to_host or name in _READS) and not is_on_host(args[0]) and not kwargs.get("non_blocking"):
        streams.wait_for(args[0])
        streams.current_stream().synchronize()
    hosts = [each for each in inputs if _was_made_on_host(each)]
    if hosts and name not in _TAKE_BOTH and any(fake_device.index_of(each) is not None for each in inputs):  # noqa: SIM102
        # What the formulas of backward make is on no simulated device.
        if any(each.dim() for each in hosts) and not name.endswith(".default"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but `{name}` found cuda and cpu")
    result = call(function, name, args, kwargs)
    if to_host and result is args[0] and not is_on_host(result):
        result = result.clone()
    if type(result) is torch.Tensor and (to_host or len(hosts) == len(inputs)):
        storage = fake_device.storage_of(result)
        if storage is not None and (to_host or fake_device.index_of(result) is None):
            vars(storage).clear()
            setattr(storage, _HOST, True)
            storage.is_copy = to_host or any(map(_is_copy, inputs))
    return result


class _Ordering(TorchDispatchMode):
    def __torch_dispatch__(self, *arguments, **named):
        with modes.without_overrides():
            return self._in_order(*arguments, **named)

    def _in_order(self, function, types, args=(), kwargs=None):
        if any(each is not FakeTensor and observing.is_wrapper(each) for each in types):
            return NotImplemented
        if any(each not in (torch.Tensor, torch.nn.Parameter) for each in types):  # fake or lazy, so without values
            return function(*args, **kwargs or {})
        inputs = fake_device.tensors_in(args, kwargs or {})
        if not function.is_view and function.__name__ != "wait_tensor.default":
            streams.wait_for(*inputs)
        if _needs_values(function, args) and not all(map(is_on_host, inputs)):
            streams.current_stream().synchronize()
        return function(*args, **kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operation would import it


def _needs_values(function, args):
    if function is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype is torch.bool for each in args[1])
    return torch.Tag.data_dependent_output in function.tags or torch.Tag.dynamic_output_shape in function.tags


def _tell_probes(name, on_host):
    others = getattr(torch.Tensor, name).fget

    def read(tensor):
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__", "").startswith(_PROBES) and not tensor.is_meta:
            return is_on_host(tensor) == on_host
        return others(tensor) if fake_device.index_of(tensor) is None else callers.sees_cuda(frame) != on_host

    setattr(torch.Tensor, name, property(read))


def _save(original, *args, **kwargs):
    streams.current_stream().synchronize()
    return original(*args, **kwargs)


def before_simulated_device():
    call = placement.call
    placement.call = lambda *arguments: _call(call, *arguments)


def install():
    _tell_probes("is_cpu", True)
    _tell_probes("is_cuda", False)
    patch.wrap(torch, "save", _save)
    _Ordering().__enter__()
