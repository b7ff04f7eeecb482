"""Names the line at which the ranks' forward pass becomes another model than one process's."""

import numpy as np

from instep.check.scaling.analysis.traced_step import ScalingCause
from instep.check.scaling.layouts.analysis.proof import FirstDifference
from instep.check.scaling.layouts.analysis.traces import Trace, Traces
from instep.instrument import sketches
from instep.report.places import Place


def noted(stack: tuple[Place, ...], note: str) -> list[tuple[Place | None, str]]:
    return [*((place, note) for place in stack[:1]), *((place, "called from here") for place in stack[1:3])]


def cause_of(traces: Traces, found: FirstDifference) -> ScalingCause:
    trace = traces.reference.trace
    own, number = _on_a_rank(traces, found.number)
    node = own.nodes[number]
    if found.is_reweighted:
        message = "each slice or micro-batch divides its loss by its own count, so tokens weigh differently"
        fix = "sum the loss, and divide by the count over all slices, micro-batches and replicas"
        return ScalingCause("local-mean", message, noted(node.stack, "a mean over this part alone"), fix=fix)
    places = noted(node.stack, "the first result that differs")
    if own is not trace:
        places.append((trace.place(found.number), "one process computes this"))
    if (constant := _missing_constant(traces, found.number)) is not None:
        if _is_same_everywhere(traces, constant) and len(traces.ranks) > 1:
            message = "every shard gets the same values here, such as positions from zero, and one process gets more"
            return ScalingCause("positions-restart", message, [*noted(trace.nodes[constant].stack, "")[:1], *places])
        places = [*noted(trace.nodes[constant].stack, "the ranks get different values here")[:1], *places]
    what = "loss" if found.in_loss else "forward pass"
    name = "an autograd.Function" if node.name == "apply" else f"`{node.name}`"
    message = f"the ranks' {what} diverges from the single-process run at {name}, with the same weights and samples"
    return ScalingCause("forward-differs", message, places)


def _on_a_rank(traces: Traces, number: int) -> tuple[Trace, int]:
    """The operation itself if the ranks run it, and otherwise the first that they run in its place."""
    reference, trace = traces.reference, traces.reference.trace
    same = [(own, each) for own, each in traces.by_site.get(trace.site(number), ()) if own.is_learned[each]]
    last = [
        each for each in trace.ancestors([number], lambda each: not reference.agrees(each)) if reference.agrees(each)
    ]
    first: list[tuple[Trace, int]] = []
    for own, start, _, _ in reference.overlaps(last[-1]) if last else ():
        later = set(own.descendants([start]))
        first += [(own, each) for each in traces.ranks[own.rank].unexplained if each in later and own.place(each)][:1]
    if same or not first:
        return trace, number
    return first[-1]


def _missing_constant(traces: Traces, number: int) -> int | None:
    """The earliest of the positions, masks or tables behind this value of which the ranks have only a part."""
    trace, place = traces.reference.trace, traces.reference.trace.place(number)

    def is_near(each: int) -> bool:
        here = trace.place(each)
        is_beside = bool(here and place and (here.file, here.function) == (place.file, place.function))
        return each == number or not trace.is_learned[each] or (is_beside and not trace.reads(each))

    def is_missing(each: int) -> bool:
        return not trace.is_learned[each] and _lacks_values(traces, each)

    def goes_past(each: int) -> bool:
        if trace.is_learned[each]:
            return is_near(each)
        # A rank may rightly add its own offset to positions from zero.
        is_offset = not _is_same_everywhere(traces, each) and all(
            _is_same_everywhere(traces, source) for source in trace.nodes[each].inputs
        )
        return is_missing(each) and not is_offset

    return next(filter(is_missing, trace.ancestors([number], goes_past)), None)


def _lacks_values(traces: Traces, number: int) -> bool:
    trace = traces.reference.trace
    theirs = traces.by_site.get(trace.site(number), ()) if trace.place(number) else ()
    if not theirs:
        return False
    hashes = [(sketches.hashes(own.values[each]), own.nodes[each].is_whole) for own, each in theirs]
    reach = min((each.max() for each, is_whole in hashes if not is_whole), default=np.inf)
    wanted = sketches.hashes(trace.values[number])
    return not np.isin(wanted[wanted <= reach], np.concatenate([each for each, _ in hashes])).all()


def _is_same_everywhere(traces: Traces, number: int) -> bool:
    by_rank: dict[int, set[bytes]] = {}
    for own, each in traces.by_site.get(traces.reference.trace.site(number), ()):
        by_rank.setdefault(own.rank, set()).add(own.nodes[each].values)
    return len(set(map(frozenset, by_rank.values()))) == 1
