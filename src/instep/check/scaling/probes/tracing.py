"""Records one step operation by operation, and makes the changes that test an explanation of it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import gradients, journal, models, sites
from instep.instrument import operations, steps, user_code
from instep.report.places import Place
from instep.torch_compat import fake_device, patch

_SAMPLES = 24  # of a rank's values; the reference keeps enough more to hold them
_MADE_AT = "_instep_made_at"

_counts: Counter[tuple[str, int, int]] = Counter()
_modules: list[nn.Module] = []
_from_gradients: set[int] = set()


def install() -> None:
    if journal.orders.fixed_norms:
        for kind in (_BatchNorm, nn.SyncBatchNorm):
            patch.replace(kind, "forward", _fixed_norm)
    if journal.orders.rescaled or journal.orders.pinned:
        _Adjuster().__enter__()
    if journal.orders.traced is not None:
        follower.__enter__()
        position.listen(backward=_backward, after_backward=_finished_backward)
        patch.wrap(nn.Module, "__call__", _call)
        patch.wrap(_BatchNorm, "__init__", _made)


def _is_wanted() -> bool:
    if steps.finished != journal.orders.traced or gradients.current.written or not models.begun:
        return False
    return not (position.in_backward or position.is_loading())


def _site(name: str) -> str:
    caller = sites.caller()
    return sites.name(name, [caller, *sites.user_frames()])


@journal.guarded
def _write(result: operations.Operation) -> None:
    name, number = result.name, follower.count - 1
    site = name if name in ("backward", "gradients") else f"{_site(name)}:{result.slot}"
    lane = site, gradients.current.backwards, models.replica()
    _counts[lane] += 1
    if name == "gradients" or not _from_gradients.isdisjoint(result.inputs):
        _from_gradients.add(number)
    tensor = None if number in _from_gradients else result.tensor
    samples = _SAMPLES * (8 * len(journal.orders.lineages) + 24 if journal.orders.reference else 1)
    sketch, sample = operations.summarise(tensor, samples)
    with fake_device.without_overrides():
        grad, shape = (False, ()) if tensor is None else (tensor.requires_grad, tuple(tensor.shape))
        given = fake_device.tensors_in(result.args, result.kwargs)
        lengths = tuple(each.shape[0] for each in given if each.ndim and not each.is_nested)
    op = events.Op(
        name=name,
        site=site,
        count=_counts[lane] - 1,
        backward=lane[1],
        replica=lane[2],
        inputs=result.inputs,
        stack=position.stack(),
        library=_library(),
        module=models.module_names.get(_modules[-1], "") if _modules else "",
        made_at=vars(_modules[-1]).get(_MADE_AT) if _modules else None,
        grad=grad,
        shape=shape,
        sketch=sketch,
        sample=sample,
        numbers=[float(each) for each in _flat((*result.args, *result.kwargs.values())) if type(each) in (int, float)],
        facts=_facts(result),
        lengths=lengths,
    )
    journal.write(op)


def _flat(values: tuple[Any, ...]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, tuple) else [value])][:8]


def _library() -> Place | None:
    """The line of a library other than torch, if that made the call for the user."""
    for frame in user_code.frames():
        if user_code.is_user_file(frame.f_code.co_filename):
            break
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "instep", "contextlib"):
            return user_code.place_of(frame)
    return None


def _facts(result: operations.Operation) -> list[str]:
    facts = ["carried"] if result.kwargs.get("carried") else []
    home = sites.caller().f_globals.get("__name__", "")
    if home == "torch.nn.utils.clip_grad":
        facts.append("clipping")
    if result.name.startswith("dist.") and _is_differentiable():
        facts.append("differentiable")
    if isinstance(result.kwargs.get("weight"), torch.Tensor):
        facts.append("weighted")
    if (result.tensor is not None and not result.tensor.ndim) or "batch_norm" in result.name:
        facts += _frameworks()
    return facts


def _is_differentiable() -> bool:
    """Torch's own autograd functions around collectives reduce the gradient too."""
    homes = (frame.f_globals.get("__name__", "") for frame in user_code.frames())
    return any(
        home.startswith(("torch.distributed.nn", "torch.nn.modules._functions", "torch.distributed.fsdp"))
        for home in homes
    )


def _frameworks() -> list[str]:
    """Those with a switch for the usual causes."""
    facts = set()
    for frame in user_code.frames():
        module = frame.f_globals.get("__name__", "")
        if module == "transformers.trainer" and frame.f_code.co_name == "training_step":
            averaged = getattr(frame.f_locals["self"].args, "average_tokens_across_devices", True)
            facts.add("trainer" if averaged else "trainer-local-tokens")
        elif module.startswith(("lightning.pytorch", "pytorch_lightning")):
            facts.add("lightning")
    return sorted(facts)


follower = operations.OperationTracer(_write, _is_wanted)


@journal.guarded
def _backward() -> None:
    losses = fake_device.tensors_in([position.losses], {})
    if _is_wanted() and losses:
        inputs = [maker for each in losses if (maker := follower.maker_of(each)) is not None]
        readable = type(losses[0]) is torch.Tensor
        follower.add(operations.Operation("backward", 0, losses[0] if readable else None, inputs, (), {}), [])


@journal.guarded
def _finished_backward() -> None:
    if _is_wanted():
        follower.add(operations.Operation("gradients", 0, None, [], (), {}), gradients.held())


def _call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _modules.append(module)
    try:
        return original(module, *args, **kwargs)
    finally:
        _modules.pop()


def _made(original: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    vars(module)[_MADE_AT] = position.place()


def _fixed_norm(module: _BatchNorm, input: torch.Tensor) -> torch.Tensor:
    zeros = input.new_zeros(input.shape[1])
    return functional.batch_norm(input, zeros, zeros + 1, module.weight, module.bias, training=False)


class _Adjuster(TorchFunctionMode):
    """Corrects the numbers that a script computes from its batch size, where the reference has a larger batch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        site = f"{_site(name)}:0" if "div" in name or "mul" in name else ""
        if site in journal.orders.pinned:
            args = [journal.orders.pinned[site] if type(each) in (int, float) else each for each in args]
        result = function(*args, **(kwargs or {}))
        if factor := journal.orders.rescaled.get(site):
            return result.mul_(factor) if name.endswith("_") and result is args[0] else result * factor
        return result
