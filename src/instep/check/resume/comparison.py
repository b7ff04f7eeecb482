"""Compares one resumed run with the unbroken one, and launches it again wherever that tells causes apart."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from instep.check import events as check_events
from instep.check.analysis.blame import locations
from instep.check.launch.plan import Variation
from instep.check.resume import events
from instep.check.resume.analysis import batches, noise, source, state
from instep.check.resume.analysis.pairs import Pair, span
from instep.check.resume.analysis.records import TrainingRecord
from instep.check.resume.launches import Attempt, ResumeLaunches
from instep.report import Finding, phrases
from instep.report.catalogue import finding

Symptom = Callable[[Pair], bool]

_MOST_TRIALS = 6  # launches that leave out one variable, to learn which are needed
_ROUNDING = 1e-5  # losses that differ by less may only have been summed in another order
_REPLAYS = "batches-replayed", "draws-replayed"


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def has_faults(self) -> bool:
        return any(each.is_fault for each in self.findings)


class _NotRepeatable(Exception):
    """Two unbroken runs differ as the resumed one does."""


class ResumeComparison:
    def __init__(self, launcher: ResumeLaunches, unbroken: Attempt, resumed: Attempt, pair: Pair) -> None:
        self._launcher, self._unbroken, self._resumed, self._pair = launcher, unbroken, resumed, pair
        self._put_back = events.PutBack()
        self._outcome = Outcome()

    def judge(self) -> Outcome:
        try:
            self._outcome.findings[:0] = self._findings()
        except _NotRepeatable:
            self._outcome.gaps.append(
                "two uninterrupted runs train on different data or learning rates: fix `unrepeatable` first"
            )
        return self._outcome

    def _findings(self) -> list[Finding]:
        pair = self._pair
        if lost := state.lost_weights(pair):
            return [lost]
        position, repeated = self._data_and_noise(pair)
        if position.finding:
            return [*state.lost_at_the_start(pair), self._with_cause(position)]
        if repeated:
            return [*state.lost_at_the_start(pair), *filter(None, [state.lost_schedule(pair)]), repeated]
        if draw := noise.other_draw(pair):
            pair = self._pair = self._with_unbroken_draws(pair)
        found = state.lost_at_the_start(pair)
        found += filter(None, [state.lost_schedule(pair) or self._other_rate(pair)])
        found = found or [*filter(None, [state.other_modes(pair) or self._other_training(pair)])]
        found = found or [*state.lost_decisions(pair)]
        found = found or [*filter(None, [state.missed_metric(pair)])]
        return found or ([noise.fresh(draw, pair.trains_alike)] if draw else [])

    def _data_and_noise(self, pair: Pair) -> tuple[batches.Position, Finding | None]:
        """A generator without a seed begins alike in all launches of a check, and would not in the real job."""
        position, repeated = batches.judge(pair), noise.newly_shared(pair) or noise.replayed(pair)
        suspects = self._resumed.launch.run.everywhere(check_events.Suspect)
        unseeded = frozenset(each.key for each in suspects if each.kind in ("stream", "entropy"))
        first = position.finding or repeated
        if pair is self._pair and first and first.slug in _REPLAYS and unseeded:
            varied = self._again("resuming with different default seeds", variation=Variation(varied=unseeded))
            if varied and varied is not pair:
                return self._data_and_noise(varied)
        return position, repeated

    def _again(self, label: str, variation: Variation = Variation(), **changes: object) -> Pair | None:  # noqa: B008
        put_back = replace(self._put_back, **changes)
        attempt = self._launcher.run(
            label, self._resumed.start, len(self._pair), variation=variation, put_back=put_back
        )
        is_whole = not attempt.launch.problem and len(attempt.training) >= len(self._pair)
        return Pair(self._pair.unbroken, attempt.training, self._pair.at) if is_whole else None

    def _with_unbroken_draws(self, pair: Pair) -> Pair:
        """Other draws change every later bit, and would hide whatever else is lost."""
        put_back = events.PutBack(
            draws_from=str(self._unbroken.launch.directory), draw_offsets=noise.draw_offsets(pair)
        )
        self._put_back = put_back
        if again := self._again("resuming with the same random numbers"):
            return again
        self._put_back = events.PutBack()
        return pair

    def _with_cause(self, position: batches.Position) -> Finding:
        assert position.finding
        return position.finding if position.has_cause else self._named_in_the_data(position.finding)

    def _named_in_the_data(self, found: Finding) -> Finding:
        without_cause = found.locations
        if self._named(found, batches.differs_throughout).locations is without_cause:
            found.locations = batches.joined(batches.saved_position(self._pair), found.locations)
        return found

    def _other_rate(self, pair: Pair) -> Finding | None:
        if not (rate := state.other_rate(pair)):
            return None
        places = state.scheduler_places(pair) or locations((pair.load, state.LOAD_NOTE))
        found = finding("schedule-lost", f"{pair.when}, {rate}", step=pair.at, locations=places)
        return self._named(found, lambda each: any(step.number for step, _ in each.other_settings()))

    def _other_training(self, pair: Pair) -> Finding | None:
        """What is left once the known state is equal. Only a run with the same draws can show it."""
        load = locations((pair.load, state.LOAD_NOTE))
        position = batches.judge(pair)
        if key := state.average_that_drifts(pair):
            name = pair.end.resumed.pieces[key].name
            found = finding("state-lost", f"{pair.when}, `{name}` is updated differently", step=pair.at, locations=load)
            return self._named(
                found, lambda each: each.end.unbroken.pieces[key].parts != each.end.resumed.pieces[key].parts
            )
        if pair.trains_alike:
            return _other_length(pair)
        if position.is_harmless:
            self._outcome.remarks.append(
                "a resumed run has the same samples in a different order, so it is not bitwise identical"
            )
            return None
        if noise.other_draw(pair):
            return None
        if step := next((each for each in pair.steps() if not pair.has_same_inputs(each)), None):
            if self._put_back.draws_from and not batches.differs_throughout(pair):
                return None  # a batch that was drawn ahead
            slug = "position-lost" if position.other or position.finding else "state-lost"
            message = f"{pair.when}, the model gets different data from step {pair.at + step.number + 1} on"
            found = finding(slug, message, ranks=[step.rank], step=pair.at, locations=load)
            found.details.append("the random numbers are the same, so random sampling does not explain it")
            return self._named_in_the_data(found)
        return self._other_bits(pair)

    def _other_bits(self, pair: Pair) -> Finding | None:
        size = f"the losses of {span(pair.at, len(pair))} differ by up to {phrases.percent(pair.loss_difference)}"
        found = finding(
            "state-lost", f"{pair.when}, training diverges from an uninterrupted run", step=pair.at, details=[size]
        )
        found.locations = load = locations((pair.load, state.LOAD_NOTE))
        try:
            found = self._named(found, lambda each: not each.trains_alike)
        except _NotRepeatable:
            self._outcome.remarks.append(
                "even two uninterrupted runs differ, so a resumed run was not compared bitwise"
            )
            return None
        if found.locations is not load:
            return found
        if pair.loss_difference < _ROUNDING or (any(pair.other_settings(0)) and not state.other_rate(pair)):
            self._outcome.remarks.append(f"a resumed run differs by rounding: {size}")
            return None
        found.details.append("the weights, the optimizer's state, the batches and the random numbers were the same")
        return state.module_that_differs(pair) or found

    def _named(self, found: Finding, symptom: Symptom) -> Finding:
        """Put the unbroken run's values into variables, and blame the one without which the symptom stays."""
        pair, suspects = self._pair, state.suspects(self._pair)
        if not symptom(pair):
            return found
        values = self._run_unbroken_again(symptom)

        def cures(names: list[str]) -> bool:
            again = self._again("finding the state that is not restored", values_from=values, names=frozenset(names))
            return again is not None and not symptom(again)

        def weight(key: str) -> tuple[bool, ...]:
            return (
                state.starts_again(pair, key),
                "." in key and source.is_set_once(suspects[key]),
                source.is_counted_up(suspects[key]),
            )

        ranked = sorted(suspects, key=weight, reverse=True)
        restarted = [key for key in ranked if weight(key)[0]]
        named = [key for key in ranked if "[" not in key]  # a loaded checkpoint has many items that differ
        groups = dict.fromkeys(map(tuple, (restarted, named, ranked)))
        needed = next((list(group) for group in groups if group and cures(list(group))), [])
        if not needed:
            return found
        for key in needed[_MOST_TRIALS - 1 :: -1] if len(needed) > 1 else []:
            rest = [each for each in needed if each != key]
            if rest and cures(rest):
                needed = rest
        variable = suspects[needed[0]]
        restored = None if state.starts_again(pair, needed[0]) else source.restoration(variable)
        first = source.initialization(variable), "it is initialized here" if restored else "this is not restored"
        loader = None if restored else source.loading_method(variable), "its object is restored here, without it"
        blamed = locations((restored, "this gives it a different value than an uninterrupted run has"), first, loader)
        found.locations = batches.joined(blamed, found.locations)
        found.message += f": {state.change_of(pair, needed[0])}"
        names = phrases.names([suspects[key].name for key in needed])
        found.details.append(f"with the uninterrupted run's {names}, the resumed run matches it")
        return found

    def _run_unbroken_again(self, symptom: Symptom) -> str:
        """The directory of a launch that has written out the variables' values at the checkpoint."""
        pair, unbroken = self._pair, self._unbroken
        first = pair.unbroken.first
        steps = pair.at - first + len(pair)
        again = self._launcher.run("an uninterrupted run", unbroken.start, steps, keeps_values_at=pair.at - first)
        rest = {rank: each[pair.at - first :] for rank, each in again.training.ranks.items()}
        control = Pair(pair.unbroken, TrainingRecord(rest), pair.at)
        if again.launch.problem or len(control) < len(pair) or symptom(control):
            raise _NotRepeatable
        return str(again.launch.directory)


def _other_length(pair: Pair) -> Finding | None:
    """For a job so short that it came to its end."""
    due, taken = len(pair.unbroken) - pair.at, len(pair.resumed)
    if (pair.unbroken.has_finished and taken > due) or (pair.resumed.has_finished and taken < due):
        message = f"{pair.when}, the job ends {'later' if taken > due else 'earlier'} than an uninterrupted one"
        slug = "batches-replayed" if taken > due else "batches-skipped"
        return finding(slug, message, step=pair.at, locations=locations((pair.load, state.LOAD_NOTE)))
    return None
