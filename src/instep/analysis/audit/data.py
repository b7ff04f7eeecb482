"""The `data` question: is each sample seen once an epoch, in a fresh order, and is evaluation kept apart?"""

from collections import Counter
from collections.abc import Iterator

from instep.analysis.audit import evaluation, leaks, order, rows, sharding
from instep.analysis.audit.holdings import Holdings
from instep.analysis.audit.story import Pass, are_replicas, side_by_side, stories
from instep.findings import Finding, NotChecked, Report
from instep.records import check
from instep.records.plan import Variation
from instep.records.run import Run


class Audit:
    def __init__(self, run: Run) -> None:
        self.told = stories(run)
        self._holdings, self._replicas = Holdings(self.told), are_replicas(run)
        self._by_rank = {story.number: story for story in self.told}
        self._world = [*self._by_rank]

    def report(self) -> Report:
        report = Report(findings=_one_for_each_cause(filter(None, self._findings())), remarks=list(self._limits()))
        followed = any(self._is_followed(each) for story in self.told for each in story.of("train"))
        if not followed and not any(turn.rows for story in self.told for turn in story.turns):
            reason = "no DataLoader fed the training, and no module was called with a batch of tensors"
            report.not_checked.append(NotChecked("data", reason))
        report.passed += [] if report.not_checked else ["data"]
        return report

    def paddings(self) -> list[evaluation.Padding]:
        """One for each evaluation loader that is padded."""
        found: dict[object, evaluation.Padding] = {}
        for passes in filter(self._is_everywhere, side_by_side(self.told, "eval")):
            if passes[0].loader.maker == "transformers":  # its Trainer pads, and removes the repeats itself
                continue
            same = all(self._holdings.is_indexed(each) and self._holdings.same(passes[0], each) for each in passes)
            if same and all(each.ended for each in passes) and (extra := sharding.padding(passes)):
                found.setdefault((passes[0].loader.stack, passes[0].loader.size), evaluation.Padding(passes, extra))
        return list(found.values())

    def closer_look(self) -> Variation | None:
        """A launch that shows more of the iterable datasets: their rest, and their samples without augmentation."""
        passes = [each for story in self.told for each in story.passes if each.loader.iterable]
        trained = [each for each in passes if each.role == "train"]
        ranks, made = {each.rank for each in trained}, {each.loader.stack for each in trained}
        unread = {(each.rank, each.loader.number) for each in passes if each.loader.stack in made}
        variation = Variation(
            skims=any(each.role != "unused" and each.ended and each.ended.altered for each in passes),
            unread=frozenset(each for each in unread if self._replicas and each[0] not in ranks),
            still_draws=frozenset(site for each in trained for site in _augmenting(each)),
        )
        return None if variation == Variation() else variation

    def without_augmentation(self) -> list[Finding]:
        """What the streams show in a launch that held their draws still."""
        found = [*self._never_read()]
        for passes in side_by_side(self.told, "train")[:2]:
            # Samples that are made of their draws alone have all come out the same.
            if passes[0].loader.iterable and all(map(_is_varied, passes)):
                found.append(sharding.across_workers(passes[0]))
                if self._is_everywhere(passes):
                    found.append(sharding.across_ranks(passes, self._by_rank, self._holdings))
        for each in filter(None, found):
            each.details.append("the samples were compared with the draws that are made for each one held still")
        return _one_for_each_cause(filter(None, found))

    def _never_read(self) -> Iterator[Finding | None]:
        for passes in side_by_side(self.told, "train", "unused")[:2]:
            if self._replicas and len(passes) > 1 and passes[0].loader.iterable:
                yield sharding.never_read(passes, self._by_rank)

    def _is_followed(self, each: Pass) -> bool:
        return bool(len(each.samples)) if each.loader.iterable else self._holdings.is_indexed(each)

    def _is_everywhere(self, passes: list[Pass]) -> bool:
        return self._replicas and len(passes) == len(self.told) and all(map(self._is_followed, passes))

    def _findings(self) -> Iterator[Finding | None]:
        told, holdings = self.told, self._holdings
        trainings, evaluations = side_by_side(told, "train"), side_by_side(told, "eval")
        # What holds for the first epochs of a loader holds for the rest, and each costs a pass over its indices.
        divided = [passes for passes in (*trainings[:4], *evaluations[:4]) if self._is_everywhere(passes)]
        for passes in divided:
            yield sharding.across_ranks(passes, self._by_rank, holdings)
        if self._replicas and not any(passes[0].role == "train" for passes in divided):
            yield rows.same_batches(told) or rows.lagging_batches(told) or rows.overlap(told) or rows.trailing(told)
        for passes in trainings:
            yield sharding.across_workers(passes[0])
        yield from self._never_read()
        yield from leaks.by_loaders(told, holdings)
        if not trainings or not evaluations:
            yield leaks.by_rows(told)
        for passes in order.epochs(told[0]):
            yield order.same_order(passes, holdings, self._world) or order.cached(passes, self._world)
        if not trainings:
            yield rows.same_order(told[0], self._world)
        for passes in evaluations[:4]:
            if len(passes) == len(told) or not passes[0].loader.partitions:
                yield evaluation.left_out(passes, told, holdings)

    def _limits(self) -> Iterator[str]:
        """What a pass does not cover."""
        first = self.told[0]
        if len(self.told) > 1 and not self._replicas:
            yield "the ranks are not replicas of one model, so they may share data and random streams"
        if not first.of("train"):
            yield "data: no DataLoader fed the training, so it was judged by the rows that reached the model"
        elif all(len(passes) < 2 for passes in order.epochs(first)):
            yield "data: there was no second epoch whose order could be compared with the first"
        if not any(each.evaluating for story in self.told for each in story.rank.of(check.Forward)):
            yield "data: no evaluation ran"
        elif not any(self._is_followed(each) for story in self.told for each in story.of("eval")):
            yield "data: no DataLoader that could be followed fed the evaluation, so a leak into it may be missed"


def _augmenting(each: Pass) -> set[str]:
    """The lines that draw for most samples of a stream that has epochs, and data to read."""
    if not (each.ended and each.loader.stores_rows):
        return set()
    counts = Counter(draw.place.site for draw in each.draws if draw.place and draw.during == "sample")
    return {site for site, count in counts.items() if 2 * count >= max(len(each.samples), 8)}


def _is_varied(each: Pass) -> bool:
    rows = [row for turn in each.turns for forward in turn.forwards[:1] for row in forward.rows]
    workers = len({batch.worker for batch in each.arrived})  # which may all yield the same
    return len({*rows}) >= max(0.9 * len(rows) / max(workers, 1), 16)


def _one_for_each_cause(findings: Iterator[Finding]) -> list[Finding]:
    """Findings that blame one line are merged, and an error wins over a note."""
    by_line: dict[object, Finding] = {}
    for each in sorted(findings, key=lambda each: each.severity != "error"):
        line = next(((location.file, location.line) for location in each.locations), None)
        known = by_line.setdefault(line if each.slug != "same-order" else (line, each.slug), each)
        if known.slug != each.slug and each.severity == "error":
            known.details += [detail for detail in each.details if detail not in known.details]
            if each.slug == "eval-leak" and each.message not in known.message:
                known.message += f", and {each.message}"
    return list(by_line.values())
