"""What the markers in the user's code call. This loads with the script, so it must not import torch.

Rewritten code reaches these functions as built-ins, so their state is the process's and belongs to no object.
"""

import atexit
import builtins
import sys
import time
from collections import Counter
from collections.abc import Callable, ItemsView
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import get_ident
from typing import Any, TypeVar

import msgspec

from instep.guard import events
from instep.guard.events import LoopOrder, MarkerSite, Muted, SourceFile
from instep.guard.in_rank import markers
from instep.guard.in_rank.journal import RankJournal
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.original_code import registry as original_code

T = TypeVar("T")

_BURST = 1024  # this many events in less than _BURST_SECONDS would cost the job over 3%
_BURST_SECONDS = 0.008
_MOST_ORDERS = 256
_MOST_ITEMS = 4096
_UNORDERED: tuple[type, ...] = (set, frozenset, dict, type({}.keys()), type({}.items()))


@dataclass
class _Module:
    source: SourceFile
    regions: tuple[int, ...]
    namespaces: list[dict[str, Any]] = field(default_factory=list)
    muted: set[int] = field(default_factory=set)

    @cached_property
    def sites(self) -> list[MarkerSite]:
        return msgspec.msgpack.decode(self.source.sites, type=list[MarkerSite])

    def switches(self, on: bool) -> dict[str, bool]:
        return {markers.switch_name(self.source.key, each): on and each not in self.muted for each in self.regions}


_modules: dict[int, _Module] = {}
_other_thread_hits: Counter[int] = Counter()  # markers hit on other threads
_orders: set[int] = set()
_deliberate: set[int] = set()  # loops over lists whose order is not that of a set
_last_burst_check = 0.0
_journal: RankJournal | None = None
_on_failure: OnFailure
_thread = 0
_append: Callable[[int, int], int]

# Set by `connect`, once torch has loaded. No switch is on before that.
_is_tracing: Callable[[], bool] = bool
_sequence_number: Callable[[], int] = int
_in_backward: Callable[[], bool] = bool


_shielded = partial(shielded, on_failure=lambda error, function: _on_failure(error, function))


def install() -> None:
    vars(builtins).update({markers.MARK: mark, markers.BACK: back, markers.ORDER: order})
    atexit.register(_move_switches_to_modules)


def _move_switches_to_modules() -> None:
    """Python resets the built-ins as it ends, and may then still run a `__del__` of the user's."""
    for module in list(_modules.values()):
        while module.namespaces:
            module.namespaces.pop().update(module.switches(False))


def connect(on_failure: OnFailure) -> None:
    from instep.torch_compat import autograd, dynamo

    global _is_tracing, _sequence_number, _in_backward, _on_failure
    _on_failure = on_failure
    _is_tracing, _sequence_number, _in_backward = dynamo.is_tracing, autograd.sequence_number, autograd.in_backward
    for function in (mark, back, order, original_code.on_audit):
        dynamo.never_compile(function)
    dynamo.runs_while_tracing(_note_compile)


def enter(key: int, regions: tuple[int, ...], sites: bytes) -> None:
    """The first statement of a rewritten module."""
    frame = sys._getframe(1)
    module = register(SourceFile(key, frame.f_code.co_filename, sites), regions)
    module.namespaces = [*module.namespaces[-7:], frame.f_globals]
    vars(builtins).update(module.switches(_journal is not None))


def register(source: SourceFile, regions: tuple[int, ...] = ()) -> _Module:
    if source.key not in _modules:
        _modules[source.key] = _Module(source, regions)
        _log(source)
    return _modules[source.key]


def mark(code: int) -> None:
    if _is_tracing():
        _note_compile()
        return
    if original_code.has_swapped:
        original_code.restore()
    if get_ident() == _thread or (_thread and _in_backward()):
        # Each thread numbers its autograd nodes by itself, and on a GPU backward has a thread of its own.
        if not _append(code, events.IN_BACKWARD if _in_backward() else _sequence_number()) & 1023:
            _switch_off_hot_regions()
    elif _thread:
        _note_other_thread(code)


def back(code: int, value: T) -> T:
    mark(code)
    return value


def order(code: int, items: T) -> T:
    if _is_tracing():
        _note_compile()
    elif get_ident() == _thread and (isinstance(items, _UNORDERED) or type(items) is list):
        _note_order(code, items)
    return items


def has_compiled() -> bool:
    return not original_code.on_compile


def loops_around(file: str, line: int) -> list[int]:
    """The ORDER codes of the loops that contain a line."""
    return [
        events.ORDER | events.marker(key, number, events.TAKEN)
        for key, module in list(_modules.items())
        if module.source.file == file
        for number, site in enumerate(module.sites)
        if site.kind == "loop" and site.span[0] <= line <= site.span[1]
    ]


@_shielded
def _note_order(code: int, items: Any) -> None:
    if code in _deliberate or not _journal:
        return
    is_list = type(items) is list
    names: list[Any]
    if not (3 if is_list else 2) <= len(items) <= _MOST_ITEMS:
        names = []
    else:
        names = [pair[0] for pair in items] if isinstance(items, ItemsView) else list(items)
    if not all(type(name) is str for name in names) or (is_list and list(set(names)) != names):
        _deliberate.add(code)
        names = []
    key = events.key(sorted(names), bits=30) << 30 | events.key(names, bits=30) if names else 0
    if names and key not in _orders and len(_orders) < _MOST_ORDERS:
        _orders.add(key)
        _log(LoopOrder(key, [ascii(name[:60]) for name in names[:64]]))
    _append(events.ORDER | code, key)


def _note_compile() -> bool:
    original_code.note_compile()
    return True


@_shielded
def _switch_off_hot_regions() -> None:
    global _last_burst_check
    previous, _last_burst_check = _last_burst_check, time.perf_counter()
    if _last_burst_check - previous > _BURST_SECONDS or not _journal:
        return
    hits = Counter(_journal.ring.own_since(0, _BURST)[::2])
    regions: Counter[tuple[int, int]] = Counter()
    for code, times in hits.items():
        if code <= events.BODY:
            regions[_region_of(code)] += times
    for region, times in regions.items():
        if times >= _BURST // 16:
            _mute(*region)


@_shielded
def _note_other_thread(code: int) -> None:
    _other_thread_hits[code] += 1
    if _other_thread_hits[code] == 10 * _BURST:
        _mute(*_region_of(code))


def _region_of(code: int) -> tuple[int, int]:
    key, site = events.site_of(code)
    return key, _modules[key].sites[site].region


def _mute(key: int, region: int) -> None:
    module = _modules[key]
    if region in module.regions and region not in module.muted:
        _log(Muted(key, region))
        module.muted.add(region)
        vars(builtins).update(module.switches(True))


@_shielded
def _log(entry: events.LogRecord) -> None:
    if _journal:
        _journal.log(entry)


def record_to(opened: RankJournal | None) -> None:
    global _journal, _thread, _append
    _journal, _thread = opened, 0
    if opened:
        original_code.restore()
        _orders.clear()
        for key, module in list(_modules.items()):
            for entry in (module.source, *(Muted(key, region) for region in module.muted)):
                opened.log(entry)
        _append, _thread = opened.ring.append, opened.thread
    for module in list(_modules.values()):
        vars(builtins).update(module.switches(opened is not None))
