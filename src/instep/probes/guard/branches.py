"""What the markers in the user's code call. This loads with the script, so it must not import torch."""

import sys
import time
from collections import Counter
from collections.abc import Callable, ItemsView
from dataclasses import dataclass, field
from functools import cached_property
from threading import get_ident
from typing import Any, TypeVar

import msgspec

from instep.probes.guard import journal, markers
from instep.records import trace
from instep.records.trace import Muted, Order, Site, Source

T = TypeVar("T")

_BURST = 1024  # this many events in less than _BURST_SECONDS would cost the job over 3%
_BURST_SECONDS = 0.008
_MOST_ORDERS = 256
_MOST_ITEMS = 4096
_UNORDERED: tuple[type, ...] = (set, frozenset, dict, type({}.keys()), type({}.items()))


@dataclass
class _Module:
    source: Source
    regions: tuple[int, ...]
    namespaces: list[dict[str, Any]] = field(default_factory=list)
    muted: set[int] = field(default_factory=set)
    pinned: set[int] = field(default_factory=set)  # compiled code has read the switch, and a change would recompile

    @cached_property
    def sites(self) -> list[Site]:
        return msgspec.msgpack.decode(self.source.sites, type=list[Site])

    def set_switches(self, on: bool) -> None:
        for namespace in self.namespaces:
            namespace.update({markers.switch_name(each): on and each not in self.muted for each in self.regions})


_modules: dict[int, _Module] = {}
_strays: Counter[int] = Counter()  # markers hit on other threads
_orders: set[int] = set()
_deliberate: set[int] = set()  # loops over lists whose order is not that of a set
_last_audit = 0.0
_thread = 0
_append: Callable[[int, int], int]

# Set by `connect`, once torch has loaded. No switch is on before that.
_is_tracing: Callable[[], bool] = bool
_sequence_number: Callable[[], int] = int
_in_backward: Callable[[], bool] = bool
on_compile: list[Callable[[], None]] = []


def connect() -> None:
    from instep.torch_internals import autograd, dynamo

    global _is_tracing, _sequence_number, _in_backward
    _is_tracing, _sequence_number, _in_backward = dynamo.is_tracing, autograd.sequence_number, autograd.in_backward
    for function in (mark, back, order):
        dynamo.never_compile(function)
    dynamo.runs_while_tracing(_pin)
    journal.on_change.append(_on_journal)


def enter(key: int, regions: tuple[int, ...], sites: bytes) -> None:
    """The first statement of a rewritten module."""
    frame = sys._getframe(1)
    frame.f_globals.update({markers.MARK: mark, markers.BACK: back, markers.ORDER: order})
    module = register(Source(key, frame.f_code.co_filename, sites), regions)
    module.namespaces = [*module.namespaces[-7:], frame.f_globals]
    module.set_switches(journal.current is not None)


def register(source: Source, regions: tuple[int, ...] = ()) -> _Module:
    if source.key not in _modules:
        _modules[source.key] = _Module(source, regions)
        _log(source)
    return _modules[source.key]


def mark(code: int) -> None:
    if _is_tracing():
        _pin(code)
    elif get_ident() == _thread or (_thread and _in_backward()):
        if not _append(code, _sequence_number()) & 1023:
            _audit()
    elif _thread:
        _stray(code)


def back(code: int, value: T) -> T:
    mark(code)
    return value


def order(code: int, items: T) -> T:
    if _is_tracing():
        _pin(code)
    elif get_ident() == _thread and (isinstance(items, _UNORDERED) or type(items) is list):
        _note_order(code, items)
    return items


def has_compiled() -> bool:
    return not on_compile


def loops_around(file: str, line: int) -> list[int]:
    """The ORDER codes of the loops that contain a line."""
    return [
        trace.ORDER | trace.marker(key, number, trace.TAKEN)
        for key, module in list(_modules.items())
        if module.source.file == file
        for number, site in enumerate(module.sites)
        if site.kind == "loop" and site.span[0] <= line <= site.span[1]
    ]


@journal.shielded
def _note_order(code: int, items: Any) -> None:
    if code in _deliberate or not journal.current:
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
    key = trace.key(sorted(names), bits=30) << 30 | trace.key(names, bits=30) if names else 0
    if names and key not in _orders and len(_orders) < _MOST_ORDERS:
        _orders.add(key)
        _log(Order(key, [ascii(name[:60]) for name in names[:64]]))
    _append(trace.ORDER | code, key)


def _pin(code: int) -> bool:
    key, site = trace.site_of(code)
    if module := _modules.get(key):
        module.pinned.add(module.sites[site].region)
    while on_compile:
        on_compile.pop()()
    return True


@journal.shielded
def _audit() -> None:
    global _last_audit
    previous, _last_audit = _last_audit, time.perf_counter()
    if _last_audit - previous > _BURST_SECONDS or not journal.current:
        return
    ring = journal.current.ring
    hits = Counter(ring.read(ring.count - _BURST, ring.count)[1][::2])
    regions: Counter[tuple[int, int]] = Counter()
    for code, times in hits.items():
        if code <= trace.BODY:
            regions[_region_of(code)] += times
    for region, times in regions.items():
        if times >= _BURST // 16:
            _mute(*region)


@journal.shielded
def _stray(code: int) -> None:
    _strays[code] += 1
    if _strays[code] == 10 * _BURST:
        _mute(*_region_of(code))


def _region_of(code: int) -> tuple[int, int]:
    key, site = trace.site_of(code)
    return key, _modules[key].sites[site].region


def _mute(key: int, region: int) -> None:
    module = _modules[key]
    if region not in module.pinned | module.muted:
        _log(Muted(key, region))
        module.muted.add(region)
        module.set_switches(True)


@journal.shielded
def _log(entry: trace.Entry) -> None:
    if journal.current:
        journal.current.log(entry)


def _on_journal(opened: journal.Journal | None) -> None:
    global _thread, _append
    _thread = 0
    if opened:
        _orders.clear()
        for key, module in list(_modules.items()):
            for entry in (module.source, *(Muted(key, region) for region in module.muted)):
                opened.log(entry)
        _append, _thread = opened.ring.append, opened.thread
    for module in list(_modules.values()):
        if opened or not module.pinned:
            module.set_switches(opened is not None)
