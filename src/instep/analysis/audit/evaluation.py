"""Is evaluation kept apart from training, and does it count each of its samples once?"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from instep.analysis.audit import blame, sharding
from instep.analysis.audit.holdings import SMALLEST_SHARE, Holdings, distinct, shared
from instep.analysis.audit.story import Pass, Story
from instep.findings import Finding
from instep.findings.catalogue import finding
from instep.records import check
from instep.records.places import Place
from instep.records.run import Run

_TARGET = re.compile(r"^\s*([\w.]+)\s*=")
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test|dev|holdout)(?![a-z])")


@dataclass
class _Leak:
    evaluation: Pass
    training: Pass
    count: int
    of: int
    is_training_set: bool  # it is not a part of the training data, but all of it


def leaks(told: list[Story], holdings: Holdings) -> list[Finding]:
    trainings, evaluations = ([each for story in told for each in story.of(role)] for role in ("train", "eval"))
    began, latest = {_key(each): each.step for each in trainings[::-1]}, {_key(each): each.step for each in evaluations}
    trained = _firsts(trainings)
    by_loader: dict[object, _Leak | None] = {}
    for each in _firsts(evaluations):
        # Data may be scored first and trained on later: by the next fold's model, as pseudo-labels, or in a last fit.
        earlier = [group for group in trained if began[_key(group[0])] < latest[_key(each[0])]]
        found = [_leak(each, group, holdings) for group in earlier if _trial(each[0], told) == group[0].trial]
        by_loader[_key(each[0])] = next(filter(None, found), None)
    has_clean = None in by_loader.values()
    return [said for leak in by_loader.values() if leak and (said := _word(leak, has_clean, told))]


def _key(each: Pass) -> object:
    return each.loader.stack, each.loader.size


def _firsts(passes: list[Pass]) -> list[list[Pass]]:
    """For each loader of the first training, its fullest pass on each rank."""
    groups: dict[object, dict[int, Pass]] = {}
    for each in passes:
        ranks = groups.setdefault(_key(each), {})
        known = ranks.setdefault(each.rank, each)
        if each.loader.number == known.loader.number and len(each.samples) > len(known.samples):
            ranks[each.rank] = each
    return [list(ranks.values()) for ranks in groups.values()]


def _trial(each: Pass, told: list[Story]) -> int:
    turns = next(story.turns for story in told if story.number == each.rank)
    return next((turn.trial for turn in reversed(turns) if turn.step < each.step), 0)


def _leak(evaluated: list[Pass], trained: list[Pass], holdings: Holdings) -> _Leak | None:
    one, other = evaluated[0], trained[0]
    if all(holdings.is_indexed(each) and holdings.same(one, each) for each in (*evaluated, *trained)):
        held, used = (distinct(np.concatenate([each.indices for each in side])) for side in (evaluated, trained))
        count, sizes = int(np.isin(held, used, assume_unique=True).sum()), (len(held), len(used))
        if (one.loader.members, one.loader.size) == (other.loader.members, other.loader.size) and 2 * count > sizes[0]:
            return _Leak(one, other, sizes[0], sizes[0], is_training_set=True)
        holding = holdings.of(one)
        if not count and holding and holding.survey.rich and (one.loader.stores_rows or not holding.survey.drew):
            count = len({*holding.behind(held)} & {*holding.behind(used)})  # copies that were made before the split
            count *= count >= SMALLEST_SHARE * len(holding.behind(held))
    else:
        contents = [_contents(side, holdings) for side in (evaluated, trained)]
        count, sizes = (
            shared(contents[0], contents[1], holdings.are_rich(one, other)),
            (len(contents[0]), len(contents[1])),
        )
    return _Leak(one, other, count, sizes[0], count >= 0.9 * max(sizes)) if count else None


def _contents(passes: list[Pass], holdings: Holdings) -> list[int]:
    """Copies within a rank are kept, since they show how often samples are equal by chance."""
    merged: list[int] = []
    for each in passes:
        known = {*merged}
        merged += [content for content in holdings.contents(each) if content not in known]
    return merged


def _name(each: Pass) -> str:
    """What the script calls the loader."""
    places = each.loader.stack[:2]
    words = [match[1] for place in places if (match := _TARGET.match(place.source))]
    words = words or [place.running for place in places[:1] if "train" not in place.running]
    return " ".join([*words, *(place.function.rpartition(".")[2] for place in places[:1])]).lower()


def _word(leak: _Leak, has_clean: bool, told: list[Story]) -> Finding | None:
    evaluation, training = leak.evaluation, leak.training
    name = _name(evaluation)
    held_out = bool(_HELD_OUT.search(name)) and "train" not in name and evaluation.place != training.place
    is_whole = leak.is_training_set or leak.count >= 0.9 * leak.of
    # Metrics of the training data are computed on purpose.
    if ("train" in name and evaluation.place != training.place) or (is_whole and has_clean and not held_out):
        return None
    size = training.loader.size or 2
    split = blame.private_permutation(told[0], told[1], size) if len(told) > 1 else None
    fix = "split alike on every rank: call instep.seed(0) first, or pass generator=torch.Generator().manual_seed(0)"
    return finding(
        "eval-leak",
        "evaluation runs on the training data" if leak.is_training_set else "evaluation data is also trained on",
        severity="note" if leak.is_training_set and not held_out else "error",
        ranks=[story.number for story in told],
        locations=blame.locations(
            (blame.place(split), "each rank makes another split here"),
            (None if leak.is_training_set else evaluation.loader.split_place, "the evaluation subset"),
            (evaluation.place, "the evaluation loader"),
            (training.place, "the training loader"),
        ),
        details=[_detail(leak.count, leak.of)],
        **({"fix": fix} if split else {}),
    )


def leak_by_rows(told: list[Story]) -> Finding | None:
    """Without loaders, only what the script calls it tells held-out data from training data that it looks at."""
    turns = [turn for story in told for turn in story.turns]
    if any(turn.trial for turn in turns):
        return None
    trained = {row for turn in turns for row in turn.rows}
    whole = {forward.inputs for turn in turns for forward in turn.forwards}  # as on one graph, whose nodes are split
    by_call: defaultdict[tuple[Place | None, ...], set[int]] = defaultdict(set)
    for each in (each for story in told for each in story.rank.of(check.Forward)):
        if each.rich and each.inputs not in whole:
            by_call[each.place, each.caller].update(each.rows)
    for (place, caller), rows in by_call.items():
        named = next((each for each in (place, caller) if each and _is_given_held_out(each)), None)
        if named and (count := len(rows & trained)) >= max(SMALLEST_SHARE * len(rows), 2):
            return finding(
                "eval-leak",
                "evaluation data is also trained on",
                ranks=[story.number for story in told],
                locations=blame.locations((named, "the evaluation"), (turns[0].place, "trains on the same rows")),
                details=[_detail(count, len(rows))],
            )
    return None


def _is_given_held_out(call: Place) -> bool:
    arguments = call.running.partition("(")[2].lower()
    return bool(_HELD_OUT.search(arguments)) and "train" not in arguments


def _detail(count: int, of: int) -> str:
    compared = f"{count:,} of {of:,} evaluation samples compared ({blame.share(count, of)})"
    return f"{compared} are in the training data of some rank, so the metrics are too good"


def left_out(passes: list[Pass], told: list[Story], holdings: Holdings) -> Finding | None:
    """`drop_last`, or shares that are rounded down, unless another loader evaluates just what is left."""
    first, size = passes[0], passes[0].loader.size or 0
    if not all(each.complete and holdings.is_indexed(each) and holdings.same(first, each) for each in passes):
        return None
    is_cut = len({each.loader.members for each in passes}) > 1  # each rank has a subset
    if is_cut and (holding := holdings.of(first)):
        size = holding.survey.size
    seen = distinct(np.concatenate([each.indices for each in passes]))
    evaluations, trained = [each for story in told for each in story.of("eval")], told[0].of("train")
    tails = [each for each in evaluations if len(each.indices) <= size - len(seen) and holdings.same(first, each)]
    missing = size - len(distinct(np.concatenate([seen, *(each.indices for each in tails)])))
    most = len(passes) * (first.batch_size + 1 if first.loader.drops_last else 1)
    if not 0 < missing < min(most, size / 2) or sharding.draws_freely(passes):
        return None
    is_trained_on = any(holdings.same(first, each) and each.loader.members == first.loader.members for each in trained)
    return finding(
        "eval-drops-samples",
        f"evaluation leaves out {missing:,} of its {size:,} samples",
        severity="note" if is_trained_on else "error",
        ranks=[each.rank for each in passes],
        locations=blame.locations((first.place, "drops the uneven end"), (first.loader.sampler_place, "its sampler")),
        details=["so the result depends on the batch size and the number of ranks"],
    )


@dataclass
class Padding:
    """An evaluation whose last samples are repeats. That is a fault only if they reach its result."""

    passes: list[Pass]
    extra: int

    @property
    def total(self) -> int:
        return sum(len(each.indices) for each in self.passes)

    @property
    def padded(self) -> Pass:
        """The last rank, whose last sample is padding however the samples were dealt."""
        return self.passes[-1]

    @property
    def ran_whole(self) -> bool:
        return all(each.ended and not each.ended.altered for each in self.passes)

    def counted_at(self, run: Run) -> check.Summed | None:
        """A sum over the ranks that is the number of samples with the padding, where none is that without it."""
        sums = [each for each in run.ranks[0].of(check.Summed) if len(each.numbers) < self.total - self.extra]
        if any(self.total - self.extra in each.numbers for each in sums):
            return None
        return next((each for each in sums if self.total in each.numbers), None)

    def changed_at(self, run: Run, swapped: Run) -> check.Summed | None:
        """A sum that changes when the padding is replaced by other samples."""
        for one, other in zip(*(each.ranks[0].of(check.Summed) for each in (run, swapped)), strict=False):
            pairs = zip(one.numbers, other.numbers, strict=False)
            moved = any(not math.isclose(a, b, rel_tol=1e-6) and not math.isnan(a) for a, b in pairs)
            if moved and len(one.numbers) < self.total - self.extra:  # a longer one may hold a value for each sample
                return one
        return None

    def finding(self, evidence: str, place: Place | None = None, proven: bool = True) -> Finding:
        first, size = self.passes[0], self.total - self.extra
        return finding(
            "eval-padding",
            f"evaluation {'counts' if proven else 'runs on'} {self.total:,} samples, where there are {size:,}",
            severity="error" if proven else "note",
            ranks=[each.rank for each in self.passes],
            locations=blame.locations(
                (first.loader.sampler_place or first.place, "samples are repeated to give the ranks equal shares"),
                (place, "the repeats are counted with the rest"),
                (first.place, "the loader"),
            ),
            details=[evidence, f"they are {blame.share(self.extra, self.total)} of the result, and more on more ranks"],
        )
