"""The one wrapper of the DataLoader. It numbers batches, shortens epochs, and tells listeners of both."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import CO_GENERATOR
from itertools import count, repeat
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from instep.check import events
from instep.check.events import BatchKey
from instep.check.launch.plan import Limits, Variation
from instep.check.probes import contents, datasets, journal, position, timeline
from instep.check.probes.listeners import Listener, Listeners
from instep.check.shorten.epochs import Epochs, FetchRequest
from instep.instrument import hooks, user_code
from instep.instrument.probe import Handle, Probe
from instep.report.places import Place
from instep.torch_compat import loading

Feed = Callable[[int, int], Iterable[Any] | None]

_listeners = Listeners("began", "item", "samples", "delivered")
_feeds: list[Feed] = []
_lengths: list[Callable[[int], int | None]] = []
_starting: dict[int, Epochs] = {}  # by the id of the loader whose iterator is being made


class _Fetched(NamedTuple):
    """A batch on its way from a worker."""

    key: BatchKey
    batch: Any
    samples: int = 0  # that were read from an iterable dataset


def listen(**listeners: Listener) -> Handle:
    """Listeners must not raise.

    In the rank: `began(loader, epochs)` and `delivered(key, batch)`. In the process that loads the batch:
    `item(digest)` after each sample of an iterable dataset, and `samples(key, samples)` before they are collated.
    """
    return _listeners.add(listeners)


def replay(feed: Feed, length: Callable[[int], int | None]) -> Handle:
    """Where `feed(loader, epoch)` gives lists of samples, the pass yields those, collated, in place of its own."""
    _feeds.append(feed)
    _lengths.append(length)

    def remove() -> None:
        _feeds.remove(feed)
        _lengths.remove(length)

    return Handle(remove)


class LoaderProbe(Probe):
    def __init__(self, limits: Limits, variation: Variation, audited: bool) -> None:
        super().__init__()
        self._datasets, self._forwards = datasets.DatasetProbe(), timeline.ForwardCounter()
        self._settings = limits, variation, audited, self._datasets, self._forwards
        self._known: weakref.WeakKeyDictionary[DataLoader, Epochs] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._set_epochs: dict[int, tuple[int, Place]] = {}  # by the id of the sampler

    def install(self) -> None:
        self.keep_installed(self._datasets, self._forwards)
        self.wrap(DataLoader, "__len__", self._len)
        self.wrap(DataLoader, "__iter__", self._iter)
        self.keep(
            hooks.on_call(DistributedSampler, "set_epoch", self._setting_epoch),
            Handle(loading.substitute_index_sampler(lambda loader: _starting.get(id(loader)))),
            *map(Handle, loading.wrap_fetch(_fetch, applies=lambda indices: isinstance(indices, FetchRequest))),
            Handle(loading.wrap_stream_opening(_open_stream)),
        )

    def _setting_epoch(self, sampler: DistributedSampler, /, epoch: Any = None, *args: Any, **kwargs: Any) -> None:
        caller = user_code.calling_frame()
        if type(epoch) is int and user_code.is_user_file(caller.f_code.co_filename):
            self._set_epochs[id(sampler)] = epoch, user_code.place_of(caller)

    def _epochs_of(self, loader: DataLoader) -> Epochs:
        if loader not in self._known:
            self._known[loader] = Epochs(next(self._numbers), loader, *self._settings)
        return self._known[loader]

    def _len(self, original: Callable[..., int], loader: DataLoader) -> int:
        true = original(loader)
        return _length(self._epochs_of(loader), true) if _is_followed(loader) else true

    def _iter(self, original: Callable[..., Any], loader: DataLoader) -> Any:
        if not _is_followed(loader):
            return original(loader)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        return _begin(original, loader, self._epochs_of(loader), self._set_epochs.pop(id(sampler), None))


def _is_followed(loader: DataLoader) -> bool:
    """A loader inside another one's dataset or sampler is part of that one."""
    return loading.has_stock_iterator(loader) and not position.is_loading()


def _length(epochs: Epochs, true: int) -> int:
    given = next((answer for ask in _lengths if (answer := ask(epochs.number)) is not None), None)
    length = epochs.shortened(true) if given is None else given
    journal.once(events.Length(epochs.number, length))
    return length


def _begin(
    original: Callable[..., Any], loader: DataLoader, epochs: Epochs, set_epoch: tuple[int, Place] | None
) -> Iterator[Any]:
    epochs.begin(loader)
    journal.write(
        events.PassBegan(epochs.number, epochs.epoch, position.place(), _is_cycled(), epochs.length, set_epoch)
    )
    _listeners.tell("began", loader, epochs)
    for feed in _feeds:
        if (batches := feed(epochs.number, epochs.epoch)) is not None:
            return _LoaderIterator(
                _replayed(loader, epochs.number, epochs.epoch, batches), loader, epochs, is_replay=True
            )
    with _steered(loader, epochs):
        return _LoaderIterator(original(loader), loader, epochs)


def _is_cycled() -> bool:
    """Scripts that count steps restart their loader in a generator, or when it raises StopIteration."""
    caller = next(user_code.user_frames(), None)
    return sys.exc_info()[0] is StopIteration or bool(caller and caller.f_code.co_flags & CO_GENERATOR)


@contextmanager
def _steered(loader: DataLoader, epochs: Epochs) -> Iterator[None]:
    stock = {name: vars(loader)[name] for name in ("num_workers", "in_order")}
    vars(loader).update(num_workers=min(loader.num_workers, epochs.limits.workers), in_order=True)
    _starting[id(loader)] = epochs
    try:
        yield
    finally:
        del _starting[id(loader)]
        vars(loader).update(stock)


def _replayed(loader: DataLoader, number: int, epoch: int, batches: Iterable[Any]) -> Iterator[_Fetched]:
    for index, samples in enumerate(batches):
        key = BatchKey(number, epoch, index)
        with _fetching(key):
            batch = _collate(loader.collate_fn, samples, key, loader.batch_sampler is not None, [])
        yield _Fetched(key, batch)


class _LoaderIterator:
    """Stands for the loader's iterator."""

    def __init__(self, inner: Iterator[_Fetched], loader: DataLoader, epochs: Epochs, is_replay: bool = False) -> None:
        self._inner, self._loader, self._epochs = inner, loader, epochs
        self._batches = epochs.arriving(inner, is_replay)
        self._epoch = epochs.epoch

    def __iter__(self) -> "_LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __next__(self) -> Any:
        try:
            key, batch, _ = next(self._batches)
        except StopIteration:
            journal.once(events.PassEnded(self._epochs.number, self._epoch, self._epochs.altered))
            raise
        journal.write(events.Delivered(key, contents.digest_of(batch), None if key.batch else position.place()))
        _listeners.tell("delivered", key, batch)
        return batch

    next = __next__


@contextmanager
def _fetching(key: BatchKey) -> Iterator[None]:
    position.thread.fetching = key
    try:
        yield
    finally:
        position.thread.fetching, position.thread.collating = None, False


def _open_stream(original: Callable[..., None], *args: Any) -> None:
    """An `__iter__` that is no generator does its shuffling here, before the first fetch."""
    epochs = next(iter(_starting.values()), None)
    if epochs is None or position.is_loading():
        return original(*args)
    with _fetching(BatchKey(epochs.number, epochs.epoch, 0)):
        original(*args)


def _fetch(fetch: loading.Fetch, order: FetchRequest) -> _Fetched:
    digests: list[int] = []

    def read(samples: Iterator[Any]) -> Iterator[Any]:
        for sample in map(next, repeat(samples)):  # it may be an iterator with no `__iter__`, or one that restarts it
            digests.append(contents.digest_of(sample))
            _listeners.tell("item", digests[-1])
            yield sample

    def collate(collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        return _collate(collate_fn, samples, order.key, fetch.batched, digests)

    with _fetching(order.key):
        return _Fetched(order.key, fetch(order.indices, collate, read), len(digests))


def _collate(collate_fn: Callable[[Any], Any], samples: Any, key: BatchKey, batched: bool, digests: list[int]) -> Any:
    size = len(samples) if batched and isinstance(samples, list) else contents.leading_size(samples)
    worker = get_worker_info()
    journal.write(events.Loaded(key, worker.id if worker else None, size, digests))
    _listeners.tell("samples", key, samples)
    position.thread.collating = True
    return collate_fn(samples)
