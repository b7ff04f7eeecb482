"""Compares the members of each channel, call by call."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from instep.guard.events import SIZE, Channel
from instep.guard.messages import Run

_KEPT = 1 << 16  # calls by which one member may lead another and still be compared with it
_MOST_DOUBTS = 64


@dataclass
class Book:
    """One channel: the first word seen at each index, and how far each member has come."""

    channel: Channel
    base: int = 0
    compared: int = 0  # calls that two members or more have made
    signatures: array = field(default_factory=lambda: array("q"))
    labels: array = field(default_factory=lambda: array("q"))
    authors: array = field(default_factory=lambda: array("q"))
    counts: dict[int, int] = field(default_factory=dict)
    dissent: dict[int, tuple[int, int]] = field(default_factory=dict)  # by rank: its first index that differs, its word

    @property
    def first_dispute(self) -> int:
        return min(index for index, _ in self.dissent.values())

    def sides(self) -> list[list[int]]:
        """The ranks that have issued the first disputed call, grouped by what they issued; smallest group first."""
        index, sides = self.first_dispute, dict[int | None, list[int]]()
        for rank in sorted(rank for rank, count in self.counts.items() if count > index):
            at, word = self.dissent.get(rank, (None, None))
            sides.setdefault(word if at == index else None, []).append(rank)
        return sorted(sides.values(), key=len)


@dataclass(frozen=True)
class Doubt:
    """Two ranks made the same call, but from other lines or in another turn of a loop over a set."""

    channel: int
    index: int
    ranks: tuple[int, int]


class Ledger:
    def __init__(self) -> None:
        self.books: dict[int, Book] = {}
        self.disputed: dict[int, Book] = {}
        self.doubts: list[Doubt] = []
        self.unchecked: dict[int, str] = {}
        self._doubted: set[frozenset[int]] = set()

    @property
    def compared(self) -> int:
        return sum(book.compared for book in self.books.values())

    def open(self, channel: Channel) -> None:
        if channel.key not in self.books:
            self.books[channel.key] = Book(channel)

    def disputes(self) -> Iterator[Book]:
        return (book for book in self.disputed.values() if book.channel.family not in self.unchecked)

    def has_issued(self, rank: int, channel: int, index: int) -> bool:
        """In a channel that cannot be counted, any call may have been."""
        book = self.books[channel]
        return book.counts.get(rank, 0) > index or book.channel.family in self.unchecked

    def add(self, rank: int, channel: int, run: Run) -> None:
        book, signatures, labels = self.books[channel], array("q", run.signatures), array("q", run.labels)
        book.counts[rank] = run.start + len(signatures)
        if run.start > book.base + len(book.signatures):
            _forget(book, run.start - book.base)
        skip = max(book.base - run.start, 0)
        at, signatures, labels = run.start + skip - book.base, signatures[skip:], labels[skip:]
        known = min(len(book.signatures) - at, len(signatures))
        book.compared = max(book.compared, book.base + at + known if known > 0 else 0)
        if book.signatures[at : at + known] != signatures[:known] and rank not in book.dissent:
            self._find_dissent(book, rank, at, signatures[:known])
        if book.labels[at : at + known] != labels[:known]:
            self._find_doubts(book, rank, at, labels[:known])
        book.signatures += signatures[known:]
        book.labels += labels[known:]
        book.authors += array("q", [rank]) * (len(signatures) - known)
        if len(book.signatures) > 2 * _KEPT:
            _forget(book, len(book.signatures) - _KEPT)

    def _find_dissent(self, book: Book, rank: int, start: int, signatures: array) -> None:
        for at, word in enumerate(signatures, start):
            if not _fits(book.channel, rank, word, book.signatures[at]):
                book.dissent[rank] = book.base + at, word
                self.disputed[book.channel.key] = book
                return

    def _find_doubts(self, book: Book, rank: int, start: int, labels: array) -> None:
        for at, label in enumerate(labels, start):
            lines = frozenset((label >> 30, book.labels[at] >> 30))
            new = lines not in self._doubted and len(self._doubted) < _MOST_DOUBTS
            if new and label != book.labels[at] and 0 not in lines:
                self._doubted.add(lines)
                self.doubts.append(Doubt(book.channel.key, book.base + at, (book.authors[at], rank)))


def _fits(channel: Channel, rank: int, mine: int, theirs: int) -> bool:
    """Gloo lets a message be shorter than the buffer that receives it."""
    if not (channel.pair and channel.blocks_host):
        return mine == theirs
    sent, room = (mine, theirs) if rank == channel.members[0] else (theirs, mine)
    return sent | SIZE == room | SIZE and sent <= room


def _forget(book: Book, count: int) -> None:
    book.base += count
    for words in (book.signatures, book.labels, book.authors):
        del words[:count]
