"""Is evaluation kept apart from training?

An evaluation that lies partly in the training data is an error. One that lies wholly in it may be a metric of the
training data, so it is an error only with evidence that the script meant to hold it out, and otherwise a note.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import LoaderPass, RankTrace, TrainIteration
from instep.check.data.analysis import sharding
from instep.check.data.analysis.sample_identity import NEARLY_ALL, SMALLEST_SHARE, SampleIdentity, distinct, shared
from instep.report import Finding
from instep.report.catalogue import finding
from instep.report.places import Place

_DEVIATIONS = 3  # a count from a part of the training data stays within so many standard deviations
_FEWEST_ROWS = 2  # one row may be a constant, such as padding
_MAY_BE_MEANT = "that is fine for a training metric, but a data leak for validation or test data"


@dataclass
class _Leak:
    evaluation: LoaderPass
    training: LoaderPass
    count: int
    of: int
    is_training_set: bool  # it is not a part of the training data, but all of it
    compared: float = 1.0  # the share of the training data that the evaluation was compared with
    unread: int = 0  # samples of the underlying dataset that the training never reads, if that is known

    @property
    def is_whole(self) -> bool:
        """Whether the count is what it would be if every sample of the evaluation were trained on."""
        expected = self.of * self.compared
        least = NEARLY_ALL * expected - _DEVIATIONS * math.sqrt(expected * (1 - self.compared))
        return self.is_training_set or self.count >= least

    def why_held_out(self, has_clean: bool) -> str:
        """The evidence that an evaluation which lies wholly in the training data was not meant to."""
        evaluation, training = self.evaluation.loader, self.training.loader
        if self.is_training_set:
            is_split = training.from_random_split and self.unread and not has_clean
            return f"`random_split` set {self.unread:,} samples aside, and nothing evaluates them" if is_split else ""
        if evaluation.concatenated and 2 * (evaluation.size or 0) < (training.size or 0):
            return "its dataset is one of the parts of a ConcatDataset"
        return "" if has_clean else "none of the script's evaluations uses held-out data"


def by_loaders(traces: list[RankTrace], group: list[RankTrace], identity: SampleIdentity) -> list[Finding]:
    """`traces` are all ranks, since any rank's training counts, and `group` are those that should split alike."""
    trainings, evaluations = ([each for trace in traces for each in trace.of(role)] for role in ("train", "eval"))
    began, latest = {_key(each): each.step for each in trainings[::-1]}, {_key(each): each.step for each in evaluations}
    trained = _fullest_passes(trainings)
    leaks: list[_Leak | None] = []
    notes: list[Finding | None] = []
    for evaluated in _fullest_passes(evaluations):
        # Data may be scored first and trained on later: by the next fold's model, as pseudo-labels, or in a last fit.
        run, last = _training_run(evaluated[0], traces), latest[_key(evaluated[0])]
        earlier = [each for each in trained if began[_key(each[0])] < last and each[0].training_run == run]
        leaks.append(next(filter(None, (_leak(evaluated, each, identity) for each in earlier)), None))
        notes += [] if leaks[-1] else [_few_copies(evaluated, each, identity) for each in earlier]
    has_clean = any(leak is None for leak in leaks)
    return [*filter(None, [*(_finding(leak, has_clean, traces, group) for leak in leaks if leak), *notes])]


def _few_copies(evaluated: list[LoaderPass], trained: list[LoaderPass], identity: SampleIdentity) -> Finding | None:
    """Too few to rule out chance, as short token sequences may be equal, though no two within either set are."""
    mine, theirs = _contents(evaluated, identity), _contents(trained, identity)
    count = len({*mine} & {*theirs})
    if count < max(SMALLEST_SHARE * len(mine), _FEWEST_ROWS) or len({*mine}) + len({*theirs}) < len(mine + theirs):
        return None
    return finding(
        "eval-leak",
        f"{count:,} of {len(mine):,} evaluation samples compared are equal to training samples",
        severity="note",
        ranks=[each.rank for each in evaluated],
        locations=blame.locations(
            (evaluated[0].place, "the evaluation loader"), (trained[0].place, "the training loader")
        ),
        details=["no two samples within either set are equal, but chance cannot be ruled out"],
    )


def _key(each: LoaderPass) -> object:
    return each.loader.stack, each.loader.size


def _fullest_passes(passes: list[LoaderPass]) -> list[list[LoaderPass]]:
    """For each loader of the first training, its fullest pass on each rank."""
    groups: dict[object, dict[int, LoaderPass]] = {}
    for each in passes:
        ranks = groups.setdefault(_key(each), {})
        known = ranks.setdefault(each.rank, each)
        if each.loader.number == known.loader.number and len(each.samples) > len(known.samples):
            ranks[each.rank] = each
    return [list(ranks.values()) for ranks in groups.values()]


def _training_run(each: LoaderPass, traces: list[RankTrace]) -> int:
    iterations = next(trace.iterations for trace in traces if trace.number == each.rank)
    return next((iteration.training_run for iteration in reversed(iterations) if iteration.step < each.step), 0)


def _leak(evaluated: list[LoaderPass], trained: list[LoaderPass], identity: SampleIdentity) -> _Leak | None:
    one, other = evaluated[0], trained[0]
    used = distinct(np.concatenate([each.samples for each in trained]))
    is_known = all(each.complete for each in trained) and not sharding.has_replacement(trained)
    size = max(len(used), 1 if is_known else other.loader.size or 1)
    if not all(identity.is_indexed(each) and identity.same(one, each) for each in (*evaluated, *trained)):
        mine, theirs = _contents(evaluated, identity), _contents(trained, identity)
        count = shared(mine, theirs, identity.are_rich(one, other))
        is_training_set = count >= NEARLY_ALL * max(len(mine), len(theirs))
        return _Leak(one, other, count, len(mine), is_training_set, min(len(theirs) / size, 1)) if count else None
    held, digests = distinct(np.concatenate([each.indices for each in evaluated])), identity.of(one)
    count = int(np.isin(held, used, assume_unique=True).sum())
    if (one.loader.members, one.loader.size) == (other.loader.members, other.loader.size) and 2 * count > len(held):
        is_one_subset = len({each.loader.members for each in trained}) == 1
        unread = digests.event.size - (other.loader.size or 0) if digests and is_one_subset else 0
        return _Leak(one, other, len(held), len(held), is_training_set=True, unread=unread)
    if not count and digests and digests.event.rich and (one.loader.stores_rows or not digests.event.drew):
        count = len({*digests.at(held)} & {*digests.at(used)})  # copies that were made before the split
        count *= count >= SMALLEST_SHARE * len(digests.at(held))
    is_training_set = count >= NEARLY_ALL * max(len(held), len(used))
    return _Leak(one, other, count, len(held), is_training_set, len(used) / size) if count else None


def _contents(passes: list[LoaderPass], identity: SampleIdentity) -> list[int]:
    """Copies within a rank are kept, since they show how often samples are equal by chance."""
    merged: list[int] = []
    for each in passes:
        known = {*merged}
        merged += [content for content in identity.contents(each) if content not in known]
    return merged


def _finding(leak: _Leak, has_clean: bool, traces: list[RankTrace], group: list[RankTrace]) -> Finding | None:
    evaluation, training = leak.evaluation, leak.training
    is_training_loader = _key(evaluation) == _key(training) and leak.is_training_set
    if is_training_loader and has_clean:
        return None
    details, is_error = [_detail(leak.count, leak.of)], True
    if leak.is_whole:
        reason = "" if is_training_loader else leak.why_held_out(has_clean)
        details, is_error = [*details, reason or _MAY_BE_MEANT], bool(reason)
    split = blame.unshared_permutation(group, training.loader.size or 2)
    return finding(
        "eval-leak",
        "evaluation runs on the training data" if leak.is_training_set else "evaluation data is also trained on",
        severity="error" if is_error else "note",
        ranks=[trace.number for trace in traces],
        locations=blame.locations(
            (blame.place(split), "each rank makes a different split here"),
            (None if leak.is_training_set else evaluation.loader.split_place, "the evaluation subset"),
            (training.loader.split_place if training.loader.stores_table else None, "the training data"),
            (evaluation.place, "the evaluation loader"),
            (training.place, "the training loader"),
        ),
        details=details,
        **({"fix": blame.SPLIT_FIX} if split else {}),
    )


def by_rows(traces: list[RankTrace]) -> Finding | None:
    """Without loaders. A row that was not seen in training is held out only if all of the training data was seen."""
    iterations = [iteration for trace in traces for iteration in trace.iterations]
    if any(iteration.training_run for iteration in iterations):
        return None
    trained = {row for iteration in iterations for row in iteration.rows}
    # One graph is the input of both training and evaluation, and its nodes are split.
    inputs = {forward.inputs for iteration in iterations for forward in iteration.forwards}
    by_call: defaultdict[tuple[Place | None, Place | None], list[set[int]]] = defaultdict(list)
    for each in (each for trace in traces for each in trace.rank.of(events.Forward)):
        if each.rich and each.inputs not in inputs:
            by_call[each.place, each.caller].append({*each.rows})
    rows = {call: set[int]().union(*batches) for call, batches in by_call.items()}
    counts = {call: len(each & trained) for call, each in rows.items()}
    leaking = [call for call in rows if counts[call] >= max(SMALLEST_SHARE * len(rows[call]), _FEWEST_ROWS)]
    is_known = bool(leaking) and _saw_all_training_rows(traces)
    partial = [call for call in leaking if is_known and _is_partly_trained_on(by_call[call], rows[call], trained)]
    has_clean = any(trained.isdisjoint(batch) for batches in by_call.values() for batch in batches)
    if not partial and (has_clean or not leaking):  # as where a script estimates its loss on both splits
        return None
    call = (partial or leaking)[0]
    return finding(
        "eval-leak",
        "evaluation data is also trained on" if partial else "every evaluation has rows that are also trained on",
        severity="error" if partial else "note",
        ranks=[trace.number for trace in traces],
        locations=blame.locations(
            (call[0], "the evaluation"), (call[1], "called from here"), (iterations[0].place, "trains on the same rows")
        ),
        details=[_detail(counts[call], len(rows[call])), *([] if partial else [_MAY_BE_MEANT])],
    )


def _is_partly_trained_on(batches: list[set[int]], rows: set[int], trained: set[int]) -> bool:
    """One call may evaluate each split in turn, or all data at once. Neither mixes a part of each in one batch."""
    common = len(rows & trained)
    is_mixed = any(len(each & trained) >= _FEWEST_ROWS and len(each - trained) >= _FEWEST_ROWS for each in batches)
    return is_mixed and common < NEARLY_ALL * min(len(rows), len(trained))


def _saw_all_training_rows(traces: list[RankTrace]) -> bool:
    """Loaders ran whole epochs, or every row came twice before any iteration was skipped."""
    iterations = [iteration for trace in traces for iteration in trace.iterations]
    if not all(map(_has_every_row, iterations)):
        return False
    passes = [each for trace in traces for each in trace.of("train")]
    if passes and all(each.ran_whole for each in passes) and not sharding.has_replacement(passes):
        return True
    unbroken = (each for trace in traces for each in takewhile(lambda each: not each.skipped, trace.iterations))
    counts = Counter(row for iteration in unbroken for row in {*iteration.rows})
    is_shortened = any(each.ended and each.ended.altered for each in passes)
    return not is_shortened and all(counts[row] > 1 for iteration in iterations for row in iteration.rows)


def _has_every_row(iteration: TrainIteration) -> bool:
    """Of a large batch only the first rows are recorded."""
    return bool(iteration.forwards) and all(len(each.rows) in each.sizes for each in iteration.forwards)


def _detail(count: int, of: int) -> str:
    compared = f"{count:,} of {of:,} evaluation samples compared ({blame.share(count, of)})"
    return f"{compared} are in the training data of some rank, so the metrics are too good"
