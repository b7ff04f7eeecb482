"""Finds out whether the repeats that pad an evaluation reach its result, by replacing one with another sample."""

from msgspec.structs import replace

from instep.check import events
from instep.check.answer import Answer
from instep.check.data.analysis.evaluation import EvalPadding
from instep.check.launch.plan import Variation
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.unrepeatable.analysis.repeatability import first_divergence
from instep.report import Finding

_MOST_LOADERS = 2  # each takes up to five launches to follow
_TRIES_FOR_COUNTS = 3  # a count of correct answers often stays the same when one sample is replaced
_COUNTED = "the count that is summed over the ranks includes the repeated samples"
_CHANGED = "replacing a repeated sample by another changes the result"


class _LaunchFailed(Exception):
    pass


def follow(session: Session, paddings: list[EvalPadding], answer: Answer) -> None:
    """Add what is found to the answer."""
    for padding in paddings[:_MOST_LOADERS]:
        try:
            answer.findings += filter(None, [_follow(session, padding)])
        except _LaunchFailed as problem:
            answer.gaps.append(f"the evaluation is padded, and in a run to trace the padding, {problem}")
    why = f"only {_MOST_LOADERS} loaders are traced"
    answer.findings += [_not_followed(each, why) for each in paddings[_MOST_LOADERS:]]


def _follow(session: Session, padding: EvalPadding) -> Finding | None:
    base, variation = session.first, Variation()
    if not base.run.everywhere(events.Summed) and not base.run.everywhere(events.Gathered):
        return None
    if not padding.ran_whole:  # scripts find the padding by its position, which shortening moves
        if why := session.why_not_in_full(padding.padded.batches or 0, base):
            return _not_followed(padding, f"the evaluation is too long to run in full, since {why}")
        variation = Variation(whole_loaders=frozenset(each.loader.number for each in padding.passes))
        base = _launch(session, variation)
    if summed := padding.counted_at(base.run):
        return padding.finding(_COUNTED, summed.place)
    if not padding.shows_results(base.run):
        return _not_followed(padding, "no metric computed from the gathered results could be observed")
    for choice in range(_TRIES_FOR_COUNTS if padding.sums_counts(base.run) else 1):
        swaps = ((padding.padded.rank, padding.padded.loader.number),)
        swapped = _launch(session, replace(variation, swaps=swaps, swap_choice=choice))
        if (difference := first_divergence(base.run, swapped.run)) and difference.trains:
            return _not_followed(padding, "the script is nondeterministic")
        if changed := padding.changed_at(base.run, swapped.run):
            timings = padding.changed_at(base.run, _launch(session, variation).run)  # these change in any launch
            if results := [place for place in changed if place not in timings]:
                return padding.finding(_CHANGED, results[0], padding.gathered_at(base.run, results[0]))
            return None
    return None


def _launch(session: Session, variation: Variation) -> Launch:
    launch = session.launch("tracing padded evaluation samples", variation=variation)
    if launch.problem:
        raise _LaunchFailed(launch.problem)
    return launch


def _not_followed(padding: EvalPadding, why: str) -> Finding:
    evidence = f"whether the script removes the repeated samples from its result was not checked: {why}"
    return padding.finding(evidence, proven=False)
