"""Finds the script's models and optimizers, and names their tensors alike with and without parallel wrappers."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_hexdigest

from instep.check.probes import position
from instep.check.scaling.probes import journal, sites
from instep.instrument import user_code
from instep.instrument.models import modules_of, unwrapped
from instep.report.places import Place
from instep.torch_compat import patch

optimizers: "weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[int, Place | None]]" = weakref.WeakKeyDictionary()
module_names: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()
begun = False  # whether an optimizer has been made

_roots: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()
_names = WeakIdKeyDictionary()
_counts: Counter[str] = Counter()
_replicating = False


def install() -> None:
    patch.wrap(torch.optim.Optimizer, "__init__", _made)
    if journal.orders.reference:
        patch.replace(DataParallel, "forward", _plain)
    else:
        patch.wrap(DataParallel, "parallel_apply", _replicate)


def replica() -> int:
    """Which of DataParallel's replicas is running."""
    return torch.cuda.current_device() if _replicating else 0


def root_of(called: nn.Module) -> tuple[str, nn.Module] | None:
    """The outermost module that has a method running, as a LightningModule has, or else the one that is called."""
    root = called
    for frame in user_code.frames():
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            root = owner
    root = unwrapped(root)
    if root not in _roots:
        # Modules of one kind are told apart by what they hold, and then by the order in which they first run.
        held = sorted((name, tuple(tensor.shape)) for name, tensor, _ in tensors_of(root) if "_flat_param" not in name)
        kind = xxh3_64_hexdigest(repr([name for name, _ in held]).encode())[:6] if held else ""
        _counts[kind] += 1
        _roots[root] = f"{type(root).__name__.removeprefix('FSDP')}#{kind}-{_counts[kind]}" if held else ""
    return (_roots[root], root) if _roots[root] else None


def tensors_of(root: nn.Module, label: str | None = None) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Name, tensor, and whether it is a parameter. With a label, the names are remembered."""
    seen: set[int] = set()
    for path, module in modules_of(root):
        if label:
            module_names[module] = path.removesuffix(".") or type(module).__name__
        for is_parameter, members in ((True, module._parameters), (False, module._buffers)):
            for name, tensor in members.items():
                if tensor is not None and id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    if label and is_parameter:
                        _names.setdefault(tensor, f"{label}/{path}{name}")
                    yield path + name, tensor, is_parameter


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    """One that no module holds is named by its place in the optimizer."""
    number = optimizers.get(optimizer, (0,))[0]
    for index, group in enumerate(optimizer.param_groups):
        for slot, parameter in enumerate(group["params"]):
            yield _names.get(parameter) or f"optimizer#{number}/param_groups[{index}][{slot}]", parameter


def _made(original: Callable[..., None], optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
    global begun
    original(optimizer, *args, **kwargs)
    if position.place() and not any(frame.f_code.co_name == "_init_local_optimizer" for frame in user_code.frames()):
        begun = True
        sites.settle()
        _counts["optimizer"] += 1
        optimizers[optimizer] = _counts["optimizer"], position.place()


def _plain(wrapper: DataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if not wrapper.device_ids:
        return wrapper.module(*args, **kwargs)
    inputs, options = wrapper.scatter(args, kwargs, wrapper.device_ids[:1])
    return wrapper.module(*inputs[0], **options[0]) if inputs else wrapper.module()


def _replicate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _replicating
    _replicating = True
    try:
        return original(*args, **kwargs)
    finally:
        _replicating = False
