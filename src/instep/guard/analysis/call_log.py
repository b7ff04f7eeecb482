"""Compares the members of each channel, call by call."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from instep.guard.events import SIZE, Channel
from instep.guard.messages import CallRun

_KEPT = 1 << 16  # calls by which one member may lead another and still be compared with it
_MOST_SITE_MISMATCHES = 64


@dataclass
class ChannelLog:
    """One channel: the first word seen at each index, and how far each member has come."""

    channel: Channel
    base: int = 0
    compared: int = 0  # calls that two members or more have made
    signatures: array = field(default_factory=lambda: array("q"))
    labels: array = field(default_factory=lambda: array("q"))
    first_ranks: array = field(default_factory=lambda: array("q"))
    counts: dict[int, int] = field(default_factory=dict)
    mismatches: dict[int, tuple[int, int]] = field(
        default_factory=dict
    )  # by rank: its first index that differs, its word

    @property
    def first_mismatch(self) -> int:
        return min(index for index, _ in self.mismatches.values())

    def sides(self) -> list[list[int]]:
        """The ranks that have issued the first mismatched call, grouped by what they issued; smallest group first."""
        index, sides = self.first_mismatch, dict[int | None, list[int]]()
        for rank in sorted(rank for rank, count in self.counts.items() if count > index):
            at, word = self.mismatches.get(rank, (None, None))
            sides.setdefault(word if at == index else None, []).append(rank)
        return sorted(sides.values(), key=len)


@dataclass(frozen=True)
class CallSiteMismatch:
    """Two ranks made the same call, but from other lines or in another iteration of a loop over a set."""

    channel: int
    index: int
    ranks: tuple[int, int]


class CallLog:
    def __init__(self) -> None:
        self.logs: dict[int, ChannelLog] = {}
        self.mismatched: dict[int, ChannelLog] = {}
        self.site_mismatches: list[CallSiteMismatch] = []
        self.unchecked: dict[int, str] = {}
        self._mismatched_sites: set[frozenset[int]] = set()

    @property
    def compared(self) -> int:
        return sum(log.compared for log in self.logs.values())

    def open(self, channel: Channel) -> None:
        if channel.key not in self.logs:
            self.logs[channel.key] = ChannelLog(channel)

    def with_mismatches(self) -> Iterator[ChannelLog]:
        return (log for log in self.mismatched.values() if log.channel.family not in self.unchecked)

    def has_issued(self, rank: int, channel: int, index: int) -> bool:
        """In a channel that cannot be counted, any call may have been."""
        log = self.logs[channel]
        return log.counts.get(rank, 0) > index or log.channel.family in self.unchecked

    def add(self, rank: int, channel: int, run: CallRun) -> None:
        log, signatures, labels = self.logs[channel], array("q", run.signatures), array("q", run.labels)
        log.counts[rank] = run.start + len(signatures)
        if run.start > log.base + len(log.signatures):
            _forget(log, run.start - log.base)
        skip = max(log.base - run.start, 0)
        at, signatures, labels = run.start + skip - log.base, signatures[skip:], labels[skip:]
        known = min(len(log.signatures) - at, len(signatures))
        log.compared = max(log.compared, log.base + at + known if known > 0 else 0)
        if log.signatures[at : at + known] != signatures[:known] and rank not in log.mismatches:
            self._find_mismatch(log, rank, at, signatures[:known])
        if log.labels[at : at + known] != labels[:known]:
            self._find_site_mismatches(log, rank, at, labels[:known])
        log.signatures += signatures[known:]
        log.labels += labels[known:]
        log.first_ranks += array("q", [rank]) * (len(signatures) - known)
        if len(log.signatures) > 2 * _KEPT:
            _forget(log, len(log.signatures) - _KEPT)

    def _find_mismatch(self, log: ChannelLog, rank: int, start: int, signatures: array) -> None:
        for at, word in enumerate(signatures, start):
            if not _fits(log.channel, rank, word, log.signatures[at]):
                log.mismatches[rank] = log.base + at, word
                self.mismatched[log.channel.key] = log
                return

    def _find_site_mismatches(self, log: ChannelLog, rank: int, start: int, labels: array) -> None:
        for at, label in enumerate(labels, start):
            lines = frozenset((label >> 30, log.labels[at] >> 30))
            new = lines not in self._mismatched_sites and len(self._mismatched_sites) < _MOST_SITE_MISMATCHES
            if new and label != log.labels[at] and 0 not in lines:
                self._mismatched_sites.add(lines)
                self.site_mismatches.append(
                    CallSiteMismatch(log.channel.key, log.base + at, (log.first_ranks[at], rank))
                )


def _fits(channel: Channel, rank: int, mine: int, theirs: int) -> bool:
    """Gloo lets a message be shorter than the buffer that receives it."""
    if not (channel.pair and channel.blocks_host):
        return mine == theirs
    sent, room = (mine, theirs) if rank == channel.members[0] else (theirs, mine)
    return sent | SIZE == room | SIZE and sent <= room


def _forget(log: ChannelLog, count: int) -> None:
    log.base += count
    for words in (log.signatures, log.labels, log.first_ranks):
        del words[:count]
