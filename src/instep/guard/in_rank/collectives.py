"""Records each collective before it is issued."""

import sys
import threading
from functools import cache, partial
from types import FrameType
from typing import Any

import torch

from instep.guard import events
from instep.guard.events import HOST, THREAD, Collective
from instep.guard.in_rank.backward import BackwardRecorder
from instep.guard.in_rank.calls import Arguments, CallDescriber, is_python_api
from instep.guard.in_rank.channels import MOST_PAIRS, ChannelCounter, Channels
from instep.guard.in_rank.journal import RankJournal
from instep.guard.in_rank.waits import Issued, WaitRecorder
from instep.instrument.journal import OnFailure, shielded
from instep.torch_compat import autograd, c10d

_MISMATCH_SECONDS = 3.0
_BARRIERS = {"barrier", "monitored_barrier"}
_SIZELESS = {"all_to_all", *_BARRIERS}  # sizes may differ between members, or mean nothing
_DROPPED_IF_EMPTY = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"}  # by NCCL
_CPU = torch.device("cpu")


class Collectives:
    """Those of one job."""

    def __init__(self, journal: RankJournal, backward: BackwardRecorder, on_failure: OnFailure) -> None:
        self.channels, self.calls = Channels(journal), CallDescriber(journal, backward)
        self.waits = WaitRecorder(journal, on_failure)
        self.is_estimating = False
        self._journal = journal
        self._hold = shielded(self.waits.hold, on_failure)

    def note_setup(self, op: str, counter: ChannelCounter) -> None:
        """Making a group is a wait for its members, on the backends that connect at once."""
        self._issue(counter, self.calls.describe(counter.channel, Arguments(op), sys._getframe(1), _node()), 0)

    def note(self, operator: c10d.Operator, args: tuple[Any, ...], caller: FrameType | None) -> Any:
        waits, op = self.waits, operator.name
        waits.latest_work = None
        tensors = [] if operator.payload is None else _flat(args[operator.payload])
        device = tensors[0].device if tensors else _CPU
        counter = self.channels.of_call(operator, args, _type_of(device))
        if not counter or self.is_estimating or (channel := counter.channel).family in self.channels.unchecked:
            return None
        if reason := self._why_uncountable(operator, tensors):
            return self.channels.uncheck(channel.family, reason)
        size = (
            0
            if op in _SIZELESS
            else tensors[0].numel()
            if len(tensors) == 1
            else sum([each.numel() for each in tensors])
        )
        if not size and not channel.blocks_host and op in _DROPPED_IF_EMPTY:
            return None
        # A monitored barrier counts as no wait, since it ends by a timeout of its own.
        flag = operator.asynchronous
        synchronous = flag is not None and flag < len(args) and not args[flag] and waits.coalesced is None
        node = _node()
        if node is None and threading.get_ident() != self._journal.thread:
            lane = THREAD
        else:
            lane = HOST if channel.blocks_host else events.stream_lane(c10d.current_stream(device))
        arguments = Arguments(
            op,
            tensors[0].dtype if tensors and op not in _BARRIERS else None,
            None if operator.root is None or channel.pair else channel.members[args[operator.root]],
            None if operator.reduce is None else c10d.reduce_op(args[operator.reduce], caller, node),
            synchronous,
            lane,
        )
        call = self.calls.describe(channel, arguments, caller, node)
        body = self._issue(counter, call, size)
        if call.origin == "bucket":
            waits.await_at_end_of_backward(channel.key, body)
        elif waits.coalesced is not None and not channel.blocks_host:
            waits.coalesced.append(Issued(call, body, device))
        elif not synchronous and is_python_api(caller):
            return partial(self._hold, Issued(call, body, device))
        return None

    def _why_uncountable(self, operator: c10d.Operator, tensors: list[torch.Tensor]) -> str | None:
        if operator.name == "recv_any":
            return "sends and receives of a group in which a rank receives from any source"
        if operator.payload is None:
            return f"a group that uses `{operator.name}`, which this instep does not know"
        if tensors and c10d.is_capturing(tensors[0]):
            return "a group whose collectives are replayed from a CUDA graph"
        if operator.tag is not None and self.channels.has_too_many_pairs:
            return f"sends and receives with more than {MOST_PAIRS} different peers and tags"
        return None

    def _issue(self, counter: ChannelCounter, call: Collective, size: int) -> int:
        opened, index = self._journal, counter.issued
        counter.issued = index + 1
        body = call.number << events.INDEX_BITS | index
        opened.ring.append(events.ISSUE | body, size)
        # Gloo aborts the process when sizes differ, which would leave the user with no explanation.
        agrees = call.channel.pair or opened.gate.agrees(call.channel.key ^ opened.job, index, call.signature | size)
        if not agrees or opened.gate.closed:
            opened.wait_for_watcher(_MISMATCH_SECONDS)
        return body


def _node() -> str | None:
    return None if autograd.backward_id() == -1 else autograd.running_node()


@cache
def _type_of(device: torch.device) -> str:
    """Torch formats the name anew each time."""
    return device.type


def _flat(payload: Any) -> list[torch.Tensor]:
    if not isinstance(payload, list):
        return [payload]
    return [tensor for inner in payload for tensor in inner] if payload and isinstance(payload[0], list) else payload
