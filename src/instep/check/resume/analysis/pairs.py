"""A resumed run beside the unbroken one, aligned by their weights. No counter of the script's is trusted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from instep.check.resume import events
from instep.check.resume.analysis.records import TrainingRecord, TrainStep
from instep.report.places import Place

_ROUNDING = 1e-6  # a rate from a closed formula and one from a recurrence differ by less


class Aligned(NamedTuple):
    rank: int
    number: int  # among the resumed run's steps
    unbroken: TrainStep
    resumed: TrainStep


@dataclass(eq=False)
class Pair:
    unbroken: TrainingRecord
    resumed: TrainingRecord
    at: int  # how many steps the unbroken run had taken at the checkpoint

    @classmethod
    def align(cls, unbroken: TrainingRecord, resumed: TrainingRecord, saved_at: int) -> "Pair":
        """A checkpoint may be older than its files. If none of its weights came back, the step of the save is taken."""
        trained = resumed.steps[0].weights - unbroken.steps[0].weights
        shared = [len(trained & step.weights) for step in unbroken.steps]
        at = max(range(len(shared)), key=lambda at: (shared[at], -abs(at - saved_at)))
        pair = cls(unbroken, resumed, at)
        if len(pair):
            _leave_out_repeated_micro_batches(list(pair.steps(0)))
        return pair

    def __len__(self) -> int:
        return min(len(self.unbroken) - self.at, len(self.resumed))

    def steps(self, number: int | None = None) -> Iterator[Aligned]:
        """All that can be compared, or that one, on each rank."""
        for each in range(len(self)) if number is None else [number % len(self)]:
            for rank in sorted(self.unbroken.ranks.keys() & self.resumed.ranks.keys()):
                yield Aligned(rank, each, self.unbroken.ranks[rank][self.at + each], self.resumed.ranks[rank][each])

    @property
    def start(self) -> Aligned:
        return next(self.steps(0))

    @property
    def end(self) -> Aligned:
        return next(self.steps(-1))

    @property
    def has_trained_weights(self) -> bool:
        return bool((self.start.resumed.weights - self.unbroken.steps[0].weights) & self.start.unbroken.weights)

    @property
    def is_at_epoch_start(self) -> bool:
        return self.at in self.unbroken.epoch_starts

    @cached_property
    def load(self) -> Place | None:
        return load_place(self.resumed)

    @property
    def when(self) -> str:
        """The start of a finding's sentence."""
        second = "a second time, " if self.unbroken.first else ""
        return f"resumed {second}after step {self.at}"

    def inputs_of(self, step: Aligned) -> list[int]:
        """The resumed step's, without any trial forward pass at the start of the launch."""
        return step.resumed.inputs[-len(step.unbroken.inputs) :] if not step.number else step.resumed.inputs

    def has_same_inputs(self, step: Aligned) -> bool:
        """Of the first forward pass, since later ones may be given what the weights made of it."""
        return self.inputs_of(step)[:1] == step.unbroken.inputs[:1]

    @cached_property
    def trains_alike(self) -> bool:
        return all(
            step.unbroken.weights == step.resumed.weights and repr(step.unbroken.losses) == repr(step.resumed.losses)
            for step in self.steps()
        )

    @property
    def loss_difference(self) -> float:
        """The largest, relatively."""
        losses = [(sum(step.unbroken.losses), sum(step.resumed.losses)) for step in self.steps()]
        differences = (abs(one - other) / max(abs(one), abs(other)) for one, other in losses if one != other)
        return max((each if math.isfinite(each) else 1.0 for each in differences), default=0.0)

    def other_settings(self, tolerance: float = _ROUNDING) -> Iterator[tuple[Aligned, tuple[str, str]]]:
        for step in self.steps():
            for key, value in step.unbroken.settings.items():
                if not math.isclose(value, step.resumed.settings.get(key, value), rel_tol=tolerance):
                    yield step, key


def _leave_out_repeated_micro_batches(first: list[Aligned]) -> None:
    """A launch's first step may end by computing some rank's micro-batch again, as `Exact.verify` does."""
    losses = {loss for step in first for loss in step.unbroken.losses}
    states = {draw.state for step in first for draws in step.unbroken.draws.values() for draw in draws}
    for _, _, ours, theirs in first:
        count = len(ours.losses)
        if theirs.losses[:count] != ours.losses or not theirs.losses[count:] or {*theirs.losses[count:]} - losses:
            continue
        del theirs.losses[count:], theirs.inputs[len(ours.inputs) :], theirs.rows[len(ours.rows) :]
        for site, draws in theirs.draws.items():
            while len(draws) > len(ours.draws.get(site, draws)) and draws[-1].state in states:
                draws.pop()


def load_place(resumed: TrainingRecord) -> Place | None:
    """Where the checkpoint itself is read, and not a file that only points to it."""
    read = {each.path for each in resumed.of(events.Read)}
    loads = [each for each in resumed.of(events.Deserialized) if each.path in read or not each.path]
    places = [each.place for each in loads] + [each.place for each in resumed.of(events.Read)]
    return next(filter(None, places), None)


def span(first: int, count: int) -> str:
    """Steps that are counted from 0, as a user counts them."""
    return f"step {first + 1}" if count == 1 else f"steps {first + 1}-{first + count}"
