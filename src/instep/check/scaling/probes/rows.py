"""The seam for scripts without a DataLoader: the calls in which a batch first becomes a tensor.

Those are a choice of rows from a larger tensor, a conversion from numpy or Python, a stack, or a copy to the device.
What is computed from such a tensor is left to the script, but for the rows that it makes of a flat window of tokens.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import batches, gradients, joining, journal, models, sites, tape
from instep.instrument import user_code
from instep.instrument.tensors import array_of, fill
from instep.torch_compat import fake_device, modes, patch

_CHOICES = {"__getitem__", "index_select", "narrow", "take"}
_PIECES = {"split", "chunk", "tensor_split"}
_RESHAPES = {"view", "reshape", "unflatten"}
_CONVERSIONS = {"tensor", "as_tensor", "asarray", "to", "cuda", "cat"}
_MOST_CALLS = 8  # between two backward passes; a line with more handles single samples
_MOST_ELEMENTS = 1 << 25

_derived: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_unjoined: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # the reference's own, for want of a join
_gradients: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # and what is made of them; never a batch
_counts: Counter[str] = Counter()
_recent: Counter[tuple[str, int]] = Counter()


def install() -> None:
    _Mode().__enter__()
    patch.wrap(torch, "from_numpy", _from_numpy)
    position.listen(after_backward=_finished_backward)


@journal.guarded
def _finished_backward() -> None:
    _mark(gradients.held(), _gradients)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_fetching():
            return function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "pad_sequence" and all(map(_is_data, args[0])):
            args = (_tap(name, list(args[0])), *args[1:])  # padded batches could not be joined
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor | tuple):
            return result
        inputs = [
            each for each in map(fake_device.storage_of, fake_device.tensors_in(args, kwargs or {})) if each is not None
        ]
        if any(each in _gradients for each in inputs):
            _mark(result, _gradients)
            return result
        is_derived, is_unjoined = (any(each in marked for each in inputs) for marked in (_derived, _unjoined))
        if _may_be_batch(name, args, result, is_derived):
            return _tap(name, result)
        if is_derived and name in _RESHAPES and _is_data(result) and args[0].ndim == 1 < result.ndim:
            return _tap(name, result, replays=is_unjoined)
        for marked in [_derived] * is_derived + [_unjoined] * is_unjoined:
            _mark(result, marked)
        return result


def _from_numpy(original: Callable[..., torch.Tensor], array: np.ndarray) -> torch.Tensor:
    result = original(array)
    is_ours = user_code.is_own_file(sys._getframe(2).f_code.co_filename)
    return _tap("from_numpy", result) if not is_ours and _is_fetching() and _is_data(result) else result


def _is_fetching() -> bool:
    busy = position.thread.depth or position.in_backward or position.is_loading()
    return models.begun and not busy and torch.is_grad_enabled()


def _is_data(value: Any) -> TypeGuard[torch.Tensor]:
    if type(value) is not torch.Tensor:
        return False
    with modes.without_modes():
        plain = value.layout == torch.strided and not (value.requires_grad or value.is_meta or value.is_nested)
        return plain and value.ndim > 0 and value.numel() <= _MOST_ELEMENTS


def _may_be_batch(name: str, args: Any, result: Any, is_derived: bool) -> bool:
    if name in _PIECES:
        return all(map(_is_data, result))
    if name == "__getitem__":
        index = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        if is_derived and (index is None or index is Ellipsis or (type(index) is slice and index == slice(None))):
            return False
    return (name in _CHOICES or name == "stack" or (name in _CONVERSIONS and not is_derived)) and _is_data(result)


def _mark(result: Any, marked: "weakref.WeakSet[torch.UntypedStorage]") -> None:
    for tensor in fake_device.tensors_in([result], {}):
        if (storage := fake_device.storage_of(tensor)) is not None:
            marked.add(storage)


def _tap(name: str, result: Any, replays: bool = True) -> Any:
    """The result is a batch, a tuple of pieces of one, or a list of its samples."""
    if frames := sites.user_frames()[:1]:
        replacement = _exchange(sites.name(name, frames), result, replays)
        result = result if replacement is None else replacement
    _mark(result, _derived)
    return result


@journal.guarded
def _exchange(site: str, result: Any, replays: bool) -> Any:
    _recent[site, position.backwards] += 1
    count, _counts[site] = _counts[site], _counts[site] + 1
    is_several = isinstance(result, tuple | list)
    like = result[0] if is_several else result
    if journal.orders.role == "record":
        if _recent[site, position.backwards] == _MOST_CALLS + 1:
            tape.store(f"often {site}", None)
        elif _recent[site, position.backwards] <= _MOST_CALLS:
            tape.store(site, [*map(array_of, result)] if is_several else array_of(result))
        return None
    if not replays or any(tape.first(rank, f"often {site}") for rank in range(tape.recording.world)):
        return None
    everyone = _read(
        site, range(tape.recording.world), count // (1 if _is_whole(site, count, result) else journal.orders.turns)
    )
    if not everyone or _is_shared(site):
        return None  # the script's own value is then right on any number of ranks
    if not journal.orders.reference:
        value = everyone[batches.ranks_of_turn(0)[0]]
    elif isinstance(result, tuple):
        value = _pieces(everyone, tuple(like.shape))
    else:
        turns = range(journal.orders.turns) if _is_whole(site, count, result) else [count]
        parts = [everyone[rank] for turn in turns for rank in batches.ranks_of_turn(turn)]
        value = _samples(parts, len(result)) if is_several else _joined(parts, tuple(like.shape))
    if value is None:
        return _mark(result, _unjoined)
    return type(result)(_like(like, each) for each in value) if is_several else _like(like, value)


@cache
def _is_shared(site: str) -> bool:
    """In every call: the labels of one small batch may be equal on all ranks by chance."""
    calls = (_read(site, range(tape.recording.world), count) for count in range(len(tape.entries(0, site)[0])))
    return all(tape.same(everyone[0], each) for everyone in calls for each in everyone[1:])


def _read(site: str, ranks: Any, count: int) -> list[Any]:
    lanes = [tape.entries(rank, site).get(0, []) for rank in ranks]
    return [lane[count].read() for lane in lanes] if all(count < len(lane) for lane in lanes) else []


def _is_whole(site: str, count: int, result: Any) -> bool:
    """Whether a reference that takes the ranks in turns wants all of them at once here."""
    if journal.orders.turns == 1 or isinstance(result, tuple):
        return True
    parts = _read(site, range(tape.recording.world), count)
    return joining.batch_axis(joining.shape_of(result), parts) is not None


def _samples(parts: list[list[np.ndarray]], own: int) -> list[np.ndarray]:
    joined = joining.join(parts, 0)
    batches.note_sizes(events.Sizes(len(parts[0]), own, len(joined)))
    return joined


def _pieces(everyone: list[list[np.ndarray]], shape: tuple[int, ...]) -> list[np.ndarray] | None:
    if any(joining.is_ragged(column, 0) for column in zip(*everyone, strict=False)):
        return None
    turns = [batches.ranks_of_turn(turn) for turn in range(journal.orders.turns)]
    _joined([everyone[rank][0] for rank in turns[0]], shape)  # for what it notes
    return [
        joining.join([column[rank] for rank in turn], 0) for column in zip(*everyone, strict=False) for turn in turns
    ]


def _joined(parts: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray | None:
    if len(parts) == 1:
        return parts[0]
    axis = joining.batch_axis(shape, parts)
    if axis is not None and not joining.is_ragged(parts, axis):
        return joining.join(parts, axis)
    is_batch = parts[0].shape[0] in tape.batch_sizes() and (parts[0].ndim > 1 or len(parts[0]) > 1)
    if is_batch and not joining.is_ragged(parts, 0) and parts[0].shape[1:] == shape[1:]:
        journal.once(events.Assumed(position.place(), "these batches were joined along their first dimension"))
        batches.note_sizes(events.Sizes(len(parts[0]), shape[0], sum(map(len, parts))))
        return joining.join(parts, 0)
    return None


def _like(model: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    tensor = model.new_empty(array.shape)
    fill(tensor, array)
    return tensor
