"""A launch's topology, with the trace of each rank in its groups. Every rule across ranks takes its ranks from here."""

from instep.check import events
from instep.check.analysis.rank_trace import RankTrace
from instep.instrument.topology import Exchange, ModelLayout, RankEvidence, Topology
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
        self.model_parallel, self.same_inputs, self.pipelines = (
            [[by_rank[rank] for rank in group] for group in kind if len(group) > 1]
            for kind in (topology.model_parallel, topology.same_inputs, topology.pipelines)
        )
        self.is_model_parallel = bool(self.model_parallel)

    @property
    def gap(self) -> str:
        """Why `unexplained` ranks cannot be judged."""
        others, group = (phrases.ranks(trace.number for trace in each) for each in (self.unexplained, self.largest))
        return (
            f"both the weights and the data of {others} differ from those of {group}, "
            "so instep cannot tell what they should share; if they are meant as replicas, start them from the same "
            "weights, and if they split a model, give them the same batches"
        )


def _evidence(trace: RankTrace) -> RankEvidence:
    steps, first = trace.rank.of(events.Stepped), trace.iterations[:1]
    forwards = [forward for iteration in first for forward in iteration.forwards]
    return RankEvidence(
        rank=trace.number,
        layouts=trace.rank.of(ModelLayout),
        initial_weights=[each.weights for each in trace.rank.of(events.Parts)],
        stepped_weights=steps[0].weights if steps else None,
        first_gradients={digest for step in steps for digest in step.each_gradient},
        batches=[batch.digest for each in trace.of("train") for batch in each.delivered],
        inputs=[iteration.forwards[0].inputs for iteration in trace.iterations if iteration.forwards],
        losses=[iteration.backward.loss for iteration in trace.iterations],
        draws=[draw.state for iteration in first for draw in iteration.draws if draw.during == "forward"],
        exchanges=trace.rank.of(Exchange),
        input_rows={rows for forward in forwards for rows in (*forward.sizes, forward.positions)},
        sequence_positions=[at for each in trace.rank.of(events.SequenceSlice) for at in each.positions],
    )
