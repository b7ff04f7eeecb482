"""Which ranks train the same weights, and so should divide the data and have random streams of their own."""

from dataclasses import dataclass
from itertools import combinations

from instep.check import events
from instep.check.analysis.rank_trace import RankTrace
from instep.report import phrases


@dataclass
class DataParallelGroup:
    group: list[RankTrace]  # the largest data-parallel group; it is one rank where there is no data parallelism
    unrelated: list[RankTrace]  # ranks that train other weights, and on other data than any rank of the group

    @classmethod
    def of(cls, traces: list[RankTrace]) -> "DataParallelGroup":
        """Under model parallelism each other group gets the same data, so what holds for one holds for all."""
        training = [trace for trace in traces if trace.iterations] or traces[:1]
        groups = {trace.number: {trace.number} for trace in training}
        for one, other in combinations(training, 2):
            if other.number not in groups[one.number] and _are_replicas(one, other):
                joined = groups[one.number] | groups[other.number]
                groups |= dict.fromkeys(joined, joined)
        largest = max(groups.values(), key=len)
        group = [trace for trace in training if trace.number in largest]
        others = [trace for trace in training if trace.number not in largest]
        return cls(group, [trace for trace in others if not any(_have_same_data(trace, each) for each in group)])

    @property
    def gap(self) -> str:
        unrelated, group = ([trace.number for trace in each] for each in (self.unrelated, self.group))
        return (
            f"both the weights and the data of {phrases.ranks(unrelated)} differ from those of {phrases.ranks(group)}, "
            "so instep cannot tell what they should share; if they are meant as replicas, start them from the same "
            "weights, and otherwise check with data parallelism alone"
        )


def _are_replicas(one: RankTrace, other: RankTrace) -> bool:
    if any(other.number in each.ranks for each in one.rank.of(events.Wrapper)):
        return True
    mine, theirs = ([step.weights for step in trace.rank.of(events.Step)[:1]] for trace in (one, other))
    if mine and mine == theirs and not one.rank.of(events.Wrapper):
        return True
    # Equal gradients from different data have been reduced, as those of the layers around parallel experts are.
    reduced = _first_gradients(one) & _first_gradients(other)
    if reduced and not _have_same_data(one, other):
        return True
    # ZeRO steps a shard of the weights on each rank, and local SGD lets them diverge, but all start from the same.
    mine, theirs = ([each.weights for each in trace.rank.of(events.Parts)] for trace in (one, other))
    if not mine or any(a != b for a, b in zip(mine, theirs, strict=False)):
        return False
    if not _have_same_data(one, other):
        return True
    has_same_losses = all(
        a.backward.loss == b.backward.loss for a, b in zip(one.iterations, other.iterations, strict=False)
    )
    return has_same_losses and not one.rank.of(events.Wrapper)


def _first_gradients(trace: RankTrace) -> set[int]:
    return {digest for step in trace.rank.of(events.Step) for digest in step.each_gradient}


def _have_same_data(one: RankTrace, other: RankTrace) -> bool:
    """The same batches from their loaders, or the same inputs to their models, as after a broadcast."""
    return any(
        mine and theirs and all(a == b for a, b in zip(mine, theirs, strict=False))
        for mine, theirs in zip(_data(one), _data(other), strict=True)
    )


def _data(trace: RankTrace) -> tuple[list[int], list[int]]:
    batches = [batch.digest for each in trace.of("train") for batch in each.delivered]
    return batches, [forward.inputs for iteration in trace.iterations for forward in iteration.forwards[:1]]
