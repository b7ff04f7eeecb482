"""What the rewritten code calls. Each method hands back its argument, unless that is a source of nondeterminism."""

import builtins
import datetime
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from enum import Enum
from multiprocessing import pool
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from instep.check.launch.plan import Limits
from instep.check.probes import journal, nondeterminism, position
from instep.check.shorten import rewriting
from instep.check.shorten.intervals import Intervals
from instep.check.shorten.lengths import LengthProbe
from instep.check.shorten.loops import Loops
from instep.check.shorten.pauses import PauseProbe
from instep.check.shorten.trainers import SaveIntervalProbe
from instep.check.unrepeatable.probes import listings
from instep.instrument import source_rewriting, steps
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import modes, sharding

_MOST_ELEMENTS = 1_000_000  # of a set that is put in order
_MOST_POPPED = 1000  # each pop sorts the set
_SHORTEST_INTERVAL = 2  # `count % 2 == 1` asks for parity, and not for the end of an interval


def installed() -> "ScriptHooks":
    return getattr(builtins, rewriting.HOOK)


class _InOrder(set):
    """A set that is iterated in a given order."""

    def __init__(self, elements: list[Any]) -> None:
        super().__init__(elements)
        self._elements = elements

    def __iter__(self) -> Iterator[Any]:
        return iter(self._elements)


class ScriptHooks(Probe):
    """Once it is removed, code that has been rewritten can no longer run."""

    def __init__(self, limits: Limits, fixed_hashes: bool) -> None:
        super().__init__()
        self.loops, self._intervals = Loops(limits), Intervals(limits)
        self.waives_dtypes = False  # the launch runs in another precision than the script insists on
        self._resumable, self._fixed_hashes = limits.resumable, fixed_hashes

    def install(self) -> None:
        setattr(builtins, rewriting.HOOK, self)
        self.keep(Handle(lambda: delattr(builtins, rewriting.HOOK)))
        source_rewriting.add_pass("check", rewriting.rewrite)
        parts: list[Probe] = [self.loops]
        if self._resumable:
            parts += SaveIntervalProbe(self._resumable), PauseProbe()
            parts += [LengthProbe(self._resumable)] if self._resumable.lengths else []
        for part in parts:
            part.install()
            self.keep(part)

    def loop(self, values: Any) -> Any:
        return self.loops.shortened(self.order(values))

    def goes_on(self, condition: Any) -> Any:
        return self.loops.goes_on(sys._getframe(1), condition)

    def remainder(self, count: Any, interval: Any, column: int, is_divisor: bool, wanted: Any = 0) -> Any:
        """`count % interval`, where the script compares that with `wanted`. None stands for `interval - 1`."""
        if type(count) is int and type(interval) is int and self.loops.may_shorten():
            wanted = interval - 1 if wanted is None else wanted
            is_test = wanted == 0 or wanted == interval - 1 >= _SHORTEST_INTERVAL
            if is_test and self._intervals.is_due(sys._getframe(1), count + bool(wanted), interval, column, is_divisor):
                return wanted
        return count % interval

    def dtype_holds(self, condition: Any) -> Any:
        return self.waives_dtypes or condition

    def dtype_fails(self, condition: Any) -> Any:
        return not self.waives_dtypes and condition

    def order(self, values: Any) -> Any:
        if type(values) not in (set, frozenset) or not 1 < len(values) <= _MOST_ELEMENTS:
            return values
        if not self._fixed_hashes and all(map(_has_salted_hash, values)):
            what, name = "strings", repr
        elif all(type(each).__hash__ is object.__hash__ for each in values):
            what, name = "objects", _description
        else:
            return values
        key = nondeterminism.suspect("set", what, position.stack())
        return _InOrder(sorted(values, key=name, reverse=nondeterminism.is_flipped(key)))

    def popped(self, function: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if type(owner) is not set or len(owner) > _MOST_POPPED or (ordered := self.order(owner)) is owner:
            return function

        def pop() -> Any:
            owner.remove(first := next(iter(ordered)))
            return first

        return pop

    def hashed(self, function: Any) -> Any:
        if function is not hash or self._fixed_hashes:
            return function

        def salted(value: Any) -> int:
            if not _has_salted_hash(value):
                return hash(value)
            key = nondeterminism.suspect("hash", "the hash of a string", position.stack())
            return nondeterminism.hashed(key, repr(value))

        return salted

    def empty(self, function: Any) -> Any:
        home = getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__
        is_torchs = isinstance(getattr(function, "__self__", None), torch.Tensor | torch.nn.Module)
        if not is_torchs and home.partition(".")[0] not in ("torch", "numpy"):
            return function
        return lambda *args, **kwargs: _filled(function(*args, **kwargs))

    def legacy(self, function: Any) -> Any:
        """`torch.Tensor(3, 4)` is uninitialised, and `torch.Tensor([3, 4])` is not."""
        if not isinstance(function, type) or function.__module__.partition(".")[0] not in ("torch", "numpy"):
            return function

        def construct(*args: Any, **kwargs: Any) -> Any:
            made = function(*args, **kwargs)
            sized = function is np.ndarray or all(isinstance(each, int | torch.Size) for each in args)
            return _filled(made) if sized and len(args) + len(kwargs) and "buffer" not in kwargs else made

        return construct

    def clock(self, function: Any) -> Any:
        if function not in (time.time, time.time_ns) and getattr(function, "__self__", None) is not datetime.datetime:
            return function
        nondeterminism.suspect("clock", "the clock", position.stack())
        seconds = nondeterminism.sources.variation.clock + self._added_seconds()
        shifts = {time.time: seconds, time.time_ns: int(seconds * 1e9)}
        shift = shifts.get(function, datetime.timedelta(seconds=seconds))
        return lambda *args, **kwargs: function(*args, **kwargs) + shift

    def timer(self, function: Any) -> Any:
        if function not in (time.monotonic, time.perf_counter) or not (seconds := self._added_seconds()):
            return function
        return lambda: function() + seconds

    def _added_seconds(self) -> float:
        return self._resumable.seconds_a_step * steps.finished if self._resumable else 0.0

    def listed(self, function: Any) -> Any:
        return listings.in_fixed_order(function)

    def completed(self, function: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if function is not futures.as_completed and not isinstance(owner, pool.Pool):
            return function
        key = nondeterminism.suspect("completion", f"`{function.__name__}`", position.stack())
        if owner is not None:
            return lambda *args, **kwargs: nondeterminism.in_some_order(key, owner.imap(*args, **kwargs))
        return lambda fs, timeout=None: _when_done(nondeterminism.in_some_order(key, list(fs)))


def _when_done(pending: Iterator[futures.Future]) -> Iterator[futures.Future]:
    for future in pending:
        futures.wait([future])
        yield future


def _has_salted_hash(value: Any) -> bool:
    if isinstance(value, Enum) and isinstance(value, int):
        return False
    if type(value) is tuple:
        plain = all(isinstance(each, int | float) or _has_salted_hash(each) for each in value)
        return plain and any(map(_has_salted_hash, value))
    return isinstance(value, str | bytes | PurePath | Enum)


def _description(value: object, /) -> str:
    """What tells an object from others in every process alike, as its address does not."""
    fields = getattr(value, "__dict__", {}).items()
    plain = {name: each for name, each in fields if isinstance(each, str | int | float)}
    return f"{getattr(value, '__qualname__', type(value).__qualname__)} {plain}"


def _filled(made: Any) -> Any:
    _fill(made)
    return made


@journal.shielded
def _fill(made: Any) -> None:
    key = nondeterminism.suspect("empty", "uninitialised memory", position.stack())
    varied = nondeterminism.sources.variation.varies(key)
    if isinstance(made, np.ndarray) and made.dtype.kind in "biuf" and made.flags.owndata:
        made.fill((0.25 if made.dtype.kind == "f" else 1) if varied else 0)
    tensors = [*made.parameters(), *made.buffers()] if isinstance(made, torch.nn.Module) else [made]
    with torch.no_grad(), modes.without_overrides():
        for tensor in map(sharding.local_part, tensors):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                tensor.data.fill_((0.25 if tensor.is_floating_point() else 1) if varied else 0)
