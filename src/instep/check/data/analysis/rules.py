"""The `data` question: is each sample seen once an epoch, in a fresh order, and is evaluation kept apart?"""

from collections import Counter
from collections.abc import Iterator

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_groups import RankGroups
from instep.check.analysis.rank_trace import LoaderPass, passes_by_epoch, rank_traces
from instep.check.answer import Answer, evidence
from instep.check.data.analysis import coverage, evaluation, leaks, model_parallel, order, rows, sharding
from instep.check.data.analysis.sample_identity import NEARLY_ALL, SampleIdentity
from instep.check.launch.plan import Variation
from instep.check.launch_events import Run
from instep.report import SEVERITIES, Finding, phrases

_EPOCHS_JUDGED = 4  # of the loaders that one line makes
_STREAM_EPOCHS_JUDGED = 2  # the first may be a peek
_FEWEST_DRAWS = 4  # from a line that augments; fewer may each choose a file
_FEWEST_VARIED_ROWS = 16  # fewer may differ by a label alone
_NOTHING_FOLLOWED = "no DataLoader fed the training, and no module was called with a batch of tensors"


class DataAnalysis:
    def __init__(self, run: Run) -> None:
        self.traces = rank_traces(run)
        self._identity, self._groups = SampleIdentity(self.traces), RankGroups(self.traces)
        self._group, self._is_divided = self._groups.largest, len(self._groups.largest) > 1
        self._by_rank = {trace.number: trace for trace in self.traces}

    def answer(self) -> Answer:
        mismatched = [*model_parallel.mismatches(self._groups, self._identity)][:1]
        found = [*mismatched, *filter(None, self._findings())]
        if mismatched or self._groups.unexplained:  # other ranks may train on what the group leaves out
            found = [each for each in found if each.slug != "samples-dropped"]
        findings = _one_for_each_cause(iter(found))
        for each in findings:
            if each.slug == "same-batches" and self._groups.is_model_parallel:
                each.fix = model_parallel.SAME_BATCHES_FIX
        examined = self._examined()
        gaps = [*self._gaps()] + [_NOTHING_FOLLOWED] * (not examined)
        return Answer(findings=findings, examined=examined, gaps=gaps, remarks=list(self._limits()))

    def _examined(self) -> str:
        ranks = len(self.traces)
        followed = [[each for each in trace.of("train") if self._is_followed(each)] for trace in self._group]
        if not any(followed):
            seen = sum(len(iteration.rows) for trace in self._group for iteration in trace.iterations)
            return evidence(rank=ranks, row=seen)
        samples = sum(max((len(each.samples) for each in passes), default=0) for passes in followed)
        return evidence(rank=ranks, epoch=max(map(len, followed)), sample=samples)

    def _gaps(self) -> Iterator[str]:
        if self._groups.unexplained:
            yield self._groups.gap
        for trace in self.traces:
            failures = {each.source: each.reason for each in trace.rank.everywhere(events.SampleDigestsFailed)}
            for each in (*trace.of("train"), *trace.of("eval")):
                if (reason := failures.get(each.loader.source)) and not self._identity.of(each):
                    where = f" at {blame.line(each.place)}" if each.place else ""
                    yield (
                        f"loading samples of the loader{where} in a forked process {reason}; "
                        "make its dataset work as it would in a DataLoader's worker, or try --device cpu"
                    )

    def paddings(self) -> list[evaluation.EvalPadding]:
        """One for each evaluation loader that is padded."""
        found: dict[object, evaluation.EvalPadding] = {}
        for passes in filter(self._is_everywhere, passes_by_epoch(self._group, "eval")):
            if passes[0].loader.maker == "transformers":  # its Trainer pads, and removes the repeats itself
                continue
            same = all(self._identity.is_indexed(each) and self._identity.same(passes[0], each) for each in passes)
            if same and all(each.is_over for each in passes) and (extra := sharding.padding(passes)):
                found.setdefault((passes[0].loader.stack, passes[0].loader.size), evaluation.EvalPadding(passes, extra))
        return list(found.values())

    def repeats_on_every_rank(self) -> bool:
        """Whether the ranks' equal batches may be repeated augmentation, with one copy for each rank."""
        return any(map(sharding.may_repeat_on_purpose, self._divided_epochs()))

    def copies_in_a_row(self) -> list[int]:
        return [sharding.copies_in_a_row(passes) for passes in self._divided_epochs() if not passes[0].loader.iterable]

    def _divided_epochs(self) -> Iterator[list[LoaderPass]]:
        return filter(self._is_everywhere, _first_of_each_loader(passes_by_epoch(self._group, "train")))

    def stream_variation(self) -> Variation | None:
        """A launch that shows more of the iterable datasets: their rest, and their samples without augmentation."""
        passes = [each for trace in self.traces for each in trace.passes if each.loader.iterable]
        trained = [each for each in passes if each.role == "train"]
        ranks, made = {each.rank for each in trained}, {each.loader.stack for each in trained}
        unread = {(each.rank, each.loader.number) for each in passes if each.loader.stack in made}
        variation = Variation(
            skims=any(each.role != "unused" and each.ended and each.ended.altered for each in passes),
            unread=frozenset(each for each in unread if self._is_divided and each[0] not in ranks),
            frozen_draws=frozenset(site for each in trained for site in _augmenting(each)),
        )
        return None if variation == Variation() else variation

    def without_augmentation(self) -> list[Finding]:
        """What the streams show in a launch that gave all their samples the same augmentation."""
        found = [*self._never_read()]
        for passes in passes_by_epoch(self._group, "train")[:_STREAM_EPOCHS_JUDGED]:
            # Samples that are made of their draws alone have all come out the same.
            if passes[0].loader.iterable and all(map(_is_varied, passes)):
                found += map(sharding.across_workers, passes)
                if self._is_everywhere(passes):
                    found.append(sharding.across_ranks(passes, self._by_rank, self._identity))
        for each in filter(None, found):
            each.details.append("the samples were compared with the same augmentation for each")
        return _one_for_each_cause(filter(None, found))

    def _never_read(self) -> Iterator[Finding | None]:
        for passes in passes_by_epoch(self._group, "train", "unused")[:_STREAM_EPOCHS_JUDGED]:
            if len(passes) > 1 and passes[0].loader.iterable:
                yield sharding.never_read(passes, self._by_rank)

    def _is_followed(self, each: LoaderPass) -> bool:
        return bool(len(each.samples)) if each.loader.iterable else self._identity.is_indexed(each)

    def _is_everywhere(self, passes: list[LoaderPass]) -> bool:
        return self._is_divided and len(passes) == len(self._group) and all(map(self._is_followed, passes))

    def _findings(self) -> Iterator[Finding | None]:
        traces, group, identity = self.traces, self._group, self._identity
        trainings, evaluations = passes_by_epoch(traces, "train"), passes_by_epoch(traces, "eval")
        # What holds for the first epochs of a loader holds for the rest, and each costs a pass over its indices.
        epochs = [
            *_first_of_each_loader(passes_by_epoch(group, "train")),
            *_first_of_each_loader(passes_by_epoch(group, "eval")),
        ]
        divided = [passes for passes in epochs if self._is_everywhere(passes)]
        misdivided = [sharding.across_ranks(passes, self._by_rank, identity) for passes in divided]
        yield from misdivided
        if self._is_divided and not any(passes[0].role == "train" for passes in divided):
            yield rows.across_ranks(group)
        for passes in trainings:
            yield from map(sharding.across_workers, passes)
        for passes in () if any(misdivided) else epochs:  # shares that overlap leave samples out too
            if passes[0].role == "train" and len(passes) == len(group):
                yield coverage.left_out(passes, group, identity)
        yield from self._never_read()
        yield from leaks.by_loaders(traces, group, identity)
        if not trainings or not evaluations:
            yield leaks.by_rows(traces)
        for trace in traces:
            for passes in order.epochs(trace):
                yield order.same_order(passes, trace, identity) or order.cached(passes)
            if not trainings:
                yield rows.same_order(trace)
        for passes in _first_of_each_loader(evaluations):
            if len(passes) == len(traces) or not passes[0].loader.partitions:
                yield evaluation.left_out(passes, traces, identity)

    def _limits(self) -> Iterator[str]:
        """What a pass does not cover."""
        first = max(self.traces, key=lambda trace: bool(trace.of("train")))
        if len(self._group) < len(self.traces):
            group = phrases.ranks(trace.number for trace in self._group)
            yield f"data: not all ranks are data-parallel replicas, so the division of the data was judged on {group}"
        passes = [each for trace in self.traces for each in trace.passes if each.role != "unused"]
        if any(each.loader.iterable and not each.complete and not each.began.epoch for each in passes):
            yield (
                "data: an iterable dataset was not read to its end, so its length and its remaining samples are unknown"
            )
        if not first.of("train"):
            yield "data: no DataLoader fed the training, so it was judged by the rows that reached the model"
        elif all(len(passes) < 2 for passes in order.epochs(first)):
            yield "data: there was no second epoch whose order could be compared with the first"
        used = {
            each.loader.source: (each.role, self._identity.of(each)) for each in first.passes if each.role != "unused"
        }
        if len({role for role, _ in used.values()}) > 1:
            partial = [
                digests for _, digests in used.values() if digests and len(digests.contents) < digests.event.size
            ]
            for digests in partial[:1]:
                yield (
                    f"data: training and evaluation read separate datasets, and {len(digests.contents):,} of one's "
                    f"{digests.event.size:,} samples were compared by content, so a small leak may be missed"
                )
        if not any(each.evaluating for trace in self.traces for each in trace.rank.of(events.Forward)):
            yield "data: no evaluation ran"
        elif not any(self._is_followed(each) for trace in self.traces for each in trace.of("eval")):
            yield "data: the evaluation used no DataLoader that instep could observe, so a leak into it may be missed"


def _first_of_each_loader(epochs: list[list[LoaderPass]]) -> Iterator[list[LoaderPass]]:
    seen: Counter[object] = Counter()
    for passes in epochs:
        seen[passes[0].loader.stack] += 1
        if seen[passes[0].loader.stack] <= _EPOCHS_JUDGED:
            yield passes


def _augmenting(each: LoaderPass) -> set[str]:
    """The lines that draw for most samples of a stream that has epochs, and data to read."""
    if not (each.ended and each.loader.stores_rows):
        return set()
    counts = Counter(draw.place.site for draw in each.draws if draw.place and draw.during == "sample")
    return {site for site, count in counts.items() if count >= max(len(each.samples) / 2, _FEWEST_DRAWS)}


def _is_varied(each: LoaderPass) -> bool:
    rows = [row for iteration in each.iterations for row in iteration.first_rows]
    workers = len({batch.worker for batch in each.arrived})  # which may all yield the same
    return len({*rows}) >= max(NEARLY_ALL * len(rows) / max(workers, 1), _FEWEST_VARIED_ROWS)


def _one_for_each_cause(findings: Iterator[Finding]) -> list[Finding]:
    """Findings that blame one line are merged, and the most severe wins."""
    by_line: dict[object, Finding] = {}
    for each in sorted(findings, key=lambda each: SEVERITIES.index(each.severity)):
        line = next(((location.file, location.line) for location in each.locations), None)
        known = by_line.setdefault(line if each.slug != "same-order" else (line, each.slug), each)
        if known.message == each.message:
            known.ranks = sorted({*known.ranks, *each.ranks})
        elif known.slug != each.slug and each.severity == "error":
            known.details += [detail for detail in each.details if detail not in known.details]
            if each.slug == "eval-leak" and each.message not in known.message:
                known.message += f", and {each.message}"
    return list(by_line.values())
