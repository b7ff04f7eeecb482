"""Waiting for the other ranks before a collective, which one rank alone could only leave by the group's timeout.

The ranks meet in the store. One that stands still tells there how many collectives it has issued. If that is more than
a waiting rank has, it has passed the place where that one waits, and will not come. Being slow proves nothing.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist

from instep.library import ranks
from instep.torch_compat import training as internals

_ARRIVED, _STILL = "instep arrived", "instep stands still"
_LOOK_SECONDS = 1.0  # between a rank's looks at its own count; it tells the store only of one that has not moved
_PATIENCE_SECONDS = 20  # then the collective takes over the wait, since it notices a rank that has ended


@dataclass
class _Meetings:
    at_last: int  # the count of collectives at the latest meeting
    number: int = 0
    is_waiting: bool = False
    seen: int | None = None  # at the latest look
    told: int | None = None


_users: "weakref.WeakSet[Any]" = weakref.WeakSet()  # each has a `group`
_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Meetings]" = weakref.WeakKeyDictionary()


def expect(user: Any) -> None:
    """From now on another rank may wait for this one on `user.group`."""
    if ranks.world_size() > 1:
        _users.add(user)
        _start_telling(os.getpid())
        if ranks.joined():
            _meetings(user.group or dist.group.WORLD)


def absent_rank(group: ranks.Group) -> int | None:
    """Wait for the group's other ranks. Gives one that has gone on to a later collective, if there is one."""
    own: Any = group or dist.group.WORLD
    if not (meetings := _meetings(own)):
        return None
    count, since_last = internals.collectives_issued(own), meetings.at_last
    meetings.number, meetings.at_last, meetings.is_waiting = meetings.number + 1, count, True
    try:
        store, start = own.get_group_store(), time.monotonic()
        arrived = store.add(_ARRIVED, 1)
        while arrived < meetings.number * own.size() and (waited := time.monotonic() - start) < _PATIENCE_SECONDS:
            if waited > _LOOK_SECONDS and store.check([_STILL]):
                rank, number, total, recent = map(int, store.get(_STILL).split())
                # Gloo also counts sends, and ranks may have made their samplers on either side of a barrier.
                if number < meetings.number and total > count and recent > count - since_last:
                    store.add(_ARRIVED, -1)
                    meetings.number, meetings.at_last = meetings.number - 1, since_last
                    return rank
            time.sleep(waited / 10)
            arrived = store.add(_ARRIVED, 0)
    except RuntimeError:  # a store that has gone, which the collective will tell
        pass
    finally:
        meetings.is_waiting = False
    return None


def _meetings(group: Any) -> _Meetings | None:
    """None for a backend that does not count its collectives."""
    if group not in _groups and (count := internals.collectives_issued(group)) >= 0:
        _groups[group] = _Meetings(count)
    return _groups.get(group)


@cache
def _start_telling(process: int) -> None:
    def look() -> None:
        while not stop.wait(_LOOK_SECONDS):
            with suppress(Exception):  # the script may end its groups at any time
                list(map(_tell, {each.group or dist.group.WORLD for each in list(_users)} if ranks.joined() else ()))

    def end() -> None:
        stop.set()
        if os.getpid() == process:
            thread.join(_LOOK_SECONDS)

    stop, thread = threading.Event(), threading.Thread(target=look, name="instep.distribute", daemon=True)
    thread.start()
    atexit.register(end)


def _tell(group: Any) -> None:
    if not (meetings := _meetings(group)) or meetings.is_waiting:
        return
    number, before, count = meetings.number, meetings.seen, internals.collectives_issued(group)
    meetings.seen, main = count, sys._current_frames()[threading.main_thread().ident or 0]
    # With NCCL the host waits wherever it next reads a value.
    is_blocked = "nccl" in dist.get_backend_config(group) or internals.waits_for_collective(main)
    if before == count != meetings.told and is_blocked and number == meetings.number:
        group.get_group_store().set(_STILL, f"{ranks.rank()} {number} {count} {count - meetings.at_last}")
        meetings.told = count
