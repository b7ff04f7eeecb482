"""How to shorten a job so that it saves early and often, from what its first launch showed."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from instep.check import events as check_events
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.launch.plan import Limits, Resumable
from instep.check.launch.supervisor import Launch
from instep.check.launch_events import Rank
from instep.check.resume import events
from instep.check.resume.analysis import source
from instep.check.resume.analysis.records import TrainingRecord, read_files
from instep.check.shorten import limits

# With a save after every second step, an epoch of six has two saves in its middle and one at its end.
_PERIOD, _EPOCH, _HEAVY_EPOCH = 2, 6, 4
_CUT_EPOCH = 8  # a loop of fewer steps is not taken for an epoch
_EPOCHS_IN_ALL = 9  # of all launches together
_SECONDS_A_STEP = 660.0  # a save every ten minutes then comes after each step, and an hourly one after six
_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Plan:
    limits: Limits
    epoch: int  # in steps; where epochs are not shortened, only the unit in which the launches are measured
    is_minimal: bool = False  # the job is so heavy that it is resumed once, for two steps
    conditions: events.Conditions = events.Conditions()  # noqa: RUF009

    @property
    def resumable(self) -> Resumable:
        assert self.limits.resumable
        return self.limits.resumable

    @property
    def last_checkpoint(self) -> int:
        return self.epoch if self.is_minimal else 2 * self.epoch + 1

    @property
    def unbroken_steps(self) -> int:
        """Past the end of the epoch after the last checkpoint, which is when a lost scheduler of epochs shows."""
        return self.epoch + 2 if self.is_minimal else 3 * self.epoch + 3

    @property
    def resumed_steps(self) -> int:
        return 2 if self.is_minimal else 2 * self.epoch + 2

    def changed(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, limits=replace(self.limits, resumable=replace(self.resumable, **changes)))


class Planner:
    def __init__(self, first: Launch, bounds: Limits) -> None:
        self._first, self._bounds = first, bounds
        self._backwards, self._batches, self._steps = max(map(_iteration, first.ranks))
        self._passes = [each for rank in first.ranks for each in RankTrace(rank).of("train")]
        self._is_light = bounds.head >= limits.LIGHT.head
        self._epoch = _EPOCH if self._is_light else _HEAVY_EPOCH
        forwards = _EPOCHS_IN_ALL * self._epoch * self._backwards
        self._is_minimal = first.work_for(forwards) > limits.MOST_WORK_IN_FULL
        self._period = 1 if self._is_minimal else _PERIOD

    def usual(self) -> Plan:
        kinds = {
            event.kind
            for recorded in read_files(self._first.directory).values()
            for event in recorded
            if isinstance(event, events.DatasetKind)
        }
        resumable = Resumable(
            period=self._period,
            batches_a_step=self._batches,
            intervals=self._intervals(with_divisors=False),
            lengths=dict(filter(None, map(self._shown_length, self._passes))),
            dataset_kinds=tuple(sorted(kinds)),
        )
        samples = None if self._is_light else self._bounds.samples
        bounds = replace(self._bounds, epochs=_UNLIMITED, steps=_UNLIMITED, samples=samples, finishes=False)
        bounds = replace(bounds, whole=bounds.whole or limits.LIGHT.whole, resumable=resumable)
        return Plan(bounds, (2 if self._is_minimal else self._epoch) * self._steps, self._is_minimal)

    def bolder(self, plan: Plan) -> Plan:
        """For a job that has not saved: also by the clock, and by an interval that may be the length of an epoch."""
        return plan.changed(intervals=self._intervals(with_divisors=True), seconds_a_step=_SECONDS_A_STEP / self._steps)

    def with_cut_epochs(self, plan: Plan) -> Plan:
        """For a job that saves only after an epoch that has stayed long."""
        batches = _CUT_EPOCH * self._batches
        bounds = replace(plan.changed(cuts_epochs=True).limits, whole=batches, head=batches - 1)
        return Plan(bounds, _CUT_EPOCH * self._steps, plan.is_minimal)

    def uncut(self, plan: Plan) -> tuple[Plan, int]:
        """With whole batches and epochs, for a finding that cutting them may have caused; and its longest run."""
        epoch = plan.epoch
        if plan.resumable.cuts_epochs:
            lengths = [each.began.batches or 0 for each in self._passes]
            lengths += [each.iterations for each in self._first.run.everywhere(check_events.Skipped)]
            epoch = max(-(-max(lengths, default=0) // self._batches) * self._steps, epoch)
        bounds = replace(plan.changed(cuts_epochs=False).limits, samples=None)
        whole = dataclasses.replace(plan, limits=bounds, epoch=epoch)
        return whole, whole.unbroken_steps * self._batches

    def knows_real_length(self, unbroken: TrainingRecord) -> bool:
        """Whether the script has worked out the length of an epoch from something other than the dataset's size."""
        passes = [each.source for each in unbroken.steps if each.source and each.has_indices]
        if any(len(each.delivered) > (each.began.batches or _UNLIMITED) for each in passes):
            return True  # its sampler was given a number
        long = [each.began.batches or 0 for each in self._passes if self._shown_length(each)]
        lengths = {(length - less) // size for length in long for less in (0, 1) for size in (1, self._batches)}
        lengths -= {*range(self._epoch * self._batches + 1)}
        return any(each.number in lengths and source.is_quotient(each) for each in unbroken.steps[0].variables.values())

    def _intervals(self, with_divisors: bool) -> dict[str, int]:
        """Each gets as many counts as there are in one period, so all of them end together, and at a whole step."""
        backwards: dict[str, float] = {}
        for each in self._first.run.everywhere(check_events.Interval):
            if with_divisors or not each.is_divisor:
                backwards[each.site] = max(backwards.get(each.site, 0), each.backwards)
        return {site: max(round(self._period * self._backwards / each), 1) for site, each in backwards.items()}

    def _shown_length(self, each: LoaderPass) -> tuple[int, int] | None:
        size, batches, wanted = each.loader.size, each.began.batches, self._epoch * self._batches
        if not size or not batches or batches <= wanted:
            return None
        shares = max(round(size / (batches * each.batch_size)), 1)  # how many ranks divide it
        return size, wanted * each.batch_size * shares


def _iteration(rank: Rank) -> tuple[int, int, int]:
    """The most backward passes, batches and steps from one step of the first optimizer to its next."""
    counts, most, is_due = [0, 0, 0], [1, 1, 1], False
    for event in rank.events:
        counts[0] += isinstance(event, check_events.Backward)
        is_due |= isinstance(event, check_events.Backward)
        counts[1] += isinstance(event, check_events.Delivered)
        if isinstance(event, check_events.Stepped) and is_due:
            counts[2], is_due = counts[2] + 1, False
            if event.optimizer == _first_optimizer(rank):
                counts[1] = min(counts[:2])
                most, counts = list(map(max, most, counts)), [0, 0, 0]
    return most[0], most[1], most[2]


def _first_optimizer(rank: Rank) -> int:
    return next(each.optimizer for each in rank.events if isinstance(each, check_events.Stepped))
