"""Compares two recordings rank by rank. Whatever could not be compared is said, and is never a pass."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from instep.record import command_line, events
from instep.record.diff import matching, resumption, wording
from instep.record.diff.divergence import Divergence, RankComparison, compare_rank
from instep.record.diff.evidence import ComparedCounts
from instep.record.reader import EventReader, ProcessRecord, Recording
from instep.report import Finding, NotChecked, Report, phrases

_MOST_GAPS, _MOST_CHANGES = 20, 40  # about a screen of each, however many ranks there are
_FOLLOWING = 8  # differences from the blamed one on, which is enough to draw four for each run


def compare(a: Recording, b: Recording) -> Report:
    comparison = _RunComparison(a, b)
    for rank in sorted(a.ranks.keys() & b.ranks.keys()):
        comparison.add_rank(rank)
    return comparison.report()


class _RunComparison:
    def __init__(self, a: Recording, b: Recording) -> None:
        self.a, self.b = a, b
        self.resumed_at = resumption.first_steps(a, b)
        self.depth = min(a.plan.depth, b.plan.depth, key=events.DEPTHS.index)
        self.divergences: list[
            tuple[int, Divergence]
        ] = []  # the earliest so far, each with its process's attempt in its rank
        self.gaps: dict[str, list[int]] = defaultdict(list)  # the ranks of each
        self.changes: dict[str, list[int]] = defaultdict(list)
        self.side_difference: Finding | None = None
        self.evidence = ComparedCounts()
        self.saved_by_one: dict[str, str] = {}
        for name, run in (("A", a), ("B", b)):
            if missing := [rank for rank in range(run.world) if rank not in run.ranks]:
                self.gaps[f"{name} has no file, so gather those of all hosts into it"] = missing
            if run.truncated:
                self.gaps[f"{run.truncated[0]} of {name} is truncated before its first entry"] = []

    def add_rank(self, rank: int) -> None:
        ours, theirs = self.a.ranks[rank], self.b.ranks[rank]
        if len(ours) != len(theirs):
            self.gaps[f"A started {phrases.count(len(ours), 'time')} and B {len(theirs)}"].append(rank)
        for attempt, (one, other) in enumerate(zip(ours, theirs, strict=False)):
            if not self.divergences or attempt <= self.divergences[0][0]:
                self._add_process(rank, attempt, one, other)

    def report(self) -> Report:
        report = Report(command="diff", subject=f"{self.a.folder} {self.b.folder}", remarks=list(self._remarks()))
        gaps = [f"{phrases.ranks(ranks)}: {text}" if ranks else text for text, ranks in self.gaps.items()]
        if self.divergences:
            report.findings.append(self._finding())
            report.remarks += [f"not compared: {gap}" for gap in gaps]
            return report
        gaps += self._lack_of_evidence()
        report.findings += filter(None, [self.side_difference])
        report.not_checked = [NotChecked("unrepeatable", gap) for gap in gaps[:_MOST_GAPS]]
        report.remarks += self._not_compared()
        if not gaps:
            report.passed = ["unrepeatable"]
            report.examined = {"unrepeatable": f"bitwise identical on {self.evidence.text()}"}
        elif self.evidence.amounts():
            report.remarks.append(f"compared on {self.evidence.text()}")
        return report

    def _lack_of_evidence(self) -> Iterator[str]:
        evidence = self.evidence
        if self.a.world != self.b.world and not evidence.has_updates:
            yield "the runs have different numbers of ranks, and no updated weights that could be compared"
        elif not evidence.amounts():
            yield "the records have no step in common"
        elif 1 in (self.a.format, self.b.format) and not evidence.has_updates:
            yield "a record of format 1 holds no updated weights: record that run again"

    def _not_compared(self) -> Iterator[str]:
        for run in "AB":
            if names := [name for name, saver in self.saved_by_one.items() if saver == run]:
                yield f"not compared, since only {run} saves them in that step: {phrases.names(names)}"
        if self.evidence.unreadable:
            yield f"{phrases.count(self.evidence.unreadable, 'value')} could not be read, only what followed from them"
        if 1 in (self.a.format, self.b.format):
            yield "format 1 holds only the floating-point tensors that `torch.save` and safetensors write"

    def _keeps(self, site: events.Site) -> bool:
        if self.a.world != self.b.world:  # each rank then has other data, and only the updates can be the same
            shared = matching.is_state(site) and (site.decisive or site.kind == "variable")
            return shared or site.kind in ("initial", "gradient", "setting", "weights", "final", "leaf")
        if self.a.format != self.b.format and site.kind in ("field", "converted", "variable"):
            return False
        if site.kind == "initial" and (self.a.plan.first != self.b.plan.first or any(self.resumed_at)):
            return False
        return (
            site.kind != "collective"
            and events.DEPTH_OF.get(site.kind, "step") in events.DEPTHS[: events.DEPTHS.index(self.depth) + 1]
        )

    def _add_process(self, rank: int, attempt: int, one: ProcessRecord, other: ProcessRecord) -> None:
        firsts = (0, 0) if attempt else self.resumed_at
        a, b = EventReader(one.path, firsts[0]), EventReader(other.path, firsts[1])
        best = (self.divergences[0][0], self.divergences[0][1].step) if self.divergences else None
        compared = compare_rank(rank, a, b, self._keeps, best[1] if best and best[0] == attempt else None)
        self.evidence.unreadable += compared.kinds.pop("unreadable", 0)
        self.evidence.kinds += compared.kinds
        self.evidence.ranks.add(rank)
        self.evidence.steps.update(compared.whole)
        self.saved_by_one |= compared.saved_by_one
        last = compared.last
        for change in _changes(a.facts_at(last), b.facts_at(last)):
            self.changes[change].append(rank)
        if compared.side_difference and (
            self.side_difference is None or compared.side_difference[0] < (self.side_difference.step or 0)
        ):
            self.side_difference = wording.describe_side_difference(rank, *compared.side_difference)
        if divergence := compared.divergence:
            if reason := self._incomparable(divergence, events.SHARDED in a.facts_at(last) | b.facts_at(last)):
                self.gaps[reason].append(rank)
            elif best == (attempt, divergence.step):
                self.divergences.append((attempt, _trimmed(divergence)))
            else:
                self.divergences = [(attempt, _trimmed(divergence))]
        elif not (best and best[0] == attempt and last >= best[1]):
            for gap in self._gaps(compared, a, b):
                self.gaps[gap].append(rank)

    def _incomparable(self, divergence: Divergence, sharded: bool) -> str | None:
        """Why fingerprints that differ do not show that the values do."""
        layouts = [event.layout for event in divergence.proof[:2] if event]
        devices = [layout.partition(" on ")[2] for layout in layouts]
        if len({*devices} - {""}) == 2 and "cpu" in devices:
            return f"A computes on {devices[0]} and B on {devices[1]}, whose fingerprints never match"
        if self.a.format != self.b.format and {*devices} != {"cpu"} and divergence.proof.event.site.kind != "setting":
            return "the records have different formats, whose fingerprints of such a value differ: record both again"
        if self.a.world != self.b.world and (sharded or len({each.partition(" on ")[0] for each in layouts}) == 2):
            return "the ranks hold different shards of the tensors in A than in B, so their fingerprints never match"
        return None

    def _gaps(self, compared: RankComparison, a: EventReader, b: EventReader) -> Iterator[str]:
        if compared.unread:
            yield wording.describe_unread(compared.unread)
        if compared.undecided:
            yield wording.describe_undecided(compared.undecided)
        if compared.overflowed:
            yield "the runs' operations differ too much within one step to be matched"
        if compared.unequal_calls and not compared.whole:
            yield "no optimizer step was seen, and one run calls its model more often than the other"
        for name, run, stream, other in (("A", self.a, a, b), ("B", self.b, b, a)):
            yield from (f"in {name}, {gap}" for gap in stream.gaps)
            step = max(stream.finished + 1, run.plan.first + stream.first)
            if stream.step is not None or stream.gaps or stream.finished - stream.first == run.plan.last:
                continue
            if stream.end is None:
                yield f"{name} is truncated in step {step}"
            elif stream.end.error:
                yield f"{name} ended with {stream.end.error} in step {step}"
            elif _goes_on(other, step):
                yield f"{name} ends after {phrases.count(step, 'step')}, and the other run continues"

    def _finding(self) -> Finding:
        divergences = sorted((divergence for _, divergence in self.divergences), key=_earliness)
        first = divergences[0]
        alike = [each.rank for each in divergences if _likeness(each) == _likeness(first)]
        found = wording.describe(first, sorted(alike))
        if later := [each.rank for each in divergences if each.rank not in alike]:
            found.details.append(f"later in that step, the runs also diverge on {phrases.ranks(later)}")
        if first.step == (began := max(self.a.plan.first, self.b.plan.first)) > 0:
            found.details.append(f"recording began at step {began}, so the runs may have diverged earlier")
        if self.depth != "op":
            found.details.append(
                "to name the operation, record that step in more detail for both runs, and diff again:"
            )
            found.details += [
                _deeper(run, first.step - at) for run, at in zip((self.a, self.b), self.resumed_at, strict=True)
            ]
            if command_line.has_hidden(self.a.plan.command + self.b.plan.command):
                found.details.append(
                    f"put back each argument that is shown as {command_line.HIDDEN}: records hold no text"
                )
        elif first.blamed.event.site.kind == "batch":
            found.details.append("loader workers are not recorded: with num_workers=0 the dataset's operations are")
        return found

    def _remarks(self) -> Iterator[str]:
        yield f"A is {self.a.folder}, and B is {self.b.folder}"
        for resumed, unbroken, at in zip("AB", "BA", self.resumed_at, strict=True):
            if at:
                steps = phrases.count(at, "step")
                yield (
                    f"{resumed} resumes from the weights that {unbroken} had after {steps}, so steps are numbered as "
                    f"in {unbroken}"
                )
        if self.a.world != self.b.world:
            yield f"ranks: {self.a.world} in A, {self.b.world} in B; only gradients, weights, settings and saves count"
        if self.a.plan.command != self.b.plan.command:
            yield f"command: `{shlex.join(self.a.plan.command)}` in A, `{shlex.join(self.b.plan.command)}` in B"
        elif self.divergences and command_line.has_hidden(self.a.plan.command):
            yield f"command: `{shlex.join(self.a.plan.command)}` in both, but what is {command_line.HIDDEN} may differ"
        everyone = self.a.ranks.keys() & self.b.ranks.keys()
        for change, ranks in list(self.changes.items())[:_MOST_CHANGES]:
            yield change if set(ranks) == everyone else f"{change} ({phrases.ranks(ranks)})"
        if self.a.plan.depth != self.b.plan.depth:
            yield f"A has depth `{self.a.plan.depth}` and B `{self.b.plan.depth}`; the coarser is compared"
        if left_out := self.a.left_out + self.b.left_out:
            yield f"left out: {phrases.count(left_out, 'file')} of processes that are not ranks"


def _goes_on(stream: EventReader, step: int) -> bool:
    """Whether it finishes that step. A run that merely evaluates after its last step does not."""
    while stream.step is not None and stream.finished < step:
        stream.take(stream.step, matching.EVENTS_AT_ONCE)
    return stream.finished >= step


def _changes(a: dict[str, str], b: dict[str, str]) -> Iterator[str]:
    for name in {**a, **b} if a and b else ():
        if a.get(name) != b.get(name):
            yield f"{name}: {a.get(name, 'none')} in A, {b.get(name, 'none')} in B"


def _trimmed(divergence: Divergence) -> Divergence:
    """Keep what the wording needs, so that memory does not grow with the ranks."""
    start, kinds = (
        divergence.others.index(divergence.blamed),
        {"generator", "field", divergence.blamed.event.site.kind} - events.DEPTH_OF.keys(),
    )
    later = [each for each in divergence.others[start + _FOLLOWING :] if each.event.site.kind in kinds]
    divergence.others = divergence.others[start : start + _FOLLOWING] + later
    return divergence


def _earliness(divergence: Divergence) -> tuple[int, int]:
    """A difference crosses to other ranks only through a collective, and so shows there at a later clock."""
    return divergence.blamed.event.clock, divergence.blamed.event.site.kind in ("gradient", "weights")


def _likeness(divergence: Divergence) -> object:
    return _earliness(divergence), matching.identity(divergence.blamed.event.site)


def _deeper(run: Recording, step: int) -> str:
    folder = f"{run.folder.resolve().name}-step-{step}"
    flags = ["--record", str(run.folder.parent / folder), "--depth", "op", "--record-steps", str(step)]
    return "  " + shlex.join(["instep", "run", *flags, *run.plan.command])
