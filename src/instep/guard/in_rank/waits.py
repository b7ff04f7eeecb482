"""Records each wait for an asynchronous call. A call is known by the body of its ISSUE code."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep.guard import events
from instep.guard.events import Collective
from instep.guard.in_rank.journal import RankJournal
from instep.instrument.journal import OnFailure, shielded
from instep.torch_compat import autograd, c10d

_KEPT_SENDS = 256  # a host is at most about this many waits ahead of its device


class Issued(NamedTuple):
    call: Collective
    body: int
    device: torch.device


class _Send(NamedTuple):
    """Events on either side of a stream's wait for some sends to one peer."""

    entries: list[tuple[int, int]]  # each one's channel and index
    reached: torch.Event
    passed: torch.Event


class WaitRecorder:
    def __init__(self, journal: RankJournal, on_failure: OnFailure) -> None:
        # While Python holds a Work, torch hands the user that same object, which lets `wait` be traced to its call.
        self.latest_work: dist.Work | None = None
        self.coalesced: list[Issued] | None = None  # NCCL gives one Work for all calls since `_start_coalescing`
        self._journal = journal
        self._works: weakref.WeakKeyDictionary[dist.Work, list[Issued]] = weakref.WeakKeyDictionary()
        self._buckets: dict[int, int] = {}  # by channel, the last of this backward pass
        self._buckets_of = -1
        self._sends: deque[_Send] = deque(maxlen=_KEPT_SENDS)
        self._on_end_of_backward = shielded(self._await_buckets, on_failure)

    def hold(self, issued: Issued, boxed: Any) -> None:
        if boxed is not None and (work := c10d.unbox_work(boxed)) is not None:
            self.latest_work = work
            self._works[work] = [issued]

    def end_coalescing(self, work: dist.Work | None) -> None:
        calls, self.coalesced = self.coalesced, None
        if work is not None and calls:
            self._works[work] = calls

    def before_wait(self, work: dist.Work, has_timeout: bool) -> Callable[[Any], None] | None:
        """A wait with a timeout of its own is one that the script expects to end."""
        calls = self._works.pop(work, None)
        if work is self.latest_work:
            self.latest_work = None
        if not calls or has_timeout or (threading.get_ident() != self._journal.thread and not autograd.in_backward()):
            return None
        for issued in calls:
            self._journal.ring.append(events.WAIT | issued.body, c10d.waiting_stream())
        channel = calls[0].call.channel
        if channel.blocks_host or not all(each.call.op == "send" and each.call.channel == channel for each in calls):
            return None
        # Behind another call that is still open, a send may be late without being stuck.
        if len(self._works):
            return None
        reached = _record_event(calls[0].device)
        return lambda result: self._after_wait(calls, reached)

    def _after_wait(self, calls: list[Issued], reached: torch.Event) -> None:
        entries = [(each.call.channel.key, each.body & events.INDEX) for each in calls]
        self._sends.append(_Send(entries, reached, _record_event(calls[0].device)))

    def unfinished_sends(self) -> list[tuple[int, int]]:
        """The sends that a stream stands in now. NCCL buffers small ones, and does not say where the limit lies."""
        return next(
            (each.entries for each in list(self._sends) if each.reached.query() and not each.passed.query()), []
        )

    def await_at_end_of_backward(self, channel: int, body: int) -> None:
        if self._buckets_of != autograd.backward_id():
            self._buckets_of, self._buckets = autograd.backward_id(), {}
            autograd.at_end_of_backward(self._on_end_of_backward)
        self._buckets[channel] = body

    def _await_buckets(self) -> None:
        for body in self._buckets.values():
            self._journal.ring.append(events.WAIT | body, c10d.waiting_stream())


def _record_event(device: torch.device) -> torch.Event:
    return torch.accelerator.current_stream(device).record_event()
