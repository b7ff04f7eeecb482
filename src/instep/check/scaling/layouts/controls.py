"""Rules out that a difference comes from the comparison itself, before a line is blamed."""

import math

import numpy as np

from instep.check.scaling import events as scaling_events
from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.analysis.traced_step import batch_growth_of
from instep.check.scaling.layouts.analysis.batches import Batches, batch_sites
from instep.check.scaling.layouts.analysis.gradients import IterationGradients, PieceStep, is_close, norm
from instep.check.scaling.layouts.experiments import LARGE_LOSS, Experiments, Trial
from instep.instrument import precision
from instep.report.places import line


def require_same_inputs(experiments: Experiments, trial: Trial, faulty: IterationGradients) -> None:
    ranks = Batches(trial.ranks, experiments.batches.site)
    if ranks.site.startswith("loader"):
        pairs = [(ranks, experiments.batches_of(trial.reference))]
    else:  # one process may read its own samples, and be given the ranks' only where they become a batch
        sites = batch_sites(trial.ranks, has_loader=False) or [ranks.site]
        pairs = [(Batches(trial.ranks, site), Batches(trial.reference, site)) for site in sites]
    for number in range(faulty.number + 1):
        if all(ours.checksum(experiments.leaders, number) != theirs.checksum([0], number) for ours, theirs in pairs):
            raise NoVerdict(
                f"one process did not take the same samples as the ranks in step {number}; "
                "with --against, give it arguments that keep the global batch"
            )
    verified = {each.place for loads in ranks.loads(experiments.leaders[0]) for each in loads}
    for each in trial.reference.of(scaling_events.Unjoinable):
        if each.place not in verified:
            raise NoVerdict(f"at {line(each.place)} {each.what}")
    for step in faulty.pieces:
        if not np.allclose(*step.weights("before"), rtol=1e-9, atol=1e-12):
            raise NoVerdict(f"the script changes `{step.part.name}` between the forward pass and the step")


def require_float64(trial: Trial) -> None:
    if rounded := trial.ranks.feature("lower-precision") or trial.reference.feature("lower-precision"):
        raise NoVerdict(f"the gradients differ, but {line(rounded.place)} does not run in float64")


def require_replayed_draws(experiments: Experiments, trial: Trial, faulty: IterationGradients) -> None:
    other = experiments.rearranged(trial, trial.layout, redraws=True, samples=0, iterations=faulty.number + 1)
    redrawn = {each.part.piece: each.expected for found in other.iterations[faulty.number :] for each in found.pieces}
    for step in faulty.pieces:
        if not step.distance(redrawn.get(step.part.piece, 0 * step.expected), step.expected) <= precision.FLOAT64_NOISE:
            raise NoVerdict("the gradients differ, but they depend on random values that one process cannot be given")


def require_no_fixed_divisor(trial: Trial, step: PieceStep) -> None:
    """One process, with its larger batch, may divide by a number that is written for one rank's."""
    if (sizes := batch_growth_of(trial.reference)) and is_close(step.factor, sizes.own / sizes.joined):
        trace = trial.traces.reference.trace
        for node in (trace.nodes[each] for each in sorted(trace.live) if "div" in trace.nodes[each].name):
            if not node.shape and any(each % sizes.own == 0 and each % sizes.joined for each in node.numbers):
                raise NoVerdict(f"{line(next(iter(node.stack), None))} may divide by the size of one rank's batch")


def is_scaled_unevenly(faulty: IterationGradients) -> bool:
    """Whether the scaling of the loss seems to have reached a gradient on one side only."""
    sizes = [(norm(each.gradient), norm(each.expected)) for each in faulty.wrong]
    return any(min(each) and max(each) / min(each) > math.sqrt(LARGE_LOSS) for each in sizes)
