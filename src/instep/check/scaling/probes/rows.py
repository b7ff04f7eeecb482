"""Records and replays the batches of a script without a DataLoader, at the calls in which they first become tensors.

Those are a choice of rows from a larger tensor, a conversion from numpy or Python, a stack, or a copy to the device.
What is computed from such a tensor is left to the script, but for the rows that it makes of a flat window of tokens.
Data that was split into batches before the optimizer was made counts too, once the model is given one of those.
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
from instep.check.scaling.probes import joining, sites
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.gradients import GradientProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.check.scaling.probes.recorded_values import MOST_ELEMENTS, same
from instep.instrument import fake_device, user_code
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of, fill
from instep.torch_compat import modes

_CHOICES = {"__getitem__", "index_select", "narrow", "take"}
_PIECES = {"split", "chunk", "tensor_split"}
_RESHAPES = {"view", "reshape", "unflatten"}
_CONVERSIONS = {"tensor", "as_tensor", "asarray", "to", "cuda", "cat"}
_MOST_CALLS = 8  # between two backward passes; a line with more handles single samples

Storages = weakref.WeakSet[torch.UntypedStorage]


class _RowMode(TorchFunctionMode):
    def __init__(self, replay: "RowReplay") -> None:
        super().__init__()
        self._replay = replay

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._replay.is_fetching():
            return self._replay.call(function, args, kwargs or {})
        result = function(*args, **(kwargs or {}))
        return self._replay.split_early(result) if getattr(function, "__name__", "") in _PIECES else result


class RowReplay(ScalingProbe):
    def __init__(self, context: ProbeContext, models: ModelLabels, gradients: GradientProbe) -> None:
        super().__init__(context)
        self._models, self._gradients = models, gradients
        self._derived = Storages()
        self._unjoined = Storages()  # the reference's own, for want of a join
        self._from_gradients = Storages()  # never a batch
        self._counts: Counter[str] = Counter()
        self._recent: Counter[tuple[str, int]] = Counter()
        self._early: list[tuple[str, tuple[torch.Tensor, ...]]] = []  # by site, splits that are not yet recorded
        self._is_shared = cache(self._find_shared)

    def install(self) -> None:
        self.enter(_RowMode(self))
        self.wrap(torch, "from_numpy", self._from_numpy)
        self.keep(position.listen(forward=self._forward, after_backward=self._finished_backward))

    def is_fetching(self) -> bool:
        busy = position.thread.depth or position.process.in_backward or position.is_loading()
        return self._models.has_optimizer and not busy and torch.is_grad_enabled()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "pad_sequence" and all(map(_is_data, args[0])):
            args = (self._batch(name, list(args[0])), *args[1:])  # padded batches could not be joined
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor | tuple):
            return result
        inputs = [
            each for each in map(fake_device.storage_of, fake_device.tensors_in(args, kwargs)) if each is not None
        ]
        if any(each in self._from_gradients for each in inputs):
            _mark(result, self._from_gradients)
            return result
        is_derived, is_unjoined = (any(each in marked for each in inputs) for marked in (self._derived, self._unjoined))
        if _may_be_batch(name, args, result, is_derived):
            return self._batch(name, result)
        if is_derived and name in _RESHAPES and _is_data(result) and args[0].ndim == 1 < result.ndim:
            return self._batch(name, result, replays=is_unjoined)
        for marked in [self._derived] * is_derived + [self._unjoined] * is_unjoined:
            _mark(result, marked)
        return result

    def split_early(self, pieces: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        is_early = not (self._models.has_optimizer or position.thread.depth or sites.is_in_wrapper())
        if not (is_early and (frames := self.context.sites.user_frames()[:1]) and all(map(_is_data, pieces))):
            return pieces
        site = sites.name("early split", frames)
        if self.config.role == "record":
            self._early.append((site, pieces))
        elif recorded := self.recorded.first(0, site):
            return self._exchange(site, pieces, len(recorded.read()[0]) in self.recorded.batch_sizes) or pieces
        return pieces

    @shielded
    def _forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if self._early and self._models.has_optimizer and torch.is_grad_enabled():
            early, self._early, given = self._early, [], {*map(id, fake_device.tensors_in(args, kwargs))}
            counts = {len(pieces) for _, pieces in early if not given.isdisjoint(map(id, pieces))}
            for site, pieces in early:  # the targets are split into as many pieces as the inputs
                if len(pieces) in counts:
                    self._exchange(site, pieces, False)

    @shielded
    def _finished_backward(self) -> None:
        _mark(self._gradients.held(), self._from_gradients)

    def _from_numpy(self, original: Callable[..., torch.Tensor], array: np.ndarray) -> torch.Tensor:
        result = original(array)
        is_ours = user_code.is_own_file(sys._getframe(2).f_code.co_filename)  # the frame that called the wrapper
        return self._batch("from_numpy", result) if not is_ours and self.is_fetching() and _is_data(result) else result

    def _batch(self, name: str, result: Any, replays: bool = True) -> Any:
        """The result is a batch, a tuple of pieces of one, or a list of its samples."""
        if sites.is_in_wrapper():
            return result
        if frames := self.context.sites.user_frames()[:1]:
            replacement = self._exchange(sites.name(name, frames), result, replays)
            result = result if replacement is None else replacement
        _mark(result, self._derived)
        return result

    @shielded
    def _exchange(self, site: str, result: Any, replays: bool) -> Any:
        self._recent[site, position.process.backwards] += 1
        count, self._counts[site] = self._counts[site], self._counts[site] + 1
        is_several, micro_batches = isinstance(result, tuple | list), self.config.micro_batches
        like = result[0] if is_several else result
        if self.config.role == "record":
            if self._recent[site, position.process.backwards] == _MOST_CALLS + 1:
                self.context.writer.store(f"often {site}", None)
            elif self._recent[site, position.process.backwards] <= _MOST_CALLS:
                self.context.writer.store(site, [*map(array_of, result)] if is_several else array_of(result))
            return None
        if not replays or any(self.recorded.first(rank, f"often {site}") for rank in range(self.recorded.world)):
            return None
        is_whole = self._is_whole(site, count, result)
        everyone = self._read(site, count if is_whole else count // micro_batches)
        if not everyone or self._is_shared(site):
            return None  # the script's own value is then right on any number of ranks
        if not self.config.reference:
            value = everyone[self.context.ranks_of(0)[0]]
        elif isinstance(result, tuple):
            value = self._pieces(everyone, tuple(like.shape))
        else:
            wanted = range(micro_batches) if is_whole else [count]
            parts = [everyone[rank] for each in wanted for rank in self.context.ranks_of(each)]
            value = self._samples(parts, len(result)) if is_several else self._joined(parts, tuple(like.shape))
        if value is None:
            return _mark(result, self._unjoined)
        return type(result)(_like(like, each) for each in value) if is_several else _like(like, value)

    def _find_shared(self, site: str) -> bool:
        """In every call: the labels of one small batch may be equal on all ranks by chance."""
        calls = (self._read(site, count) for count in range(len(self.recorded.entries(0, site)[0])))
        return all(same(everyone[0], each) for everyone in calls for each in everyone[1:])

    def _read(self, site: str, count: int) -> list[Any]:
        """What each rank got from this call; nothing unless all made it."""
        series = [self.recorded.entries(rank, site).get(0, []) for rank in range(self.recorded.world)]
        return [each[count].read() for each in series] if all(count < len(each) for each in series) else []

    def _is_whole(self, site: str, count: int, result: Any) -> bool:
        """Whether a reference that accumulates the ranks' batches wants all of them at once here."""
        if self.config.micro_batches == 1 or isinstance(result, tuple):
            return True
        return joining.batch_axis(joining.shape_of(result), self._read(site, count)) is not None

    def _samples(self, parts: list[list[np.ndarray]], own: int) -> list[np.ndarray]:
        joined = self.context.join(parts, 0)
        self._note_sizes(len(parts[0]), own, len(joined))
        return joined

    def _pieces(self, everyone: list[list[np.ndarray]], shape: tuple[int, ...]) -> list[np.ndarray] | None:
        columns = list(zip(*everyone, strict=False))
        if any(joining.is_ragged(column, 0) for column in columns):
            return None
        groups = [self.context.ranks_of(each) for each in range(self.config.micro_batches)]
        self._joined([everyone[rank][0] for rank in groups[0]], shape)  # for what it notes
        return [self.context.join([column[rank] for rank in group], 0) for column in columns for group in groups]

    def _joined(self, parts: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray | None:
        if len(parts) == 1:
            return parts[0]
        axis = joining.batch_axis(shape, parts)
        if axis is not None and not joining.is_ragged(parts, axis):
            return self.context.join(parts, axis)
        is_batch = parts[0].shape[0] in self.recorded.batch_sizes and (parts[0].ndim > 1 or len(parts[0]) > 1)
        if is_batch and not joining.is_ragged(parts, 0) and parts[0].shape[1:] == shape[1:]:
            what = "these batches were concatenated along their first dimension"
            self.journal.once(events.AssumedJoin(position.place(), what))
            self._note_sizes(len(parts[0]), shape[0], sum(map(len, parts)))
            return self.context.join(parts, 0)
        return None

    def _note_sizes(self, rank: int, own: int, joined: int) -> None:
        self.context.note_sizes(events.BatchSizes(rank, own, joined, position.place()))


def _is_data(value: Any) -> TypeGuard[torch.Tensor]:
    if type(value) is not torch.Tensor:
        return False
    with modes.without_modes():
        plain = value.layout == torch.strided and not (value.requires_grad or value.is_meta or value.is_nested)
        return plain and value.ndim > 0 and value.numel() <= MOST_ELEMENTS


def _may_be_batch(name: str, args: Any, result: Any, is_derived: bool) -> bool:
    if name in _PIECES:
        return all(map(_is_data, result))
    if name == "__getitem__":
        index = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        if is_derived and (index is None or index is Ellipsis or (type(index) is slice and index == slice(None))):
            return False
    return (name in _CHOICES or name == "stack" or (name in _CONVERSIONS and not is_derived)) and _is_data(result)


def _mark(result: Any, marked: Storages) -> None:
    for tensor in fake_device.tensors_in([result], {}):
        if (storage := fake_device.storage_of(tensor)) is not None:
            marked.add(storage)


def _like(model: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    tensor = model.new_empty(array.shape)
    fill(tensor, array)
    return tensor
