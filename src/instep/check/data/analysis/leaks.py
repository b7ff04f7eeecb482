"""Is evaluation kept apart from training?"""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.data.analysis import sharding
from instep.check.data.analysis.sample_identity import SMALLEST_SHARE, SampleIdentity, distinct, shared
from instep.report import Finding
from instep.report.catalogue import finding
from instep.report.places import Place

_TARGET = re.compile(r"^\s*([\w.]+)\s*=")
_TRAINING = re.compile(r"train(?!er)")
_KEYWORD = re.compile(r"\w*train\w*\s*=")
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test|dev|holdout)(?![a-z])")


@dataclass
class _Leak:
    evaluation: LoaderPass
    training: LoaderPass
    count: int
    of: int
    is_training_set: bool  # it is not a part of the training data, but all of it
    is_exact: bool = True  # every sample of both was compared, so the rest is surely not trained on


def by_loaders(traces: list[RankTrace], identity: SampleIdentity) -> list[Finding]:
    trainings, evaluations = ([each for trace in traces for each in trace.of(role)] for role in ("train", "eval"))
    began, latest = {_key(each): each.step for each in trainings[::-1]}, {_key(each): each.step for each in evaluations}
    trained = _firsts(trainings)
    by_loader: dict[object, _Leak | None] = {}
    for each in _firsts(evaluations):
        # Data may be scored first and trained on later: by the next fold's model, as pseudo-labels, or in a last fit.
        earlier = [group for group in trained if began[_key(group[0])] < latest[_key(each[0])]]
        found = [
            _leak(each, group, identity) for group in earlier if _training_run(each[0], traces) == group[0].training_run
        ]
        by_loader[_key(each[0])] = next(filter(None, found), None)
    has_clean = None in by_loader.values()
    return [said for leak in by_loader.values() if leak and (said := _finding(leak, has_clean, traces))]


def _key(each: LoaderPass) -> object:
    return each.loader.stack, each.loader.size


def _firsts(passes: list[LoaderPass]) -> list[list[LoaderPass]]:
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
    is_exact = all(each.complete for each in trained) and not sharding.has_replacement(trained)
    if all(identity.is_indexed(each) and identity.same(one, each) for each in (*evaluated, *trained)):
        held, used = (distinct(np.concatenate([each.indices for each in side])) for side in (evaluated, trained))
        count, sizes = int(np.isin(held, used, assume_unique=True).sum()), (len(held), len(used))
        if (one.loader.members, one.loader.size) == (other.loader.members, other.loader.size) and 2 * count > sizes[0]:
            return _Leak(one, other, sizes[0], sizes[0], is_training_set=True)
        digests = identity.of(one)
        if not count and digests and digests.event.rich and (one.loader.stores_rows or not digests.event.drew):
            count = len({*digests.at(held)} & {*digests.at(used)})  # copies that were made before the split
            count *= count >= SMALLEST_SHARE * len(digests.at(held))
    else:
        contents = [_contents(side, identity) for side in (evaluated, trained)]
        is_exact &= len(contents[1]) >= len(distinct(np.concatenate([each.samples for each in trained])))
        count, sizes = (
            shared(contents[0], contents[1], identity.are_rich(one, other)),
            (len(contents[0]), len(contents[1])),
        )
    return _Leak(one, other, count, sizes[0], count >= 0.9 * max(sizes), is_exact) if count else None


def _contents(passes: list[LoaderPass], identity: SampleIdentity) -> list[int]:
    """Copies within a rank are kept, since they show how often samples are equal by chance."""
    merged: list[int] = []
    for each in passes:
        known = {*merged}
        merged += [content for content in identity.contents(each) if content not in known]
    return merged


def _purpose(evaluation: LoaderPass, training: LoaderPass) -> str:
    """What the script's names say that the loader holds: "held-out", "training" or "". This is a guess."""
    for place in (each for each in evaluation.loader.stack[:2] if each not in training.loader.stack):
        target = _TARGET.match(place.source)
        returns = place.source.lstrip().startswith("return ")
        function = place.function.rpartition(".")[2]
        for name in (target[1] if target else function if returns else place.running).lower(), function.lower():
            if _TRAINING.search(name) and (name != function.lower() or returns):
                return "training"
            if _HELD_OUT.search(name) and not _TRAINING.search(name):
                return "held-out"
    return ""


def _finding(leak: _Leak, has_clean: bool, traces: list[RankTrace]) -> Finding | None:
    """An evaluation that lies only partly in the training data is an error, whatever it is called.

    One that lies wholly in it may be a metric of the training data, and there the names guess at the intent.
    """
    evaluation, training = leak.evaluation, leak.training
    purpose = _purpose(evaluation, training)
    is_whole = leak.is_training_set or leak.count >= 0.9 * leak.of
    if is_whole and has_clean and purpose != "held-out":
        return None
    may_be_whole = is_whole or not leak.is_exact
    is_meant = (may_be_whole and purpose == "training") or (leak.is_training_set and purpose != "held-out")
    size = training.loader.size or 2
    split = blame.unshared_permutation(traces[0], traces[1], size) if len(traces) > 1 else None
    return finding(
        "eval-leak",
        "evaluation runs on the training data" if leak.is_training_set else "evaluation data is also trained on",
        severity="note" if is_meant else "error",
        ranks=[trace.number for trace in traces],
        locations=blame.locations(
            (blame.place(split), "each rank makes another split here"),
            (None if leak.is_training_set else evaluation.loader.split_place, "the evaluation subset"),
            (evaluation.place, "the evaluation loader"),
            (training.place, "the training loader"),
        ),
        details=[_detail(leak.count, leak.of)],
        **({"fix": blame.SPLIT_FIX} if split else {}),
    )


def by_rows(traces: list[RankTrace]) -> Finding | None:
    """Without loaders, only what the script calls it tells held-out data from training data that it looks at."""
    iterations = [iteration for trace in traces for iteration in trace.iterations]
    if any(iteration.training_run for iteration in iterations):
        return None
    trained = {row for iteration in iterations for row in iteration.rows}
    whole = {
        forward.inputs for iteration in iterations for forward in iteration.forwards
    }  # as on one graph, whose nodes are split
    by_call: defaultdict[tuple[Place | None, ...], set[int]] = defaultdict(set)
    has_clean = False  # as where a script estimates its loss on both splits
    for each in (each for trace in traces for each in trace.rank.of(events.Forward)):
        if each.rich and each.inputs not in whole:
            by_call[each.place, each.caller].update(each.rows)
            has_clean |= trained.isdisjoint(each.rows)
    counts = {call: len(rows & trained) for call, rows in by_call.items()}
    leaking = [call for call, rows in by_call.items() if counts[call] >= max(SMALLEST_SHARE * len(rows), 2)]
    named = {call: place for call in leaking for place in call[::-1] if place and _is_given_held_out(place)}
    if not leaking or (has_clean and not named):
        return None
    call = next(iter(named or leaking))
    return finding(
        "eval-leak",
        "evaluation data is also trained on" if named else "every evaluation has rows that are also trained on",
        severity="error" if named else "note",
        ranks=[trace.number for trace in traces],
        locations=blame.locations(
            (named.get(call, call[0]), "the evaluation"), (iterations[0].place, "trains on the same rows")
        ),
        details=[_detail(counts[call], len(by_call[call]))],
    )


def _is_given_held_out(call: Place) -> bool:
    arguments = _KEYWORD.sub("", call.running.partition("(")[2].lower())
    return bool(_HELD_OUT.search(arguments)) and not _TRAINING.search(arguments)


def _detail(count: int, of: int) -> str:
    compared = f"{count:,} of {of:,} evaluation samples compared ({blame.share(count, of)})"
    return f"{compared} are in the training data of some rank, so the metrics are too good"
