"""The sequences of calls on which ranks must agree, and how far this rank has come in each."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from instep.guard import events
from instep.guard.events import Channel, Unchecked
from instep.guard.in_rank.journal import RankJournal
from instep.torch_compat import c10d

MOST_PAIRS = 4096  # a script that tags each message with its step would otherwise fill the memory


@dataclass(slots=True)
class ChannelCounter:
    channel: Channel
    issued: int = 0


class Channels:
    def __init__(self, journal: RankJournal) -> None:
        self.unchecked: set[int] = set()  # families
        self._journal = journal
        self._groups: dict[str, dict[str, ChannelCounter | None]] = {}  # by group name and kind of device
        self._pairs: dict[tuple[Any, ...], ChannelCounter] = {}
        self._made: dict[str, int] = {}  # how many groups have had each name
        world = tuple(range(journal.joined.world))
        self.splits = _setup_counter(events.key("split"), world)

    @property
    def has_too_many_pairs(self) -> bool:
        return len(self._pairs) > MOST_PAIRS

    def position(self, group_name: str) -> int:
        """How many collectives this rank has issued on a group: a clock that its members share."""
        issued = 0
        for counter in list(self._groups.get(group_name, {}).values()):
            issued += counter.issued if counter else 0
        return issued

    def new_group(self, name: str, members: tuple[int, ...]) -> ChannelCounter:
        """Forget any earlier group of this name. Returns the channel on which the members meet."""
        self._groups.pop(name, None)
        self._pairs = {key: counter for key, counter in self._pairs.items() if key[0] != name}
        self._made[name] = self._made.get(name, 0) + 1
        return _setup_counter(events.key("setup", name, members, self._made[name]), members)

    def uncheck(self, family: int, reason: str) -> None:
        if family not in self.unchecked:
            self.unchecked.add(family)
            self._journal.log(Unchecked(family, reason))

    def of_call(self, operator: c10d.Operator, args: tuple[Any, ...], device_type: str) -> ChannelCounter | None:
        """A group has a backend for each kind of device, and each keeps an order of its own."""
        group = c10d.unbox_group(args[operator.group])
        name = group.group_name
        by_device = self._groups.get(name) or self._groups.setdefault(name, {})
        if device_type not in by_device:
            by_device[device_type] = self._of_group(group, device_type)
        whole = by_device[device_type]
        if operator.tag is None or not whole:
            return whole
        family, members, blocks_host = whole.channel.key ^ 1, whole.channel.members, whole.channel.blocks_host
        if operator.root is None or family in self.unchecked:
            return ChannelCounter(Channel.of(family, family, (), pair=True, blocks_host=True))
        ends = members[group.rank()], members[args[operator.root]]
        ends = ends if operator.name == "send" else ends[::-1]
        pair = name, device_type, ends, args[operator.tag] if blocks_host else 0  # NCCL ignores tags
        if pair not in self._pairs and ends[0] != ends[1]:
            identity = events.key(family, pair[2:])
            self._pairs[pair] = ChannelCounter(Channel.of(identity, family, ends, pair=True, blocks_host=blocks_host))
        return self._pairs.get(pair)

    def _of_group(self, group: dist.ProcessGroup, device_type: str) -> ChannelCounter | None:
        members = c10d.members(group)
        if members is None:
            self.uncheck(0, "a process group that was not made through torch.distributed")
            return None
        backend = c10d.backend_name(group, device_type)
        if len(members) == 1 or not backend or backend in c10d.PRETEND_BACKENDS:
            return None
        generation = self._made.get(group.group_name)
        identity = events.key(members, backend, (group.group_name, generation) if generation else c10d.ordinal(group))
        # Gloo serves the CPU and CUDA in one order.
        twins = (each for each in list(self._groups[group.group_name].values()) if each)
        channel = Channel.of(identity, identity, members, pair=False, blocks_host=backend in c10d.HOST_BLOCKING)
        return next((each for each in twins if each.channel.key == identity), ChannelCounter(channel))


def _setup_counter(identity: int, members: tuple[int, ...]) -> ChannelCounter:
    return ChannelCounter(Channel.of(identity, identity, members, pair=False, blocks_host=True))
