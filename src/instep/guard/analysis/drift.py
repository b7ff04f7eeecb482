"""Says at which stage two replicas diverged, and which of the user's lines acted there."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from instep.guard import events
from instep.guard.analysis import blame, buffers, writers
from instep.guard.analysis.alignment import align
from instep.guard.analysis.rank_groups import GUESS, RankGroup, odd_side, split_location
from instep.guard.analysis.timeline import Timeline
from instep.guard.events import Act, Parameter, ReplicaSet, Sample
from instep.guard.messages import HISTORY, TraceExcerpt
from instep.report import Finding, Location, catalogue, phrases, sources
from instep.report.places import Place

_SETS_SYNC = re.compile(r"[^#]*\.require_backward_grad_sync\s*=(?!=)")
_SHARDING_OPS = {"all_gather", "all_to_all", "reduce_scatter", "send", "recv"}
# In the place of those of the catalogue's fixes that speak of DDP, for ranks that no DDP keeps equal.
_FIXES_WITHOUT_DDP = {
    "unowned-parameter": "all-reduce its gradient, over the ranks that hold it, before the optimizer's step",
    "weights-changed": "make the same change on every rank that holds these weights, or broadcast them after it",
}
_IN_FORWARD_FIX = "all-reduce its gradient before this step; DDP does not reduce a backward pass inside `forward`"
_TO_LOCAL_FIX = "where each rank uses it on its own part of the data, call to_local(grad_placements=[Partial()])"


@dataclass
class Drift:
    finding: Finding
    doubtful: bool = False  # the script may let them part on purpose, and average them later


class Unexplained(Exception):
    """Ranks differ, and there is no evidence of whether they are meant to."""


@dataclass
class _DriftCause:
    slug: str
    stage: str
    locations: list[Location]
    doubtful: bool = False
    fix: str = ""


def explain(key: int, sides: Sequence[RankGroup], copies: frozenset[int] | None = None) -> Drift | None:
    """None if these were never meant to be equal. Raises `Unexplained` if that cannot be told.

    Of a set of possible copies, only the `copies` count.
    """
    histories = [{sample.key: sample for sample in side.timeline.snapshot.samples} for side in sides[:2]]
    pairs = [(sample, histories[1][each]) for each, sample in histories[0].items() if each in histories[1]]
    replica_set = replica_set_of(key, [side.timeline.excerpt for side in sides])
    if not replica_set or not pairs or pairs[-1][0].key != key:
        return without_samples(key, [side.ranks for side in sides], [side.timeline.excerpt for side in sides])
    for side, sample in zip(sides, pairs[-1], strict=False):
        _end_at(side.timeline, sample)
    if copies is not None:
        pairs = [(_only(mine, copies), _only(theirs, copies)) for mine, theirs in pairs]
    elif replica_set.kind != "parameters":
        finding = buffers.explain(replica_set, pairs, sides)
        return Drift(finding, doubtful=True) if finding else None
    return _DriftSearch(replica_set, pairs, sides).drift()


def of_tied_weights(embedding: Parameter, ranks: Sequence[int]) -> Finding:
    return catalogue.finding(
        "unreduced-gradient",
        f"`{embedding.name}` and the weight that is tied to it on another stage diverged, on {phrases.ranks(ranks)}",
        ranks=sorted(ranks),
        locations=_at(embedding.defined, "another stage begins with the same values"),
        details=["each stage updates its copy with only its own part of the gradient"],
        fix="before the optimizer's step, all-reduce this gradient over the stages that hold the weight",
    )


def replica_set_of(key: int, excerpts: Iterable[TraceExcerpt]) -> ReplicaSet | None:
    replica_sets = (replica_set for excerpt in excerpts for replica_set in excerpt.replica_sets)
    return next((each for each in replica_sets if events.set_of(each.key) == events.set_of(key)), None)


def _only(sample: Sample, parameters: frozenset[int]) -> Sample:
    kept = [at for at, index in enumerate(sample.chosen) if index in parameters]
    columns = "chosen", "since", "before", "gradients", "after"
    return replace(sample, **{name: [getattr(sample, name)[at] for at in kept] for name in columns})


def without_samples(key: int, sides: Sequence[Sequence[int]], excerpts: Iterable[TraceExcerpt]) -> Drift:
    """A side's trace came too late, or no longer holds the sample."""
    replica_set = replica_set_of(key, excerpts)
    if (
        not replica_set
        or not replica_set.owned
        or replica_set.kind != "parameters"
        or key == events.sample_key(replica_set.key)
    ):
        raise Unexplained
    finding = catalogue.finding(
        "weights-changed",
        f"the weights of {phrases.ranks(sides[0])} differ from those of {phrases.ranks(sides[1])}",
        ranks=sorted(sides[0]),
        locations=_at(replica_set.optimizer, "they belong to this optimizer"),
        details=["when and why they diverged is not known, as a rank did not send its weight checksums"],
    )
    return Drift(finding, doubtful=True)


def _end_at(timeline: Timeline, sample: Sample) -> None:
    """A sample from a device is logged some steps after it was taken."""
    ends = [at for at in timeline.positions(events.SAMPLE) if timeline.codes[at] == events.SAMPLE | sample.key][-1:]
    if sample.part != events.FINAL:
        ends += [at for at in timeline.positions(events.STEP) if timeline.values[at] > sample.step][:1]
    timeline.end = min(ends, default=timeline.end - 1) + 1


def _at(place: Place | None, note: str) -> list[Location]:
    return [Location.at(place, note)] if place else []


def _sync_switch(forward: Location) -> list[Location]:
    """The nearest line above that sets DDP's switch itself, for a script that did not call `no_sync`."""
    above = [] if "no_sync" in forward.source else sources.lines_of(forward)[: forward.line]
    found = [(number, text) for number, text in enumerate(above, 1) if _SETS_SYNC.match(text)]
    note = "this may leave it off for the last micro-batch (a guess)"
    return [Location(forward.file, number, note, text) for number, text in found[-1:]]


def _once(locations: list[Location]) -> list[Location]:
    return [*{(each.file, each.line): each for each in reversed(locations)}.values()][::-1]


def _differing(pair: tuple[Sample, Sample], stage: str) -> list[int]:
    rows = zip(pair[0].chosen, getattr(pair[0], stage), getattr(pair[1], stage), strict=True)
    return [index for index, mine, theirs in rows if mine != theirs]


def _moved(sample: Sample) -> set[int]:
    return {index for index, old, new in zip(sample.chosen, sample.before, sample.after, strict=True) if old != new}


class _DriftSearch:
    def __init__(self, replica_set: ReplicaSet, pairs: list[tuple[Sample, Sample]], sides: Sequence[RankGroup]) -> None:
        self._cohort, self._sides, self._now = replica_set, sides, pairs[-1]
        self._before = pairs[-2] if len(pairs) > 1 else None
        self._diverged = [replica_set.parameters[index] for index in _differing(self._now, "before")]
        self._alignment = align(sides[0].timeline, sides[1].timeline)
        # Where weights are made equal after each step, they always differ at its end.
        differed = [bool(_differing(pair, "after")) for pair in pairs[-3:-1]]
        self._last_step_diverged = differed in ([True], [False, True])
        self._side, self._is_learnt = 0, replica_set.kind == "possible copies"
        self._agreed_ago = self._now[0].step - (self._before[0].step if self._before else -1)  # in steps

    def drift(self) -> Drift | None:
        unowned = not (self._cohort.owned or self._is_learnt or self._was_kept_equal())
        cause = self._never_equal() or (
            self._unowned() if unowned else self._skipped_step() or self._in_the_step() or self._between_steps()
        )
        when = self._when_changed(cause) if cause else "after training"
        if not cause or when == "after training":
            return None
        culprit, other = self._sides[self._side], self._sides[1 - self._side]
        in_step = self._before and (cause.slug == "skipped-step" or _differing(self._before, "after"))
        step = (self._before if self._before and in_step else self._now)[self._side].step + (
            cause.slug == "skipped-step"
        )
        exact = not self._before or in_step or self._before[0].part == events.EVERYTHING
        names = [parameter.name or "a parameter outside any module" for parameter in self._diverged]
        finding = catalogue.finding(
            cause.slug,
            f"`{names[0]}` on {culprit} diverged from {other} {'at' if exact else 'by'} step {step}",
            ranks=culprit.ranks,
            step=step,
            locations=cause.locations or _at(self._now[0].place, "seen before this step"),
            details=[cause.stage, *([f"also diverged: {phrases.names(names[1:])}"] if names[1:] else [])],
        )
        if cause.slug == "initial-weights-differ":
            finding.message = f"`{names[0]}` on {culprit} was never equal to that on {other}"
        has_ddp = self._cohort.beside_wrapper and not self._is_learnt
        finding.fix = cause.fix or (None if has_ddp else _FIXES_WITHOUT_DDP.get(cause.slug)) or finding.fix
        if when == "unknown":
            finding.severity = "warning"
            finding.details.append(
                "it was first seen as the job ended; a write through `.data` after training is no fault"
            )
        if cause.slug == "unowned-parameter" and unowned and self._may_be_shards():
            finding.severity = "note"
            finding.details.append(
                "the forward pass exchanges activations, so these may be shards that differ on purpose"
            )
        # Replicas that are averaged now and then diverge in every parameter, and not in some.
        in_part = self._now[0].part != events.FINAL and _moved(self._now[0]) - {*_differing(self._now, "before")}
        return Drift(finding, cause.doubtful and not in_part)

    def _when_changed(self, cause: _DriftCause) -> Literal["in training", "after training", "unknown"]:
        """Rank 0 may well load its best checkpoint, or train on by itself, once the loop has ended."""
        if self._now[0].part != events.FINAL:
            return "in training"
        if cause.slug == "skipped-step":
            return "after training" if self._now[1 - self._side].sync == "bypassed" else "in training"
        if self._last_step_diverged:
            return "in training"
        in_loop, after_loop = writers.branched_since_last_step(self._alignment.sites, self._sides)
        if any(sample.written for sample in self._now):
            return "in training" if in_loop and not after_loop else "after training"
        return "unknown" if after_loop else "in training"

    def _never_equal(self) -> _DriftCause | None:
        """A matrix that gets the same gradient on two ranks is a copy. A shard's bias may get one without being so."""
        mine, theirs = self._now
        has_reduced = any(issue.call.reduce for issue in self._sides[0].timeline.issues)
        if self._before or self._cohort.owned or not has_reduced:
            return None
        reduced = {
            index for index, a, b in zip(mine.chosen, mine.gradients, theirs.gradients, strict=True) if a and a == b
        }
        found = [self._cohort.parameters[index] for index in _differing(self._now, "before") if index in reduced]
        if not (found := [each for each in found if each.is_matrix]):
            return None
        self._diverged = found
        locations = _at(found[0].made, "initialized differently on each rank") + _at(found[0].defined, "defined here")
        stage = "the initial weights differ: the ranks apply the same gradient to different values"
        return _DriftCause("initial-weights-differ", stage, _once(locations), doubtful=True)

    def _was_kept_equal(self) -> bool:
        """Whether the script averages these gradients itself: the parameters have been through an update as equals."""
        samples = self._sides[0].timeline.snapshot.samples
        updated = {index for sample in samples[:-2] for index in _moved(sample)}
        return len(samples) >= HISTORY or not updated.isdisjoint(_differing(self._now, "before"))

    def _unowned(self) -> _DriftCause | None:
        parameter = self._diverged[0]
        if parameter.wrapped:
            locations = _at(parameter.made, "made here, after DDP wrapped the model") + _at(
                parameter.wrapped, "DDP wrapped the model here"
            )
            return _DriftCause(
                "unowned-parameter",
                "it was added to the model after DDP wrapped it, so DDP does not reduce its gradient",
                locations,
            )
        if not self._before:
            return None
        mine, theirs = self._before
        if mine.hyperparameters != theirs.hyperparameters and not self._cohort.beside_wrapper:
            return None  # each rank trains a model of its own
        locations = _at(self._where_made(parameter), "made here")
        locations += _at(self._cohort.optimizer, "and trained by this optimizer")
        fix = ""
        if self._cohort.steps_in_forward:
            locations[:0] = _at(mine.place, "updates it with this rank's own gradient")
            fix = _IN_FORWARD_FIX
        others_kept_equal = bool(_moved(mine) - {*_differing(self._before, "after")})
        stage = "it began equal on all ranks, but nothing reduces its gradient"
        is_doubtful = not (self._cohort.beside_wrapper or others_kept_equal)
        return _DriftCause("unowned-parameter", stage, _once(locations), is_doubtful, fix)

    def _where_made(self, parameter: Parameter) -> Place | None:
        """The outermost line that made it and no wrapped parameter, since a model may be wrapped in part."""
        known = (each for found in self._sides[0].timeline.excerpt.replica_sets for each in found.parameters)
        shared = {place for each in known if each.wrapped for place in (each.made, each.defined)}
        places = parameter.made, parameter.defined, parameter.assigned
        return next((each for each in places if each and each not in shared), parameter.made)

    def _may_be_shards(self) -> bool:
        timeline = self._sides[0].timeline
        if self._diverged[0].wrapped or all(parameter.size == 1 for parameter in self._diverged):
            return False
        passes = timeline.positions(events.BACKWARD)
        start = max(timeline.positions(events.STEP, stop=passes[-1]), default=0) if passes else timeline.end
        return any(
            start < issue.at < timeline.end and issue.call.op in _SHARDING_OPS and issue.call.origin != "wrapper"
            for issue in timeline.issues
        )

    def _skipped_step(self) -> _DriftCause | None:
        lead = (
            self._now[0].step - self._now[1].step - (self._before[0].step - self._before[1].step if self._before else 0)
        )
        if not lead:
            return None
        self._side = int(lead > 0)
        tokens = [[(at, 0, 0) for at in side.timeline.positions(events.STEP)] for side in self._sides[:2]]
        gap = blame.first_skew(self._alignment, tokens)
        split = self._alignment.splits.get(-1 if gap is None else gap)
        locations = (
            [split_location(self._alignment, split, self._sides, self._side)]
            if split and split.site is not None
            else self._guess()
        )
        return _DriftCause(
            "skipped-step", f"the step count differs: {self._sides[self._side]} skipped an optimizer step", locations
        )

    def _in_the_step(self) -> _DriftCause | None:
        seen = self._before if self._before and _differing(self._before, "after") else None
        if not seen and (not self._before or self._before[0].part == events.EVERYTHING):
            return None
        # The slices of the step before may have missed the parameter, but a lasting cause still shows in this one.
        pair = seen or self._now
        if _differing(pair, "gradients"):
            return self._gradients(pair)
        if changed := _changed_setting(self._before or pair):
            stepping = pair[0].place.source if pair[0].place else "\n"
            locations = (
                self._writer("hyperparameters", writers.lacking(stepping))
                or self._guess()
                or _at(self._cohort.optimizer, "the optimizer was made here")
            )
            return _DriftCause(
                "hyperparameters-differ", f"the hyperparameters differ: {changed.format(*self._sides)}", locations
            )
        if not seen:
            return None
        if seen[0].draws:
            locations = self._in_optimizer("draw") + _at(seen[0].place, "this step uses random numbers")
            stage = (
                "the optimizer's update differs: its inputs were equal, but it used random numbers from a global "
                "generator"
            )
            return _DriftCause("random-optimizer-step", stage, locations)
        locations = self._writer("weights", writers.containing("load_state_dict"), ever=True) or _at(
            seen[0].place, "this step gave different results"
        )
        stage = "the optimizer's update differs: its inputs were equal, so its state or its own generator differs"
        return _DriftCause("optimizer-state-differs", stage, locations + self._in_optimizer("draw"))

    def _in_optimizer(self, kind: Act) -> list[Location]:
        """A line of that kind that ran between the last backward pass and the end of its step."""
        spans = []
        for side in self._sides[:2]:
            stop = max(side.timeline.positions(events.STEP), default=0)
            spans.append(range(max(side.timeline.positions(events.BACKWARD, stop=stop), default=stop), stop))
        return writers.find(self._alignment, self._sides, spans, kind, lambda site: 1)[1]

    def _gradients(self, pair: tuple[Sample, Sample]) -> _DriftCause:
        parameter: Parameter = self._diverged[0]
        place = pair[0].sync_place or self._now[0].sync_place
        if parameter.frozen_at_wrap:
            stage = (
                "the gradients differ: it was frozen when DDP wrapped the model, so DDP does not reduce its gradient"
            )
            return _DriftCause(
                "unowned-parameter",
                stage,
                self._writer("gradients", writers.containing("requires_grad"))
                + _at(parameter.wrapped, "DDP wrapped the model here"),
            )
        if pair[0].sync == "bypassed":
            stage = "the gradients differ: DDP's forward did not run in this step, so they were not reduced"
            locations = _at(place, "this runs the wrapped layers without calling the wrapper")
            return _DriftCause("bypassed-wrapper", stage, locations + _at(parameter.wrapped, "they were wrapped here"))
        if pair[0].sync == "no_sync":
            stage = "the gradients differ: the step's last forward pass ran under `no_sync`, so they were not reduced"
            locations = _at(place, "the last forward pass before the step ran under this") + _at(
                pair[0].place, "and then this"
            )
            locations = _sync_switch(locations[0]) + locations if place else locations
            # Local SGD steps alone on purpose, but averages the weights before it reduces gradients again.
            return _DriftCause("unsynced-step", stage, locations, doubtful=self._now[0].sync == "no_sync")
        writer = self._writer("gradients", writers.lacking("requires_grad"))
        # A line that scales gradients, as clipping does, acts on all of them, and may begin to act late.
        differ = _differing(pair, "gradients")
        is_rescaled = writer and (len(differ) == sum(map(bool, pair[0].gradients)) > 1 or self._was_kept_equal())
        if (self._is_learnt or (self._cohort.owned and not parameter.wrapped)) and not is_rescaled:
            return self._unreduced(parameter)
        stage = "the gradients were not equal when the optimizer used them"
        return _DriftCause("gradients-differ", stage, writer or self._guess(), not self._cohort.owned)

    def _unreduced(self, parameter: Parameter) -> _DriftCause:
        locations = [
            *_at(parameter.to_local, "this labels each rank's own gradient as replicated"),
            *_at(parameter.defined, "each of these ranks holds a copy"),
            *_at(self._now[0].place, "updates each copy with that rank's own gradient"),
        ]
        stage = "the copies began equal, but their gradients differ and nothing sums them"
        fix = _TO_LOCAL_FIX if parameter.to_local else ""
        return _DriftCause("unreduced-gradient", stage, locations, not self._cohort.owned, fix)

    def _between_steps(self) -> _DriftCause:
        when = "between two optimizer steps" if self._before else "before the first optimizer step"
        # The slices that differ were last seen to agree when they were last sampled, which may be many steps ago.
        rows = zip(self._now[0].since, self._now[0].before, self._now[1].before, strict=True)
        self._agreed_ago = self._now[0].step - min(since for since, mine, theirs in rows if mine != theirs)
        locations = self._writer("weights", writers.to_weights([each.name for each in self._diverged])) or self._guess()
        return _DriftCause("weights-changed", f"the weights were changed {when}", locations)

    def _recent(self, side: int) -> range:
        """From the start of the last step that began with equal weights."""
        return writers.since(self._sides[side].timeline, self._now[side].step - self._agreed_ago)

    def _writer(self, kind: Act, relevance: writers.Relevance, ever: bool = False) -> list[Location]:
        spans = [range(side.timeline.end) if ever else self._recent(at) for at, side in enumerate(self._sides[:2])]
        side, locations = writers.find(self._alignment, self._sides, spans, kind, relevance)
        self._side = self._side if side is None else side
        return locations

    def _guess(self) -> list[Location]:
        split = blame.guess(self._alignment, len(self._sides[0].timeline.codes), "sets-flag")
        if not split or split.start[0] not in self._recent(0):
            return []
        return [
            split_location(self._alignment, split, self._sides, odd_side(self._alignment, split, self._sides), GUESS)
        ]


def _changed_setting(pair: tuple[Sample, Sample]) -> str:
    for mine, theirs in zip(pair[0].hyperparameters, pair[1].hyperparameters, strict=False):
        for name in mine.keys() & theirs.keys():
            if mine[name] != theirs[name]:
                return f"{name} is {mine[name]!r} on {{0}} and {theirs[name]!r} on {{1}}"
    return ""
