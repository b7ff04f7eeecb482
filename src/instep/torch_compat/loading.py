"""The DataLoader's private seams: where its iterator gets indices, and where a batch is fetched."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch

from instep.torch_compat import patch

_STOCK_ITERATOR = DataLoader._get_iterator
_STOCK_SAMPLER = vars(DataLoader)["_index_sampler"]


def has_stock_iterator(loader: DataLoader) -> bool:
    return type(loader)._get_iterator is _STOCK_ITERATOR


def index_sampler(loader: DataLoader) -> Any:
    """The batch sampler, or the sampler where batching is off."""
    return _STOCK_SAMPLER.fget(loader)


def substitute_index_sampler(substitute: Callable[[DataLoader], Any]) -> patch.Undo:
    """Iterators take their indices from `substitute(loader)` where that is not None."""

    def choose(loader: DataLoader) -> Any:
        chosen = substitute(loader)
        return index_sampler(loader) if chosen is None else chosen

    return patch.replace(DataLoader, "_index_sampler", property(choose))


class Fetch:
    """One call of a fetcher, in the process that loads the batch."""

    def __init__(self, original: Callable[..., Any], fetcher: Any) -> None:
        self._original, self._fetcher = original, fetcher
        self.batched: bool = fetcher.auto_collation
        self.iterable = isinstance(fetcher, fetch._IterableDatasetFetcher)

    def __call__(self, indices: Any, collate: Callable[..., Any], stream: Callable[[Iterator], Iterator]) -> Any:
        """Fetch through `collate(collate_fn, samples)`, and read an iterable dataset through `stream`."""
        fields = vars(self._fetcher)
        stock = {name: fields[name] for name in ("collate_fn", "dataset_iter") if name in fields}
        fields["collate_fn"] = lambda samples: collate(stock["collate_fn"], samples)
        if self.iterable:
            fields["dataset_iter"] = stream(stock["dataset_iter"])
        try:
            return self._original(self._fetcher, indices)
        finally:
            fields.update(stock)


def wrap_fetch(around: Callable[[Fetch, Any], Any], applies: Callable[[Any], bool]) -> list[patch.Undo]:
    """Route fetches through `around(fetch, indices)` where `applies(indices)`."""

    def route(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        return around(Fetch(original, fetcher), indices) if applies(indices) else original(fetcher, indices)

    return [patch.wrap(kind, "fetch", route) for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)]


def wrap_stream_opening(around: Callable[..., Any]) -> patch.Undo:
    """Route the call in which an iterable dataset's `__iter__` runs."""
    return patch.wrap(fetch._IterableDatasetFetcher, "__init__", around)
