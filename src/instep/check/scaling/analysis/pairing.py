"""Which steps can be compared, and how one process should take the ranks' batches."""

from collections.abc import Sequence

from instep.check import events as check_events
from instep.check.analysis.rank_groups import RankGroups
from instep.check.analysis.rank_trace import rank_traces
from instep.check.launch_events import Rank, Run
from instep.check.scaling import events as scaling_events
from instep.check.scaling.analysis import NoVerdict, differences
from instep.check.scaling.analysis.differences import RankSteps
from instep.check.scaling.launch_events import ScalingRecords
from instep.instrument.topology import Exchange

_MOST_BACKWARDS_A_BATCH = 5  # as a GAN's critic makes; with more, the loader does not feed the training


class NotReplicas(NoVerdict):
    """The ranks do not all hold and train the same whole model."""


def is_model_parallel(run: Run) -> bool:
    """Whether the topology has ranks that work on one batch together, or send tokens to each other's experts."""
    exchanges = run.everywhere(Exchange)
    has_experts = any(each.carries == "activations" and each.op == "all_to_all" for each in exchanges)
    has_stages = any(each.library == "pipelining" for each in exchanges)
    return has_experts or has_stages or RankGroups(rank_traces(run)).is_model_parallel


def batch_source_of(rank: Rank) -> scaling_events.BatchSource:
    if any(loader.exact for loader in rank.of(check_events.LoaderInfo)):
        return "none"  # Exact reads the same global batches on any number of ranks
    fed, delivered = [], False
    for event in rank.events:
        if isinstance(event, check_events.Delivered):
            delivered = True
        elif isinstance(event, check_events.Backward):
            fed.append(delivered)
            delivered = False
    return "loader" if _MOST_BACKWARDS_A_BATCH * sum(fed) > len(fed) else "rows"


def steps_together(recording: ScalingRecords) -> int:
    """How many steps the ranks took as replicas. Once one runs out of data under `join()`, they count apart."""
    weights: dict[int, set[tuple[str, str, int]]] = {}
    for event in recording.of(scaling_events.Weights):
        whole = (piece for piece in event.pieces if piece.trained and piece.start is None)
        if event.moment.startswith("training"):
            weights.setdefault(event.step, set()).update((event.moment, each.name, each.digest) for each in whole)
    for number, ranks in enumerate(recording.steps):
        held = weights.get(number, set())
        if len({each[:2] for each in held}) < len(held):
            reason = "the ranks hold different weights, so one process cannot be compared with them all"
        elif not differences.agree(ranks, "final"):
            reason = "the ranks step with different gradients, so they do not train one model together"
        elif len({step.backwards for step in ranks}) > 1:
            reason = "the ranks make different numbers of backward passes in one step"
        else:
            continue
        if not number:
            raise NotReplicas(reason)
        return number
    return len(recording.steps)


def micro_batches_wanted(recording: ScalingRecords, reference: ScalingRecords) -> int:
    """More than one where the script keeps its global batch by accumulating more on fewer ranks."""
    if not reference.steps:
        return recording.world
    ours, theirs = recording.steps[0][0], reference.steps[0][0]
    if theirs.backwards <= ours.backwards or cuts_its_batches(recording, reference):
        return 1
    wanted = theirs.backwards / max(ours.backwards, 1)
    # An epoch that ended early may have cut the step short.
    return next(
        (
            micro_batches
            for micro_batches in range(2, recording.world + 1)
            if not recording.world % micro_batches and micro_batches >= wanted
        ),
        1,
    )


def steps_alike(recording: ScalingRecords, reference: ScalingRecords, micro_batches: int, most: int) -> int:
    """How many of the first steps the reference built from as many batches as the ranks did."""
    if cuts_its_batches(recording, reference):
        return min(most, len(reference.steps))
    pairs = list(zip(recording.steps[:most], reference.steps, strict=False))
    alike = (theirs.backwards == micro_batches * ours[0].backwards for ours, (theirs,) in pairs)
    return next((number for number, same in enumerate(alike) if not same), len(pairs))


def same_inputs(ranks: RankSteps, reference: RankSteps) -> bool:
    return sum(step.inputs for step in ranks) % (1 << 64) == reference[0].inputs


def cuts_its_batches(recording: ScalingRecords, reference: ScalingRecords) -> bool:
    """The script loads as many batches either way, and splits each into as many pieces as it needs."""
    pairs: Sequence[tuple[RankSteps, RankSteps]] = list(zip(recording.steps, reference.steps, strict=False))
    same_loads = all(len(ours[0].batches) == len(theirs[0].batches) for ours, theirs in pairs)
    return same_loads and any(
        ours[0].batches and theirs[0].backwards > len(theirs[0].batches) for ours, theirs in pairs[:1]
    )
