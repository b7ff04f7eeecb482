"""Whether a resumed run goes on with the data where the unbroken one does."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, takewhile

from instep.check.analysis import blame
from instep.check.analysis.loop_ends import runs_to_its_end
from instep.check.resume.analysis import noise, source, state
from instep.check.resume.analysis.pairs import Aligned, Pair, span
from instep.check.resume.analysis.records import TrainingRecord, TrainStep
from instep.check.resume.analysis.state import LOAD_NOTE
from instep.check.resume.events import LoopPosition
from instep.report import Finding, Location, phrases
from instep.report.catalogue import finding

_MOST_REORDERED = 4  # a loader's workers take turns, and begin again with the first
_REPEATED_ROWS, _ROWS_BY_CHANCE = 0.25, 0.02  # shares of the rows after a checkpoint that were trained on before it


@dataclass
class Position:
    """What the batches show. Without a finding they are the same, unless `other` is set."""

    finding: Finding | None = None
    has_cause: bool = False  # the finding's first line is more than the place where the checkpoint is read
    other: Aligned | None = None  # the first step with a batch that may only have been drawn afresh
    is_harmless: bool = False  # that batch begins another order of the same samples


def judge(pair: Pair) -> Position:
    step = next((each for each in pair.steps() if pair.at + each.number not in _matches(pair, each)), None)
    if step is None:
        return _other_iteration(pair)
    if shared := _shared_by_ranks(pair):
        return Position(shared, has_cause=True)
    if matches := _matches(pair, step):
        return _moved(pair, step, matches)
    if (found := _other_iteration(pair)).finding:
        return found
    if pair.at + step.number in pair.unbroken.epoch_starts:
        return Position(other=step, is_harmless=True)
    return _reshuffled(pair, step) if step.resumed.has_indices else _repeated_rows(pair, step)


def differs_throughout(pair: Pair) -> bool:
    """Even in the second half, by when nothing is left of what was read ahead."""
    later = (step for step in pair.steps() if 2 * step.number >= len(pair) - 1)
    return not all(map(pair.has_same_inputs, later))


def _matches(pair: Pair, step: Aligned) -> list[int]:
    """The steps of the unbroken run that have this step's batch: by what reached the model, or else by its indices."""
    steps, inputs = pair.unbroken.ranks[step.rank], pair.inputs_of(step)
    if step.resumed.batch is None:
        return [at for at, each in enumerate(steps) if each.inputs[:1] == inputs[:1]]
    same = [at for at, each in enumerate(steps) if each.inputs == inputs]
    indexed = [at for at, each in enumerate(steps) if each.batch == step.resumed.batch]
    return same if 0 < len(same) < len(steps) else indexed


def _shared_by_ranks(pair: Pair) -> Finding | None:
    for one, other in combinations(pair.steps(min(1, len(pair) - 1)), 2):
        if one.resumed.inputs[:1] == other.resumed.inputs[:1] and one.unbroken.inputs[:1] != other.unbroken.inputs[:1]:
            return finding(
                "one-rank-on-all",
                f"{pair.when}, {phrases.ranks([one.rank, other.rank])} now train on the same batches",
                ranks=[one.rank, other.rank],
                step=pair.at,
                locations=blame.locations((pair.load, LOAD_NOTE)),
                details=["one rank's position in the data, or its generator, is restored on all of them"],
            )
    return None


def _moved(pair: Pair, step: Aligned, matches: list[int]) -> Position:
    due, loops = pair.at + step.number, _other_loop(pair)
    is_ahead = loops is not None and loops[1].remaining < loops[0].remaining
    earlier, later = [at for at in matches if at < due], [at for at in matches if at > due]
    taken = later[0] if later and (is_ahead or not earlier) else earlier[-1]
    if not step.resumed.has_indices and due < taken <= due + _MOST_REORDERED and _comes_later(pair, step):
        return Position(other=step, is_harmless=True)
    following = [each for each in pair.steps() if each.rank == step.rank and each.number >= step.number]
    run = list(takewhile(lambda each: taken + each.number - step.number in _matches(pair, each), following))
    if taken > due:
        slug, effect = "batches-skipped", f"the batches of {span(due, taken - due)} are never trained on"
    else:
        count = min(len(run), due - taken)
        slug, effect = (
            "batches-replayed",
            f"{span(due, count)} repeat{'s' * (count == 1)} the batches of {span(taken, count)}",
        )
    if not step.number and _has_epochs(pair) and taken == pair.unbroken.epoch_around(pair.at)[0] < due:
        return _restarted(pair, effect)
    places = _loop_places(pair, loops[1]) if loops else []
    places = places or _seeding_places(pair, step)
    if not places and step.resumed.source and (loop := step.resumed.source.began.place):
        differing = {each.identifier for each in state.suspects(pair).values() if each.number is not None}
        if count_line := source.count_of_skipped(loop, pair.load, differing):
            places = blame.locations(
                (count_line, "this decides where the data resumes"), (loop, "the batches are read here")
            )
    located = joined(places, _load(pair))
    found = finding(slug, f"{pair.when}, {effect}", ranks=[step.rank], step=pair.at, locations=located)
    return Position(found, has_cause=bool(places))


def _seeding_places(pair: Pair, step: Aligned) -> list[Location]:
    """Where the generator that chooses the data is seeded, if it has come back to a state that was used before."""
    draw = noise.repeated_order(pair, step.rank, step.number)
    if not draw and not step.resumed.has_indices:
        draw = noise.seeded_again(pair, step.rank, step.number)
    if not draw or not draw.place or not (seeding := blame.seeding(draw)) or seeding.site == draw.place.site:
        return []
    return blame.locations(*noise.seeding_places(draw), (draw.place, "this chooses the data"))


def saved_position(pair: Pair) -> list[Location]:
    """Where the user's own stream or sampler saves and restores its position: a guess, if no variable is the cause."""
    if not (reader := pair.start.resumed.source):
        return []
    stream, loader = reader.loader.stream_place, reader.loader
    owners = [(stream.file, stream.function.rpartition(".")[0])] if stream else []
    files = [each.file for each in (*loader.stack, *(draw.place for draw in reader.shuffles)) if each]
    owners += [(file, name) for name in loader.sampler_classes for file in dict.fromkeys(files)]
    for file, name in owners:
        if saved := source.last_statement(file, name, "state_dict"):
            return blame.locations(
                (saved, "this may be ahead of training, or leave out what was read but not yet used (a guess)"),
                (source.last_statement(file, name, "load_state_dict"), "the position is restored here"),
            )
    return []


def joined(first: list[Location], rest: list[Location]) -> list[Location]:
    return first + [each for each in rest if all((each.file, each.line) != (one.file, one.line) for one in first)]


def _has_epochs(pair: Pair) -> bool:
    """A stream or a sampler that goes back to its start before any epoch has ended may never end one."""
    step = pair.start.unbroken
    has_length = step.source is not None and step.source.began.batches is not None
    return len(pair.unbroken.epoch_starts) > 1 or has_length or (len(step.loops) > 1 and step.loops[1].value > 0)


def _comes_later(pair: Pair, step: Aligned) -> bool:
    soon = (
        each for each in pair.steps() if each.rank == step.rank and 0 < each.number - step.number <= _MOST_REORDERED
    )
    return any(pair.at + step.number in _matches(pair, each) for each in soon)


def _restarted(pair: Pair, effect: str) -> Position:
    step = pair.start.resumed
    loop = step.source.began.place if step.source else step.loops[-1].place if step.loops else None
    found = finding(
        "epoch-restarted",
        f"{pair.when}, the epoch restarts: {effect}",
        severity="warning",
        step=pair.at,
        locations=blame.locations((loop, "this begins at the epoch's first batch"), (pair.load, LOAD_NOTE)),
    )
    return Position(found, has_cause=True)


def _other_loop(pair: Pair) -> tuple[LoopPosition, LoopPosition] | None:
    """The outermost loop, if it is at another iteration whether that is counted from its start or from its end."""
    for ours, theirs in zip(pair.start.unbroken.loops[:1], pair.start.resumed.loops[:1], strict=False):
        if ours.place == theirs.place and ours.value != theirs.value and ours.remaining != theirs.remaining:
            return ours, theirs
    return None


def _other_iteration(pair: Pair) -> Position:
    """Where every epoch has the same order, or a new one, only the loop shows that one is trained twice."""
    if not (loops := _other_loop(pair)) or not runs_to_its_end(loops[1].place):
        return Position()
    more = loops[1].remaining - loops[0].remaining
    is_per_step = pair.unbroken.steps[0].loops[:1] != pair.unbroken.steps[min(2, len(pair.unbroken) - 1)].loops[:1]
    amount = phrases.count(abs(more), "iteration" if is_per_step else "epoch")
    effect = f"the loop is at {loops[1].value} and not {loops[0].value}, so the job trains {amount}"
    message = f"{pair.when}, {effect} {'more' if more > 0 else 'less'} than an uninterrupted one"
    slug = "batches-replayed" if more > 0 else "batches-skipped"
    located = joined(_loop_places(pair, loops[1]), _load(pair))
    return Position(finding(slug, message, step=pair.at, locations=located), has_cause=True)


def _loop_places(pair: Pair, loop: LoopPosition) -> list[Location]:
    start = loop.place and source.restoration_of_start(loop.place, pair.load)
    return blame.locations((start, "this tells the loop where to begin"), (loop.place, f"it resumes at {loop.value}"))


def _load(pair: Pair) -> list[Location]:
    return blame.locations((pair.load, LOAD_NOTE))


def _reshuffled(pair: Pair, step: Aligned) -> Position:
    """The rest of an epoch in another order: harmless only if it has the samples that were still to come."""
    if step.number or not (counts := epoch_difference(pair)):
        return Position(other=step)
    first, end = pair.unbroken.epoch_around(pair.at)
    if end is not None and pair.resumed.epoch_around(0)[1] == end - first:
        return _restarted(pair, f"it is trained in full in another order, after {span(first, pair.at - first)} of it")
    if not any(counts):
        return Position(other=step, is_harmless=True)
    message = f"{pair.when}, the rest of the epoch is taken from a different shuffle: {describe(*counts)}"
    shuffle = next(iter(step.resumed.source.shuffles), None) if step.resumed.source else None
    loader = step.resumed.source.place if step.resumed.source else None
    own = blame.own_shuffle(step.resumed.source) if step.resumed.source else None
    places = blame.locations(
        (blame.seeding(own) or (loader if shuffle else None), "this shuffles"), (pair.load, LOAD_NOTE)
    )
    return Position(finding("position-lost", message, step=pair.at, locations=places), has_cause=shuffle is not None)


def describe(repeated: int, missed: int) -> str:
    return f"{phrases.count(repeated, 'sample')} of it come{'s' * (repeated == 1)} twice, and {missed:,} never"


def epoch_difference(pair: Pair) -> tuple[int, int] | None:
    """How many samples of the interrupted epoch come twice, and how many never; None where that cannot be told."""
    first, end = pair.unbroken.epoch_around(pair.at)
    resumed_end = pair.resumed.epoch_around(0)[1]
    source_pass = pair.start.unbroken.source
    if end is None or resumed_end is None or source_pass is None or not pair.start.resumed.has_indices:
        return None
    own_first = max(first, pair.unbroken.first)
    batches = sum(chunk.batches for chunk in source_pass.chunks)
    a_step = batches / (end - (own_first if batches < _longest_pass(pair.unbroken) else first))
    due = list(_last_samples(pair.unbroken, pair.at, round((end - pair.at) * a_step)))
    came = list(_last_samples(pair.resumed, 0, round(resumed_end * a_step)))
    if source_pass.loader.replacement or len({*source_pass.indices.tolist()}) < len(source_pass.indices):
        return None
    return len({*came} - {*due}), len({*due} - {*came})


def _longest_pass(training: TrainingRecord) -> int:
    return max(sum(chunk.batches for chunk in step.source.chunks) for step in training.steps if step.source)


def _last_samples(training: TrainingRecord, step: int, batches: int) -> Iterator[int]:
    """Counted from the end of a pass, since a script may read its first batches only to drop them."""
    for steps in training.ranks.values():
        if (each := steps[step].source) and batches:
            chunks = [chunk for chunk in each.chunks if chunk.batches][-batches:]
            yield from each.indices[-sum(chunk.last_size for chunk in chunks) :].tolist()


def share_seen_before(pair: Pair) -> float | None:
    """Of the rows that a resumed run trains on. None where even an unbroken run repeats rows."""
    before = {row for steps in pair.unbroken.ranks.values() for row in _rows(steps[: pair.at])}
    ours = [row for steps in pair.unbroken.ranks.values() for row in _rows(steps[pair.at :])]
    theirs = [row for steps in pair.resumed.ranks.values() for row in _rows(steps[: pair.at])]
    if not ours or not theirs or sum(map(before.__contains__, ours)) > _ROWS_BY_CHANCE * len(ours):
        return None
    return sum(map(before.__contains__, theirs)) / len(theirs)


def _rows(steps: list[TrainStep]) -> Iterator[int]:
    return (row for step in steps for rows in step.rows for row in rows)


def _repeated_rows(pair: Pair, step: Aligned) -> Position:
    if (share := share_seen_before(pair) or 0) < _REPEATED_ROWS:
        return Position(other=step)
    message = f"{pair.when}, {phrases.percent(share)} of the samples of the next steps were trained on before"
    places = _seeding_places(pair, step)
    found = finding("batches-replayed", message, step=pair.at, locations=joined(places, _load(pair)))
    return Position(found, has_cause=bool(places))


def on_other_ranks(pair: Pair) -> str | None:
    """What is repeated or left out where the batches have another size."""
    if (counts := epoch_difference(pair)) is not None:
        return f"the interrupted epoch does not cover each sample once: {describe(*counts)}" if any(counts) else None
    if pair.is_at_epoch_start and pair.start.unbroken.has_indices:
        return None  # a new epoch has all samples again, and an augmentation may come out the same by chance
    share = share_seen_before(pair) or 0
    return (
        f"{phrases.percent(share)} of the samples of the next steps were trained on before"
        if share > _ROWS_BY_CHANCE
        else None
    )
