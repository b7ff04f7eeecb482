"""Loading and collating shards, in a worker or in the rank itself, with the same result."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from instep.exact import data_check
from instep.library import generators, seeds

Piece = tuple[seeds.Key, list[Any]]  # a shard: the key of its random streams, and its indices
UNREPEATABLE = "varies"  # in place of a digest
_SELECTED = frozenset(  # index_select lacks some other dtypes
    [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool]
)


class DataCheck(NamedTuple):
    """Shards that every rank loads, only to compare them."""

    pieces: list[Piece]
    whole: bool  # whether every sample of the data set is in use
    twice: bool = False


class LoadRequest(NamedTuple):
    label: Any  # comes back with the batches
    pieces: list[Piece]
    check: DataCheck | None = None
    compares: Literal["", "if small", "always"] = ""  # the label's pieces, whose digest then comes back in it


class Shards(Dataset[Any]):
    """Indexed by requests. Each shard is collated by itself, so its padding and alignment depend on no other."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        start_worker: Callable[[int], None] | None,
        device: torch.device,
    ) -> None:
        self.dataset, self.collate, self._start_worker, self._device = dataset, collate, start_worker, device
        self._owned = generators.used_by(dataset, collate)
        self._small: bool | None = None
        self.has_workers = False
        self.start_method: str | None = None  # of the workers
        self.is_plain = collate is default_collate and data_check.holds_only_tensors(dataset)  # so it draws nothing

    def __getitem__(self, request: LoadRequest) -> tuple[Any, list[Any], str]:
        digest = self.digest(request.check) if request.check else ""
        label = request.label
        if request.compares == "always" or (request.compares and self._is_small(label.pieces[0])):
            label = label._replace(pieces=(), content=self._content(label.pieces))
        return label, [self.load(piece) for piece in request.pieces], digest

    def _is_small(self, piece: Piece) -> bool:
        if self._small is None:
            with suppress(Exception):
                size = data_check.size_of(self.load(piece)) * len(self.dataset) / len(piece[1])
                self._small = size <= data_check.WHOLE_BYTES
        return bool(self._small)

    def _content(self, pieces: list[Piece]) -> str:
        with suppress(Exception):  # the rank whose shard it is will raise it
            digests = [data_check.digest(None, [self.load(piece)], whole=False) for piece in pieces]
            return data_check.digest(None, digests, whole=False)
        return ""

    def load_apart(self, request: LoadRequest) -> tuple[Any, list[Any], str]:
        """Outside the epoch's order. A dataset that has workers may not be fit to read in this process."""
        if not self.has_workers:
            return self[request]
        options: Any = self.options() | {"num_workers": 1, "multiprocessing_context": self.start_method}
        return next(iter(DataLoader(self, sampler=[request], **options)))

    def options(self) -> dict[str, Any]:
        """For a DataLoader over this."""
        own = {"collate_fn": _unchanged, "worker_init_fn": self.start_worker, "generator": torch.Generator()}
        return own | {"batch_size": None}

    def digest(self, check: DataCheck) -> str:
        first, *again = (
            data_check.digest(self.dataset, [self.load(piece) for piece in check.pieces], check.whole)
            for _ in range(1 + check.twice)
        )
        return UNREPEATABLE if again and again != [first] else first

    def load(self, piece: Piece) -> Any:
        key, indices = piece
        if self.is_plain:
            rows = _rows(self.dataset, indices)
            return self.collate(self._samples(indices)) if rows is None else rows
        threads = torch.get_num_threads()
        if threads > 1:
            torch.set_num_threads(1)  # as in a worker
        try:
            with generators.borrowed(self._owned):
                seeds.reseed(tuple(key), self._owned, self._device)  # pin_memory may have made it a list
                return self.collate(self._samples(indices))
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def _samples(self, indices: list[Any]) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return indices
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]

    def start_worker(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # the script expects its own there
        if self._start_worker:
            self._start_worker(worker)
        # A spawned worker has globals of its own, and a start function may have replaced generators.
        self._owned = generators.used_by(self.dataset, self.collate)


def data_loader(dataset: Any, requests: Any, device: torch.device, options: dict[str, Any]) -> DataLoader[Any]:
    """`options` are DataLoader's, less those that choose the batches."""
    if not options.get("in_order", True):
        raise ValueError("in_order=False makes the order of steps depend on the workers' speed: leave it out")
    if options.get("generator") is not None:
        raise ValueError("the run's seed decides the order and the workers' streams: leave out generator=")
    shards = Shards(dataset, options.get("collate_fn") or default_collate, options.get("worker_init_fn"), device)
    loader = DataLoader(shards, sampler=requests, **options | shards.options())
    shards.has_workers, context = loader.num_workers > 0, loader.multiprocessing_context
    shards.start_method = context and context.get_start_method()
    return loader


def _rows(dataset: Any, indices: list[Any]) -> Any:
    """What collating gives for a dataset that holds only tensors, in one operation for each. None where it may not."""
    while type(dataset) is Subset and type(dataset.indices) in (list, range):
        dataset, indices = dataset.dataset, list(map(dataset.indices.__getitem__, indices))
    if type(dataset) is Subset or set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    if not all(_is_dense(each) and max(indices) < len(each) for each in tensors):
        return None
    positions = torch.frombuffer(array("q", indices), dtype=torch.int64)
    rows = [each.index_select(0, positions) for each in tensors]
    return rows if type(dataset) is TensorDataset else rows[0]


def _is_dense(tensor: torch.Tensor) -> bool:
    """Stacking keeps channels last, which an image of one channel may have besides being contiguous."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.dtype in _SELECTED and not tensor.requires_grad and tensor.stride() == _dense_strides(tensor.shape)


@lru_cache(maxsize=64)
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _unchanged(item: Any) -> Any:
    return item
