"""One pass over an evaluation loader. The ranks take its batches in turn, and all of them then see every result."""

import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any

from instep.exact.errors import SharedError, some
from instep.exact.order import Cursor
from instep.exact.trainers.effects import Record
from instep.exact.trainers.job import Job
from instep.exact.trainers.micro_batches import Group, GroupReader

Evaluate = Callable[[Any, int], Any]  # takes a batch and its index

_NOT_SHARED = (
    "evaluating a batch changes {}, so every rank evaluates every batch. To split the work among the ranks, collect "
    "values with `log`, in a list or in a torchmetrics metric, or pass the name in make_exact(trainer, "
    "ignore_buffers=[...])"
)
_CHANGED_LATE = (
    "evaluating batch {} changed {}, which earlier batches had left alone, and the other ranks did not see that. Pass "
    "make_exact(trainer, share_evaluation=False), or its name in ignore_buffers=[...] if it changes no result"
)


class Evaluation:
    """All ranks run the first batch. If that changes something that cannot be replayed, they run the others too."""

    def __init__(self, job: Job, reader: GroupReader, may_share: bool = True) -> None:
        self.job, self._reader = job, reader
        self.is_shared = may_share and job.options.share_evaluation and job.engine.channel.size > 1
        job.progress.evaluations += 1
        self.name = f"evaluation {job.progress.evaluations} after step {job.progress.step}"

    def __iter__(self) -> Iterator["Turn"]:
        groups = self._reader.read(Cursor(), self.name, chain([1], repeat(self.job.engine.channel.size)))
        for group, following in pairwise(chain(groups, [None])):
            assert group is not None
            current = _Round(self, group)
            for place in range(len(group.samples)):
                yield Turn(current, place, following is None and place + 1 == len(group.samples))

    def run(self, function: Evaluate, batch: Any, index: int) -> Record:
        engine, alone = self.job.engine, self.is_shared and index > 0
        with engine.channel.reporting_errors(), engine.running(engine.callers.used_at(sys._getframe())):
            if alone:
                engine.monitor.begin(compare_values=False)
            engine.reseed(self.name, index)
            try:
                with self.job.effects.recording(everywhere=self.is_shared and not alone) as record:
                    record.output = function(batch, index)
            finally:
                engine.statistics.rewind()
            if alone:
                engine.monitor.end()
        return record

    def stop_sharing(self, names: list[str]) -> None:
        self.is_shared = False
        if not self.job.engine.channel.rank:
            warnings.warn(_NOT_SHARED.format(some(names)), stacklevel=1)


class _Round:
    """Consecutive batches, at most one for each rank."""

    def __init__(self, evaluation: Evaluation, group: Group) -> None:
        self.evaluation, self._job, self.samples = evaluation, evaluation.job, group.samples
        self.first = group.info.position + 1 - len(group.samples)
        self._own = dict(zip(group.own, group.batches, strict=True))
        self._place = f"batch {self.first} of {evaluation.name}"
        self._batches: list[Any] | None = None
        self._records: list[Record] | None = None

    def batch(self, place: int) -> Any:
        if self._batches is None:
            self._batches = self._job.in_order(f"sharing {self._place}", self._own)
        return self._batches[place]

    def record(self, function: Evaluate, place: int) -> Record:
        evaluation = self.evaluation
        if evaluation.is_shared and self.first and self._records is None:
            self._share(function)
        if self._records is not None:
            return self._records[place]
        record = evaluation.run(function, self.batch(place), self.first + place)
        if evaluation.is_shared and any(everyone := self._job.gather(self._place, [*record.changed])):
            evaluation.stop_sharing(max(everyone, key=len))
        return record

    def _share(self, function: Evaluate) -> None:
        own = {place: self.evaluation.run(function, batch, self.first + place) for place, batch in self._own.items()}
        records = self._job.in_order(self._place, own)
        if not any(record.changed for record in records):
            self._records = records
            return
        place, names = next((place, [*record.changed]) for place, record in enumerate(records) if record.changed)
        is_undone = not own or (len(own) == 1 and self._job.effects.undo_changes())
        if not all(self._job.gather(f"undoing {self._place}", is_undone)):
            raise SharedError(_CHANGED_LATE.format(self.first + place, some(names)))
        self.evaluation.stop_sharing(names)


class Turn:
    """Stands for a batch in the framework's loop. All ranks call its methods together."""

    def __init__(self, batches: _Round, place: int, is_last: bool) -> None:
        self._round, self._place, self.is_last = batches, place, is_last
        self.index, self.samples = batches.first + place, batches.samples[place]
        self.is_first_of_group = not place

    def batch(self) -> Any:
        """From the rank that loaded it."""
        return self._round.batch(self._place)

    def reseed(self, moment: str) -> None:
        """For the script's draws around this batch."""
        self._round.evaluation.job.reseed(self._round.evaluation.name, moment, self.index)

    def evaluate(self, function: Evaluate) -> Record:
        """The function's record for this batch, with its effects replayed."""
        record = self._round.record(function, self._place)
        self._round.evaluation.job.effects.replay([record], trains=False)
        self.reseed("after")
        return record
