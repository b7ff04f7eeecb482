"""What a loader reads: its samplers, and the dataset that lies under any subsets."""

import inspect
import os
import sys
import weakref
from array import array
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, islice
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
)

from instep.check import events
from instep.check.probes import contents, journal, position
from instep.instrument import hooks, user_code
from instep.instrument.probe import Probe
from instep.report.places import Place
from instep.torch_compat import loading

_INDEX_LISTS = (list, tuple, range, np.ndarray, torch.Tensor, torch.utils.data.SubsetRandomSampler)
_FEWEST_ROWS = 16  # a shorter array holds constants, such as a mean for each channel
_MOST_LAYERS = 8  # of wrappers around a dataset or a sampler; more would be a cycle
_MOST_COLUMNS = 7  # a longer tuple holds samples, and not an array for each of their fields
_INDICES_COMPARED = 64  # a subset that was given other indices differs within these
_FRAMES_READ, _FRAMES_KEPT = 6, 4  # of the stack that made an object: enough to pass constructors and helpers
_RANDOM_SPLIT = torch.utils.data.random_split.__code__
_TABLES = "datasets.arrow_dataset"
# These methods of a Hugging Face dataset prepare its rows, and do not choose which split it is.
_PREPARING = (
    *("map", "filter", "shuffle", "sort", "cast", "cast_column", "flatten", "flatten_indices", "add_column"),
    *("remove_columns", "select_columns", "rename_column", "rename_columns", "with_format", "with_transform"),
)


class DatasetProbe(Probe):
    """Remembers where loaders, samplers and subsets are made, and how datasets are split and joined."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[Place, ...]] = {}  # all tables are by id, since a dataset may be unhashable
        self._makers: dict[int, str] = {}
        self._split_parts: dict[int, bool] = {}
        self._concatenated: dict[int, bool] = {}
        self._first_loaders: dict[int, tuple[tuple[Place, ...], str]] = {}  # where and by whom, for each dataset
        self._sources: dict[int, int] = {}
        self._source_numbers = count()

    def install(self) -> None:
        for kind in (DataLoader, DistributedSampler, Subset):
            self.keep(hooks.on_made(kind, self._remember))
        self.keep(hooks.on_made(ConcatDataset, self._remember_parts), hooks.on_import(_TABLES, self._watch_tables))

    def _watch_tables(self, module: ModuleType) -> None:
        self.keep(hooks.on_made(module.Dataset, self._remember))
        for name in _PREPARING:
            if hasattr(module.Dataset, name):
                self.keep(hooks.on_call(module.Dataset, name, self._pass_on_place))

    def _pass_on_place(self, table: Any, /, *args: Any, **kwargs: Any) -> hooks.After:
        stack = self.made_at(table)
        return lambda result: None if result is hooks.RAISED else _keep(self._made, result, stack)

    def underlying(self, dataset: Any, through_subsets: bool) -> "UnderlyingDataset":
        members, sign = None, _sign(dataset)
        while through_subsets and isinstance(dataset, Subset) and (outer := _integers(dataset.indices)) is not None:
            members, dataset = outer if members is None else outer[members], dataset.dataset
        if id(dataset) not in self._sources:
            _keep(self._sources, dataset, next(self._source_numbers))
        return UnderlyingDataset(self._sources[id(dataset)], dataset, members, sign)

    def made_at(self, made: object) -> tuple[Place, ...]:
        return self._made.get(id(made), ())

    def _remember(self, made: Any) -> None:
        # A subclass's constructor is not where the object was made.
        stack = tuple(place for place in position.stack(_FRAMES_READ) if not _constructs(place, made))[:_FRAMES_KEPT]
        caller = user_code.calling_frame()
        # Before Python 3.12 a comprehension has a frame of its own.
        if any(each.f_code is _RANDOM_SPLIT for each in islice(user_code.frames(caller), 2)):
            _keep(self._split_parts, made, True)
        if isinstance(made, DataLoader):
            maker = ""
            if not user_code.is_user_file(caller.f_code.co_filename):  # a framework rebuilds the script's loader
                package = caller.f_globals.get("__name__", "").partition(".")[0]
                stack, maker = self._first_loaders.get(id(made.dataset), (stack, package))
            _keep(self._first_loaders, made.dataset, (stack, maker))
            _keep(self._makers, made, maker)
        _keep(self._made, made, stack)

    def _remember_parts(self, made: Any) -> None:
        for part in made.datasets:
            if isinstance(part, Dataset):
                _keep(self._concatenated, part, True)

    @journal.shielded
    def describe(self, number: int, loader: DataLoader, source: "UnderlyingDataset") -> None:
        samplers = list(_layers(loading.index_sampler(loader), ("batch_sampler", "sampler", "_sampler"), _is_sampler))
        stock = [each for each in samplers if _has_library_attributes(each)]
        has_own_batches = _is_users(loader.batch_sampler)  # it may drop the last one
        distributed = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
        iterable = isinstance(loader.dataset, IterableDataset)
        stored = [] if iterable else stored_rows(source.dataset)
        journal.write(
            events.LoaderInfo(
                number=number,
                stack=self.made_at(loader),
                maker=self._makers.get(id(loader), ""),
                sampler_place=next(iter(self.made_at(distributed)), None),
                split_place=next(iter(self.made_at(loader.dataset)), None),
                stream_place=_stream_place(loader.dataset) if iterable else None,
                iterable=iterable,
                drops_last=has_own_batches or any(getattr(each, "drop_last", False) is True for each in stock),
                shuffles=any(getattr(each, "shuffle", False) is True for each in stock),
                replacement=any(map(_has_replacement, stock)) or bool(_has_repeats(source.members)),
                partitions=distributed is not None and type(distributed).__iter__ is DistributedSampler.__iter__,
                members=0 if source.members is None else contents.digest_of(source.members),
                size=len(loader.dataset) if not iterable and isinstance(loader.dataset, Sized) else None,
                source=source.number,
                stores_rows=_has_data(loader.dataset) if iterable else bool(stored),
                stores_arrays=any(getattr(rows[0], "ndim", 0) for rows in stored if len(rows)),
                lists_indices=isinstance(samplers[-1], _INDEX_LISTS),
                exact=type(loader.dataset).__module__.startswith(("instep.library.", "instep.exact.")),
                sampler_classes=tuple(type(each).__qualname__ for each in samplers if _is_users(each)),
                from_random_split=id(loader.dataset) in self._split_parts,
                concatenated=id(loader.dataset) in self._concatenated,
                stores_table=any(map(_is_table, layers(source.dataset))),
            )
        )


def _constructs(place: Place, made: object) -> bool:
    return any(place.function == f"{kind.__qualname__}.__init__" for kind in type(made).__mro__)


def _keep(table: dict[int, Any], owner: object, value: Any) -> None:
    table[id(owner)] = value
    with suppress(TypeError):  # a plain list
        weakref.finalize(owner, table.pop, id(owner), None).atexit = False


@dataclass
class UnderlyingDataset:
    """The dataset under a loader's subsets."""

    number: int
    dataset: Any
    members: np.ndarray | None  # the underlying index of each of the loader's, where they differ
    sign: object  # changes when a subset is given other indices

    def is_current(self, dataset: Any) -> bool:
        return self.sign == _sign(dataset)

    def underlying(self, batches: list[Any]) -> tuple[np.ndarray, int]:
        """The indices of these batches, and how many the last has. Keys that are no numbers become negative ones."""
        nested = bool(batches) and (isinstance(batches[0], list | range) or getattr(batches[0], "ndim", 0) > 0)
        keys = list(chain.from_iterable(batches)) if nested else batches
        indices = _integers(keys)
        if indices is None:
            indices = np.array([-1 - contents.digest_of(key) for key in keys], dtype=np.int64)
        elif self.members is not None:
            indices = self.members[indices]
        return indices, len(batches[-1]) if nested else min(len(batches), 1)


def _sign(dataset: Any) -> object:
    if not isinstance(dataset, Subset):
        return id(dataset)
    return _sign(dataset.dataset), len(dataset), contents.digest_of(dataset.indices[:_INDICES_COMPARED])


def _integers(keys: Any) -> np.ndarray | None:
    if type(keys) is list:
        with suppress(TypeError, OverflowError):  # several times faster than numpy's own reading of a list
            return np.frombuffer(array("q", keys), np.int64)
    with suppress(TypeError, ValueError, OverflowError):
        found = np.asarray(keys)
        if found.ndim == 1 and (found.dtype.kind in "iu" or not len(found)):
            return found.astype(np.int64)
    return None


def layers(dataset: Any) -> Iterator[Any]:
    """A dataset, and those that it wraps, from the outside in."""
    return _layers(dataset, ("dataset",), _is_dataset)


def _layers(outer: Any, names: tuple[str, ...], is_inner: Callable[[Any], bool]) -> Iterator[Any]:
    """A library's wrapper is followed by its attributes' names, and the user's by their values."""
    for _ in range(_MOST_LAYERS):
        yield outer
        fields = getattr(outer, "__dict__", {})
        found = [fields[name] for name in names if fields.get(name) is not None and _has_library_attributes(outer)]
        if _is_users(outer):
            found += filter(is_inner, fields.values())
        if not found:
            return
        outer = found[0]


def _is_users(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("__init__", "__iter__", "__getitem__"))
    return any(inspect.isfunction(each) and user_code.is_user_file(each.__code__.co_filename) for each in methods)


def _has_library_attributes(value: Any) -> bool:
    return isinstance(value, BatchSampler | DistributedSampler | RandomSampler | Subset) or not _is_users(value)


def _is_sampler(value: Any) -> bool:
    return isinstance(value, Sampler) or (_is_users(value) and hasattr(value, "__iter__") and not _is_dataset(value))


def _is_dataset(value: Any) -> bool:
    """Any object with a length and items will do for a DataLoader."""
    has_items = isinstance(value, Sized) and hasattr(type(value), "__getitem__") and hasattr(value, "__dict__")
    return isinstance(value, Dataset) or (has_items and not isinstance(value, torch.Tensor | torch.nn.Module | dict))


def _has_replacement(sampler: Any) -> bool:
    if isinstance(sampler, RandomSampler) and sampler.num_samples != len(sampler.data_source):
        return True
    return getattr(sampler, "replacement", False) is True


def _has_repeats(members: np.ndarray | None) -> bool:
    return members is not None and len(members) > 1 and np.bincount(members - members.min()).max() > 1


def _stream_place(dataset: Any) -> Place | None:
    for each in layers(dataset):
        code = getattr(getattr(type(each), "__iter__", None), "__code__", None)
        if code and user_code.is_user_file(code.co_filename):
            source = inspect.getsourcelines(code)[0][0].rstrip()
            return Place(code.co_filename, code.co_firstlineno, code.co_qualname, source)
    return None


def stored_rows(dataset: Any) -> list[Any]:
    """The arrays and lists in which a dataset keeps a row for each sample."""
    if not isinstance(dataset, Sized):
        return []
    fields = [getattr(each, "__dict__", {}) for each in layers(dataset)]
    values = [dataset, *(value for each in fields for value in each.values())]
    values += [part for value in values if type(value) is tuple and len(value) <= _MOST_COLUMNS for part in value]
    return [value for value in values if _holds_rows(value) and len(value) == len(dataset)]


def _is_table(dataset: Any) -> bool:
    """Hugging Face's, which is never imported here. The script may have a module of that name."""
    return isinstance(dataset, getattr(sys.modules.get(_TABLES), "Dataset", ()))


def _has_data(stream: Any) -> bool:
    """Whether a stream has something to read its samples from, and does not just make them up."""
    values = []
    for each in layers(stream):
        method = getattr(type(each), "__iter__", None)
        if inspect.isfunction(method) and user_code.is_user_file(method.__code__.co_filename):
            values += [method.__globals__.get(name) for name in method.__code__.co_names]
        values += getattr(each, "__dict__", {}).values()
    return any(map(_is_data, values))


def _is_data(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return os.path.exists(value)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim > 2 or (value.ndim > 0 and len(value) >= _FEWEST_ROWS)
    return _holds_rows(value) or (isinstance(value, Dataset) and not isinstance(value, IterableDataset))


def _holds_rows(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and not isinstance(value[0], Number)
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 1
