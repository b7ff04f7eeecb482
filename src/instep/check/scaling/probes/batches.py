"""The seam at the DataLoader: samples are recorded before they are collated, and the script collates them again.

Collated batches could not be joined where they are padded, and an index may mean another sample on each rank.
"""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from instep.check.events import BatchKey
from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import joining, journal, sites, tape
from instep.check.shorten import loaders
from instep.report.places import Place
from instep.torch_compat import patch

Source = tuple[int, BatchKey]  # a rank, and a batch of its recording


@dataclass
class _Pass:
    recorded: dict[int, events.Pass]  # by rank
    batched: bool
    batch_size: int | None
    place: Place | None


begun = False
sizes: events.Sizes | None = None

_counts: Counter[str] = Counter()
_passes: dict[tuple[int, int], _Pass] = {}
_length_names: "weakref.WeakKeyDictionary[DataLoader, dict[str, str]]" = weakref.WeakKeyDictionary()
_twins: "weakref.WeakKeyDictionary[DataLoader, events.Length]" = weakref.WeakKeyDictionary()
_asked: list[int] = []


def install() -> None:
    loaders.listen(began=_began)
    patch.wrap(DataLoader, "__len__", _length)
    if journal.orders.role == "record":
        loaders.listen(samples=_record)
    loaders.replay(_feed, _asked.append)  # the call tells which number a loader has, and leaves its length alone


def ranks_of_turn(turn: int) -> list[int]:
    """The ranks of the recording that this process plays, for its `turn`-th batch or backward pass."""
    orders, world = journal.orders, tape.recording.world
    if not orders.reference:
        return [(position.rank() + orders.shift) % world]
    size = world // orders.turns
    return [turn % orders.turns * size + (each + orders.shift) % size for each in range(size)]


def sources(key: BatchKey) -> list[Source]:
    """The recorded batches that make up one of this launch's."""
    if (this := _passes.get((key.loader, key.epoch))) is None:
        return []

    def of(rank: int, index: int) -> Source:
        return rank, BatchKey(this.recorded[rank].loader, this.recorded[rank].epoch, index)

    world, orders = tape.recording.world, journal.orders
    if len(this.recorded) == world:
        return [of(rank, key.batch // orders.turns) for rank in ranks_of_turn(key.batch)]
    if position.rank() or not _is_dispatched(this.recorded[0].loader):
        return [of(position.rank(), key.batch)]
    if orders.reference:
        return [of(0, key.batch // orders.turns * world + rank) for rank in ranks_of_turn(key.batch)]
    return [of(0, key.batch // world * world + (key.batch + orders.shift) % world)]


def note_sizes(found: events.Sizes) -> None:
    global sizes
    sizes = sizes or found
    journal.once(found)


def scope(key: BatchKey) -> str:
    return f"batch {key.loader} {key.epoch} {key.batch}"


def _batch_size(loader: DataLoader) -> int | None:
    sampler: Any = loader.batch_sampler
    size = loader.batch_size or getattr(sampler, "batch_size", None)
    if not isinstance(size, int):
        return None
    return size // sampler.num_processes if getattr(sampler, "split_batches", False) else size  # Accelerate's


def _numbered(name: str) -> str:
    _counts[name] += 1
    return f"{name}:{_counts[name]}"


@journal.guarded
def _began(loader: DataLoader, epochs: Any) -> None:
    global begun
    begun, name = True, _numbered(sites.name("pass", sites.user_frames()))
    journal.write(events.Pass(name, epochs.number, epochs.epoch, _batch_size(loader), epochs.length))
    if journal.orders.role == "record":
        return
    by_rank = enumerate(tape.recording.by_rank(events.Pass))
    recorded = {rank: each for rank, passes in by_rank for each in passes if each.name == name}
    if 0 in recorded and _is_dispatched(recorded[0].loader):
        recorded = {0: recorded[0]}  # the others begin the pass, and never read it
    if position.rank() in recorded:
        batched = loader.batch_sampler is not None
        _passes[epochs.number, epochs.epoch] = _Pass(recorded, batched, _batch_size(loader), position.place())


def _record(key: BatchKey, samples: Any) -> None:
    try:
        tape.store(scope(key), samples)
    except Exception as error:
        journal.once(events.Failed(f"a loader's samples cannot be pickled, so they cannot be replayed: {error}"[:300]))


def _feed(loader: int, epoch: int) -> Iterator[Any] | None:
    return _replayed(loader, epoch) if (loader, epoch) in _passes else None


def _replayed(loader: int, epoch: int) -> Iterator[Any]:
    this = _passes[loader, epoch]
    for index in count():
        wanted = sources(BatchKey(loader, epoch, index))
        found = [entry for rank, key in wanted if key in _used(rank) and (entry := tape.first(rank, scope(key)))]
        if not found or (len(found) < len(wanted) and len(this.recorded) > 1):
            return
        parts = [entry.read() for entry in found]
        listed = this.batched and isinstance(parts[0], list)
        if journal.orders.reference and not index and _is_trained_on(this.recorded[0].loader):
            size = this.recorded[0].batch_size or (len(parts[0]) if listed else 0)
            note_sizes(events.Sizes(size, this.batch_size or size, size * len(wanted)))
        yield parts[0] if len(parts) == 1 else joining.join(parts, 0) if listed else _whole_batches(parts, this)


def _whole_batches(parts: list[Any], this: _Pass) -> Any:
    journal.once(events.Assumed(this.place, "this loader's batches were joined along their first dimension"))
    try:
        return joining.join_batches(parts)
    except Exception as error:
        journal.once(events.Loose("", this.place, f"the dataset makes whole batches, which cannot be joined ({error})"))
        return parts[0]


@cache
def _used(rank: int) -> set[BatchKey]:
    """Workers load more batches than a shortened epoch delivers."""
    return {key for step in tape.recording.of(events.Step, rank) for key in step.batches}


def _is_trained_on(loader: int) -> bool:
    """A script may make a new loader for each epoch, so this goes by how steadily each one feeds steps."""
    steps = tape.recording.of(events.Step, 0)
    fed = Counter(each for step in steps for each in {key.loader for key in step.batches})
    return 2 * fed[loader] > max(fed.values(), default=0)


@cache
def _is_dispatched(loader: int) -> bool:
    """Accelerate may have the first rank load every rank's batches, and send them on."""
    backwards = sum(step.backwards for step in tape.recording.of(events.Step, 0))
    loaded = sum(key.loader == loader for key in _used(0))
    return not _used(1) and loaded >= backwards * tape.recording.world > backwards


def _length(original: Callable[..., int], loader: DataLoader) -> int:
    """Schedules and accumulation are computed from it, so it must be what the ranks saw."""
    _asked.clear()
    shown = original(loader)
    if not _asked:
        return shown
    site, names = sites.name("len", sites.user_frames()[:1]), _length_names.setdefault(loader, {})
    if site not in names:
        names[site] = _numbered(site)
    true = inspect.unwrap(original)(loader)
    if journal.orders.role == "record":
        journal.once(events.Length(names[site], _asked[-1], shown, true, _batch_size(loader)))
        return shown
    if loader not in _twins:
        recorded = tape.recording.of(events.Length, ranks_of_turn(0)[0])
        if (twin := next((each for each in recorded if each.name == names[site]), None)) is None:
            return shown
        _twins[loader] = twin
    return _replayed_length(_twins[loader], true, _batch_size(loader))


def _replayed_length(twin: events.Length, true: int, batch_size: int | None) -> int:
    orders = journal.orders
    theirs = twin.true if orders.forecast else twin.shown
    if not orders.reference:
        return theirs
    is_read = any(each.loader == twin.loader for each in tape.recording.of(events.Pass, 0))
    if (is_read and not _is_dispatched(twin.loader)) or theirs != twin.true:
        return theirs * orders.turns
    # A loader that a framework shards later: its length is what it would be with the batches that it is given here.
    joined = (twin.batch_size or 1) * len(ranks_of_turn(0))
    return math.ceil(true * (batch_size or 1) / joined)
