"""The `unrepeatable` question. The first run fixes every source of nondeterminism, and a second varies them all.

Where the two differ, the sources are bisected until each one that matters is varied alone.
"""

from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from instep.check import events
from instep.check.answer import Answer, evidence
from instep.check.launch.plan import EVERYTHING, Variation
from instep.check.launch.session import HASH_SEED, Session
from instep.check.launch.supervisor import Launch
from instep.check.unrepeatable import on_gpus
from instep.check.unrepeatable.analysis import repeatability as judge
from instep.check.unrepeatable.analysis.repeatability import RunDivergence
from instep.report import Finding

PROBES = "instep.check.unrepeatable.probes.plugin"

_LATER = 3 * 86_400 + 3_723.456  # seconds: another day, hour, minute and second
_MOST_LAUNCHES = 14  # enough to find a few sources among some dozens
_MOST_SOURCES = 3  # the next check finds the rest
_MOST_VARIED_ONE_BY_ONE = 4  # for so few, groups would save no launch
_GROUPS = 3
_EXTRA_STEPS = 3  # past the first difference, for sources that act a little later


def answer(session: Session) -> Answer:
    return on_gpus.judged_on_the_cpu(session, _compare(session), _compare)


def _compare(session: Session) -> Answer:
    first = session.first
    second = session.launch("second run", variation=Variation(varied=frozenset({EVERYTHING}), clock=_LATER))
    result = Answer(findings=judge.cuda_kernels(first.run))
    result.examined = evidence(run=2, rank=second.world, iteration=judge.compared(first.run, second.run))
    if not second.run.damage and (at := judge.first_divergence(first.run, second.run)):
        search = _SourceSearch(session, second, at)
        result.findings[:0] = search.findings()
        result.gaps += search.gaps
    if second.problem or not second.run.everywhere(events.Backward):
        result.gaps.append(f"in a second run, {second.problem or 'the script did not train'}")
        result.findings += [each for each in second.guard.errors if each.kind == "hang"]
    elif "finished" in (first.ending, second.ending) and first.steps != second.steps and not first.was_too_heavy:
        result.gaps.append(f"one run took {first.steps} steps and another {second.steps}, for no cause that was found")
    if all(each.is_nan for each in first.run.everywhere(events.Backward) or [events.Backward(None, 0)]):
        result.gaps.append("every loss was NaN, which hides any difference")
    return result


class _SourceSearch:
    def __init__(self, session: Session, second: Launch, at: RunDivergence) -> None:
        self._session, self._second, self._at = session, second, at
        self._candidates = judge.suspects(session.first.run, second.run)
        self._fixed = Variation()
        self._launches = 0
        self.gaps: list[str] = []

    def findings(self) -> list[Finding]:
        """Sources that cannot be fixed come first, since nothing else can be tested while they act."""
        first = self._session.first
        self._base = self._launch(clock=_LATER / 2)
        if not (at := self._divergence(first)):
            return self._sources() or self._derived_seeds() or [judge.of_unknown(self._at, first.run)]
        clocks = [each for each in self._candidates.values() if each.kind == "clock"]
        if seeds := judge.changed_seeds(first.run, self._base.run):
            self._fixed = Variation(fixed_seeds=frozenset(each.site for each in seeds))
            self._base = self._launch()
            if not self._divergence(self._launch(clock=_LATER)):
                return [judge.of_seeds(seeds, at, clocks), *self._sources()]
        elif not self._divergence(self._second) and self._is_the_audits_doing():
            return []
        elif clocks and not judge.first_divergence(first.run, self._launch().run):
            return [judge.of_suspect(clocks[0], at, first.run)]
        return [judge.of_unknown(at, first.run)]

    def _derived_seeds(self) -> list[Finding]:
        """A seed may come from an unseeded generator that is never drawn from, as with `torch.initial_seed()`."""
        if not (seeds := judge.changed_seeds(self._session.first.run, self._second.run)):
            return []
        self._fixed = Variation(fixed_seeds=frozenset(each.site for each in seeds))
        self._base = self._launch()
        if self._divergence(self._launch(varied=frozenset({EVERYTHING}))) or self.gaps:
            return []
        return [judge.of_seeds(seeds, self._at, [])]

    def _is_the_audits_doing(self) -> bool:
        """Only the first run differs. It alone loads samples for `data`, which may fill a cache."""
        if self._divergence(self._launch()):
            return False
        again = self._session.launch("finding the source", audited=True)
        return not (again.problem or self.gaps or judge.first_divergence(self._session.first.run, again.run))

    def _sources(self) -> list[Finding]:
        keys = [key for key, each in self._candidates.items() if each.kind not in ("clock", "draw")]
        found: list[Finding] = []
        streams: list[tuple[Finding, events.Suspect, RunDivergence]] = []
        for key, at in self._bisect([*keys, HASH_SEED]):
            run = self._session.first.run
            each = judge.of_hash_seed(at) if key == HASH_SEED else judge.of_suspect(self._candidates[key], at, run)
            if same_cause := next((other for other in found if _is_one_cause(other, each)), None):
                same_cause.details += [f"also, {each.message}"] if key != HASH_SEED else []
            else:
                found.append(each)
                if key in events.GLOBAL_STREAMS:
                    streams.append((each, self._candidates[key], at))
            if len(found) == _MOST_SOURCES:
                break
        for each, stream, at in streams:
            each.locations = judge.of_suspect(self._at_its_first_effect(stream), at, self._session.first.run).locations
        return found

    def _at_its_first_effect(self, stream: events.Suspect) -> events.Suspect:
        """A generator's first draws may be thrown away, as are initial weights that a checkpoint replaces."""
        lines = [key for key, each in self._candidates.items() if each.kind == "draw" and each.what == stream.key]
        found = chain(self._bisect(lines[:1]), self._bisect(lines[1:])) if len(lines) > 1 else ()
        return next((replace(stream, stack=self._candidates[key].stack) for key, _ in found), stream)

    def _bisect(self, keys: list[str]) -> Iterator[tuple[str, RunDivergence]]:
        size = 1 if len(keys) <= _MOST_VARIED_ONE_BY_ONE else -(-len(keys) // _GROUPS)
        for group in (keys[start : start + size] for start in range(0, len(keys), size)):
            if self._launches < _MOST_LAUNCHES and (at := self._divergence(self._launch(varied=frozenset(group)))):
                yield from self._bisect(group) if len(group) > 1 else [(group[0], at)]

    def _launch(self, **changes: object) -> Launch:
        self._launches += 1
        steps = min(self._at.step + _EXTRA_STEPS, self._session.limits.steps) if self._at.trains else None
        launch = self._session.launch("finding the source", variation=replace(self._fixed, **changes), steps=steps)
        self.gaps += [f"two runs differ, and in a run to find the source, {launch.problem}"] if launch.problem else []
        return launch

    def _divergence(self, launch: Launch) -> RunDivergence | None:
        at = judge.first_divergence(self._base.run, launch.run)
        return at if at and (at.trains or not self._at.trains) else None


def _is_one_cause(one: Finding, other: Finding) -> bool:
    """One seeding call cures several streams, and a set's order comes from the hash seed."""
    same_line = [each.line for each in one.locations[:1]] == [each.line for each in other.locations[:1]]
    return one.slug == other.slug and (same_line or one.slug in ("unseeded-stream", "seeded-too-late", "set-order"))
