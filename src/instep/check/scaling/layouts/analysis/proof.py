"""Whether the forward pass proves a layout, and if it does not, which parameters' arrangement may be the reason."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.layouts import events
from instep.check.scaling.layouts.analysis.gradients import factor_between, is_close
from instep.check.scaling.layouts.analysis.layout import Axis, Layout, Sections
from instep.check.scaling.layouts.analysis.traces import Site, Trace, Traces, gradient_pair

MOST_SECTIONS = 4

# Each sums over a dimension of its input, so that its result shows whether that was arranged as its weight is.
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "embedding"}
_SUMMED_DIM = {"linear": 1, "embedding": 0}
_FEWEST_VALUES = 3  # of a gradient, for it to be telling that it is a multiple of another
_FEWEST_AGREEING = 0.25  # of the values behind a loss; the rest may be partial sums

Fit = Literal["multiple", "reweighted", "other"]


@dataclass(frozen=True)
class FirstDifference:
    number: int  # of one process's first value that no rank computes
    in_loss: bool = False  # the model's outputs agree, and the gradients that the loss gives them do not
    is_reweighted: bool = False  # those are right up to a factor, which is not the same for all


def divergence(traces: Traces) -> FirstDifference | None:
    matched, trace = traces.reference, traces.reference.trace
    readers = (each for each in matched.unexplained if trace.reads(each) and len(trace.values[each]) > 1)
    inside = set(trace.ancestors(readers))
    if first := [each for each in matched.unexplained if each in inside][:1]:
        return FirstDifference(first[0])
    # Each rank's loss may rightly be another number, so from here on the gradients are compared.
    unexplained = set(matched.unexplained)
    factors: dict[object, list[float]] = defaultdict(list)
    for start in matched.unexplained[::-1]:
        earlier = trace.ancestors([start], lambda each: each not in matched.explained)
        if not unexplained.isdisjoint(earlier[:-1]):
            continue
        known = trace.ancestors([start], lambda each: _fit(traces, each) is None)
        for number, (fit, found) in ((each, result) for each in known[::-1] if (result := _fit(traces, each))):
            later = trace.descendants(trace.consumers[number], lambda each: _fit(traces, each) is None)
            if any((result := _fit(traces, each)) and result[0] != "multiple" for each in later):
                continue
            seen = factors[trace.site(number), trace.site(start)]
            seen += found
            if fit != "multiple" or not all(is_close(seen[0], each) for each in seen):
                return FirstDifference(start, in_loss=True, is_reweighted=fit != "other")
            break
    return None


def _fit(traces: Traces, number: int) -> tuple[Fit, list[float]] | None:
    """How the ranks' gradients of this value compare with one process's, and the factors. None if that is unknown."""
    trace = traces.reference.trace
    expected = trace.gradients.get(number)
    if expected is None or np.count_nonzero(np.nan_to_num(expected)) < _FEWEST_VALUES:
        return None
    if not traces.reference.agrees(number):
        return None
    totals: dict[Site, np.ndarray] = defaultdict(lambda: np.full(len(expected), np.nan))
    each_factor: dict[Site, list[float | None]] = defaultdict(list)
    for overlap in traces.reference.overlaps(number):
        if pair := gradient_pair(trace, number, overlap):
            site, theirs = overlap.trace.site(overlap.number), overlap.trace.gradients[overlap.number][overlap.theirs]
            totals[site][overlap.own] = np.nan_to_num(totals[site][overlap.own]) + theirs
            each_factor[site].append(factor_between(pair[1], pair[0]))
    known = {site: np.isfinite(total) & np.isfinite(expected) for site, total in totals.items()}
    most = max((each.sum() for each in known.values()), default=0)
    if most < _FEWEST_VALUES:
        return None
    sites = [site for site, each in known.items() if each.sum() == most][::-1]
    for site in sites:
        if factor := factor_between(totals[site][known[site]], expected[known[site]]):
            return "multiple", [factor]
    is_reweighted = any(len(each_factor[site]) > 1 and all(each_factor[site]) for site in sites)
    return "reweighted" if is_reweighted else "other", []


def saw_all_samples(traces: Traces) -> bool:
    """That one process's values are among the ranks' does not show that it computed all of theirs."""
    for matched in traces.ranks:
        for root in (each for each in matched.trace.roots if matched.trace.nodes[each].name == "backward"):
            known = [found for each in matched.trace.ancestors([root]) if (found := matched.agrees(each)) is not None]
            if sum(known) < _FEWEST_AGREEING * len(known):
                return False
    return True


def is_shown(traces: Traces, target: str) -> bool:
    """Whether the forward pass agreed after this parameter was applied."""
    matched = traces.reference
    return any(target in matched.trace.reads(each) for each in matched.explained)


def suspects(traces: Traces, layout: Layout, found: FirstDifference) -> set[str]:
    """The parameters whose guessed arrangement bears on a divergence, and which nothing before it has proven."""
    matched, trace = traces.reference, traces.reference.trace
    starts = trace.descendants([found.number], lambda each: not trace.reads(each))
    starts = starts[: next((index for index, each in enumerate(starts) if trace.reads(each)), 0) + 1]

    def is_product(number: int) -> bool:
        return number in matched.explained and trace.nodes[number].name in _PRODUCTS and bool(trace.reads(number))

    targets = set()
    for number in trace.ancestors(starts, lambda each: not is_product(each)):
        node = trace.nodes[number]
        for target in trace.reads(number) & layout.by_target.keys():
            lengths = {dim: axis[1] for dim, (axis, _) in layout.splits_of(target).items()}
            if is_product(number):
                summed = _SUMMED_DIM.get(node.name) if len(layout.by_target[target][0].target.shape) == 2 else None
                lengths = {dim: each for dim, each in lengths.items() if dim != summed and each in node.shape}
            is_unproven = number not in matched.explained and not matched.overlaps(number)
            if lengths or is_unproven:
                targets.add(target)
    return targets


def flattening(
    traces: Traces, layout: Layout, found: FirstDifference, targets: set[str]
) -> dict[str, events.Flattening]:
    """Weights with which every arrangement of these parameters gives the same model.

    One that the first differing operation applies may also be stored transposed, unless it starts as on one process.
    """
    flat: dict[str, events.Flattening] = {}
    nearest = traces.reference.trace.reads(found.number)
    for target in targets:
        first = layout.by_target[target][0]
        is_square = len(set(first.target.shape)) < len(first.target.shape)
        may_be_transposed = is_square and target in nearest and not layout.starts_alike([target])
        dims = tuple(range(len(first.target.shape)) if may_be_transposed else layout.splits_of(target))
        family = [target]
        if layout.is_reorderable(target):
            alike = (
                each for each in layout.parts if (each.family, each.target.shape) == (first.family, first.target.shape)
            )
            family = sorted({each.piece.target for each in alike})
        for each in family if dims or len(family) > 1 else ():
            flat[each] = events.Flattening(family[0], (*dims, *(flat[each].dims if each in flat else ())))
    return flat


def cut_sections(reference: ScalingRecords, layout: Layout) -> dict[Axis, Sections]:
    """The sections into which one process takes a sharded weight, or its product, apart."""
    trace, starts = Trace(reference, 0), defaultdict(set)
    for cut in reference.of(events.SlicedView):
        sources = trace.ancestors([cut.number], lambda each: trace.nodes[each].name not in _PRODUCTS)
        for target in {key for each in sources[-MOST_SECTIONS:] for key in trace.reads(each) | trace.weights[each]}:
            for axis, count in layout.splits_of(target).values():
                if axis[1] in (cut.size, cut.size * cut.stride):
                    starts[axis, count].add(cut.start * axis[1] // cut.size)
    found = {}
    for (axis, count), each in starts.items():
        sections = tuple(end - start for start, end in pairwise(sorted({0, *each, axis[1]})))
        if 1 < len(sections) <= MOST_SECTIONS and not any(size % count for size in sections):
            found[axis] = sections
    return found


def equal_sections(axis: Axis, shards: int) -> list[Sections]:
    return [(axis[1] // count,) * count for count in range(2, MOST_SECTIONS + 1) if not axis[1] % (count * shards)]
