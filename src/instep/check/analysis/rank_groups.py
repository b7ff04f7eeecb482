"""A launch's topology, with the trace of each rank in its groups. Every rule across ranks takes its ranks from here."""

from instep.check import events
from instep.check.analysis.rank_trace import RankTrace
from instep.instrument.topology import GradientGroup, ModelLayout, RankEvidence, Topology
from instep.report import phrases


class RankGroups:
    def __init__(self, traces: list[RankTrace]) -> None:
        training = [trace for trace in traces if trace.iterations] or traces[:1]
        topology = Topology.of([_evidence(trace) for trace in training])
        by_rank = {trace.number: trace for trace in traces}
        groups = dict.fromkeys(map(topology.data_parallel_group, by_rank))
        self.data_parallel = [[by_rank[rank] for rank in group] for group in groups]
        self.largest = [by_rank[rank] for rank in topology.largest_group]
        self.unexplained = [by_rank[rank] for rank in topology.unexplained]

    @property
    def gap(self) -> str:
        """Why `unexplained` ranks cannot be judged."""
        others, group = (phrases.ranks(trace.number for trace in each) for each in (self.unexplained, self.largest))
        return (
            f"both the weights and the data of {others} differ from those of {group}, "
            "so instep cannot tell what they should share; if they are meant as replicas, start them from the same "
            "weights, and otherwise check with data parallelism alone"
        )


def _evidence(trace: RankTrace) -> RankEvidence:
    steps = trace.rank.of(events.Stepped)
    return RankEvidence(
        rank=trace.number,
        layouts=[ModelLayout((GradientGroup(each.ranks, each.sharded),)) for each in trace.rank.of(events.Wrapper)],
        initial_weights=[each.weights for each in trace.rank.of(events.Parts)],
        stepped_weights=steps[0].weights if steps else None,
        first_gradients={digest for step in steps for digest in step.each_gradient},
        batches=[batch.digest for each in trace.of("train") for batch in each.delivered],
        inputs=[iteration.forwards[0].inputs for iteration in trace.iterations if iteration.forwards],
        losses=[iteration.backward.loss for iteration in trace.iterations],
    )
