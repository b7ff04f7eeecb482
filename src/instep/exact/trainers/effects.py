"""What a micro-batch leaves behind besides its gradient: logged values, items in lists, and updates of metrics.

They are taken back on the rank that ran it, and replayed on all ranks in the order of the micro-batches. So between
steps every rank holds what one process would.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from instep.exact.trainers.attributes import OF_EVERY_MODULE, AttributeSnapshot, Path, dotted, list_at
from instep.exact.trainers.metrics import Metrics, Update
from instep.library import nested


@dataclass
class Record:
    output: Any = None  # of the framework's step function
    logs: list[Any] = field(default_factory=list)  # the framework's to fill and to replay
    appended: dict[Path, list[Any]] = field(default_factory=dict)
    counted: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, Update] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)  # what cannot be replayed, with a digest of its new value

    def filled(self) -> dict[str, Any]:
        """The fields that hold something, which is less to send."""
        return {name: value for name, value in vars(self).items() if value is not None and (name == "output" or value)}


class SideEffects:
    def __init__(
        self, owner: object, model: nn.Module, ignored: list[str], counters: list[str], skipped: Collection[str] = ()
    ) -> None:
        self._snapshot = partial(AttributeSnapshot, owner, OF_EVERY_MODULE.union(skipped))
        self._owner, self._ignored, self._counters = owner, [*ignored, *counters], counters
        self._metrics = Metrics(model)
        metrics = {*self._metrics.additive.values(), *self._metrics.others.values()}
        self._modules = [(name, each) for name, each in model.named_modules() if each not in metrics]
        self._training_lists: set[Path] = set()
        self._training_metrics: set[str] = set()
        self._undo_changes: Callable[[], bool] = _nothing_to_undo
        self._unchanged: AttributeSnapshot | None = None  # by the latest micro-batch
        self.current: Record | None = None
        self.collected: set[str] = set()  # the attributes in which every rank holds the values of all batches

    @contextmanager
    def recording(self, with_values: bool = False, everywhere: bool = False, follows: bool = False) -> Iterator[Record]:
        """Around a micro-batch. `everywhere` also looks for changes in the model's modules and libraries' objects.

        `follows` says that no code of the script's has run since the last one.
        """
        owner, models = self._owner, self._modules if everywhere else ()
        counts, other_updates = self._counts(), self._metrics.count_other_updates()
        kept, self._unchanged = None if everywhere else self._unchanged, None
        before, states = (
            kept if kept and (follows or kept.is_current()) else self._snapshot(models),
            self._metrics.empty(),
        )
        record = self.current = Record()
        try:
            yield record
        finally:
            self.current = None
            record.metrics = own_copy(self._metrics.take(states)) if states else {}
        if not (everywhere or other_updates) and before.is_current():
            self._unchanged, self._undo_changes = before, _nothing_to_undo
            return
        after = self._snapshot(models)
        appended, changed = before.compare(after)
        if everywhere:  # only the owner's own lists are looked at in every micro-batch
            replayed = self._snapshot().marks
            changed += [path for path in appended if path not in replayed]
            appended = {path: items for path, items in appended.items() if path in replayed}
        for path, items in appended.items():
            if not self._is_ignored(dotted(path)):
                record.appended[path] = own_copy(items)
                before.take_back(after, path)
        changed = [path for path in changed if not self._is_ignored(dotted(path))]
        record.changed = {dotted(path): after.digest(path) if with_values else "" for path in changed}
        updated = {
            name: str(count)
            for name, count in self._metrics.count_other_updates().items()
            if count != other_updates[name] and not self._is_ignored(name)
        }
        record.changed |= updated
        self._undo_changes = lambda: all(before.restore(after, path) for path in changed) and not updated
        record.counted = {name: count - counts[name] for name, count in self._counts().items() if count != counts[name]}
        vars(owner).update(counts)

    def undo_changes(self) -> bool:
        """Those of the latest micro-batch that cannot be replayed. False if some cannot be undone either."""
        return self._undo_changes()

    def append(self, records: list[Record]) -> None:
        for record in records:
            for path, items in record.appended.items():
                list_at(self._owner, path).extend(items)

    def replay(self, records: list[Record], trains: bool) -> None:
        self.append(records)
        for name in self._counters:
            vars(self._owner)[name] += sum(record.counted.get(name, 0) for record in records)
        metrics = {name for record in records for name in record.metrics}
        for name in metrics:
            self._metrics.add(name, [record.metrics[name] for record in records if name in record.metrics])
        self.collected |= metrics
        for record in records:  # an evaluation that changes anything else runs on all ranks
            self.collected.update(map(dotted, record.appended), () if trains else record.changed)
        if trains:
            self._training_metrics |= metrics
            self._training_lists.update(path for record in records for path in record.appended)

    def state(self) -> dict[str, Any]:
        """What training has collected, as far as a checkpoint can hold it and still load with `weights_only`."""
        marks = self._snapshot().marks
        lists = [(path, marks[path].value) for path in sorted(self._training_lists & marks.keys(), key=dotted)]
        metrics = [(name, *self._metrics.state(name)) for name in sorted(self._training_metrics)]
        return {
            "lists": [
                (path, items.copy()) for path, items in lists if type(items) is list and _is_plain((path, items))
            ],
            "metrics": [each for each in metrics if _is_plain(each)],
            "counters": self._counts(),
        }

    def load(self, state: dict[str, Any], device: torch.device) -> None:
        state = map_tensors(lambda each: each.to(device), state)
        for path, items in state["lists"]:
            list_at(self._owner, path)[:] = items
            self._training_lists.add(path)
        for name, states, updates in state["metrics"]:
            if name in self._metrics.additive:
                self._metrics.load(name, states, updates)
                self._training_metrics.add(name)
        vars(self._owner).update(state["counters"])

    def _counts(self) -> dict[str, int]:
        return {name: getattr(self._owner, name) for name in self._counters}

    def _is_ignored(self, name: str) -> bool:
        return any(fnmatchcase(name, each) or name.startswith(f"{each}.") for each in self._ignored)


def _nothing_to_undo() -> bool:
    return True


def own_copy(value: Any) -> Any:
    """Its tensors as other ranks receive them, since sums round by the layout in memory."""
    return map_tensors(lambda each: each.detach().clone(memory_format=torch.contiguous_format), value)


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    def converted(path: nested.Path, leaf: Any) -> Any:
        return convert(leaf) if isinstance(leaf, Tensor) and leaf.layout == torch.strided else leaf

    return nested.map_leaves(converted, value) if nested.tensors(value, nested.children) else value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, Mapping) else value))
    return type(value) in (Tensor, int, float, bool, str, type(None))
