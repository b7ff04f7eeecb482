"""Where two launches diverge, and the words for each source of nondeterminism."""

import math
from dataclasses import dataclass, replace
from typing import Any

from instep.check import events
from instep.check.analysis import blame
from instep.check.launch_events import Rank, Run
from instep.report import Finding, phrases
from instep.report.catalogue import finding
from instep.report.places import Place

_SOURCES = {
    "entropy": ("unseeded-generator", "{what} changes the training", "is seeded by the operating system"),
    "set": (
        "set-order",
        "the order of a set changes the training",
        "{what} come out of a set in a different order in each process",
    ),
    "hash": ("string-hash", "the hash of a string changes the training", "Python randomizes this in each process"),
    "empty": (
        "uninitialised-memory",
        "uninitialised memory reaches the training",
        "holds whatever was in memory, and is read before it is written",
    ),
    "completion": (
        "completion-order",
        "{what} makes the training depend on which work finishes first",
        "gives results as they finish",
    ),
    "thread": ("thread-race", "the training depends on which thread runs first", "starts threads that race"),
    "listing": (
        "listing-order",
        "the order in which {what} lists a folder changes the training",
        "gives a different order on another file system, or once the files are copied",
    ),
    "clock": ("reads-clock", "the training depends on the time of day", "reads the clock"),
}
_MOST_KERNELS = 5


@dataclass(frozen=True)
class RunDivergence:
    rank: int
    step: int
    what: str  # completes "the runs first differ in"
    place: Place | None
    trains: bool = True  # or else only evaluation differs
    size: str = ""  # how far apart the losses get


def first_divergence(one: Run, other: Run) -> RunDivergence | None:
    """The first difference in the part that both ran. Only losses, gradients, weights and outputs count."""
    found = [each for pair in zip(one.ranks, other.ranks, strict=False) if (each := _divergence_of_rank(*pair))]
    return min(found, key=lambda each: (not each.trains, each.step), default=None)


def _divergence_of_rank(one: Rank, other: Rank) -> RunDivergence | None:
    steps, first = 0, None
    for a, b in zip(_training(one), _training(other), strict=False):
        if (what := _difference(a, b)) and not first:
            first = RunDivergence(one.number, steps, what, getattr(a, "place", None))
        if first and what and isinstance(a, events.Backward | events.Stepped):
            return replace(first, size=_size(one, other))
        if isinstance(a, events.Stepped):  # inputs that differ and change nothing are forgotten
            steps, first = steps + 1, None
    outputs = [rank.of(events.Output) for rank in (one, other)]
    if len(outputs[0]) == len(outputs[1]) and outputs[0] != outputs[1]:
        forwards = [each for each in one.of(events.Forward) if each.evaluating]
        places = [each.place for each, a, b in zip(forwards, *outputs, strict=False) if a != b]
        return RunDivergence(
            one.number, steps, "the model's outputs in evaluation", next(iter(places), None), trains=False
        )
    return None


def _size(one: Rank, other: Rank) -> str:
    pairs = zip(one.of(events.Backward), other.of(events.Backward), strict=False)
    gaps = [abs(a.value - b.value) / max(abs(a.value), abs(b.value)) for a, b in pairs if a.value != b.value]
    largest = max(filter(math.isfinite, gaps), default=0)
    return f"their losses differ by up to {phrases.percent(largest)}" if largest else "their losses stay equal"


def compared(one: Run, other: Run) -> int:
    """How many backward passes `first_divergence` compares on the rank that has most."""
    pairs = zip(one.ranks, other.ranks, strict=False)
    return max((min(len(rank.of(events.Backward)) for rank in pair) for pair in pairs), default=0)


def _training(rank: Rank) -> list[Any]:
    kinds = events.Backward | events.Stepped
    return [e for e in rank.events if isinstance(e, kinds) or (isinstance(e, events.Forward) and not e.evaluating)]


def _difference(one: Any, other: Any) -> str | None:
    if type(one) is not type(other):
        return "what the script does next"
    if isinstance(one, events.Forward):
        return "the model's inputs" if one.inputs != other.inputs else None
    if isinstance(one, events.Backward):
        return "the loss" if one.loss != other.loss else None
    return (
        "the gradients" if one.gradients != other.gradients else "the weights" if one.weights != other.weights else None
    )


def suspects(*runs: Run) -> dict[str, events.Suspect]:
    """By key, each where the user's code first used it."""
    found: dict[str, events.Suspect] = {}
    for each in sorted(
        (each for run in runs for each in run.everywhere(events.Suspect)), key=lambda each: not each.stack
    ):
        found.setdefault(each.key, each)
    return found


def changed_seeds(one: Run, other: Run) -> list[events.Seeding]:
    """For each line whose seed differs, its first such call."""
    others = {process.lineage: process for process in other.processes}
    found: dict[str, events.Seeding] = {}
    for process in (each for each in one.processes if each.lineage in others):
        for a, b in zip(process.of(events.Seeding), others[process.lineage].of(events.Seeding), strict=False):
            if a.site == b.site and a.seed != b.seed:
                found.setdefault(a.site, a)
    return list(found.values())


def of_suspect(suspect: events.Suspect, at: RunDivergence, run: Run) -> Finding:
    if suspect.kind == "stream":
        return _of_stream(suspect, at, run)
    slug, message, note = _SOURCES[suspect.kind]
    return _finding(
        slug, message.format(what=suspect.what), at, *_called(suspect.stack, note.format(what=suspect.what))
    )


def _called(stack: tuple[Place, ...], note: str) -> list[tuple[Place | None, str]]:
    return list(zip(stack, (note, "called from here"), strict=False))


def _of_stream(suspect: events.Suspect, at: RunDivergence, run: Run) -> Finding:
    names = {suspect.key, "torch"} if suspect.key == "cuda" else {suspect.key}
    seedings = {
        process.lineage: found[0].stack[0]
        for process in run.processes
        if (found := [each for each in process.of(events.Seeding) if each.stream in names and each.stack])
    }
    first_draw = _called(suspect.stack[:1], "draws from it")
    seeded = [rank for rank in run.ranks if rank.lineage in seedings]
    if len(seeded) == len(run.ranks):
        seeding = seedings[seeded[0].lineage], "the seed is set here"
        noted = *_called(suspect.stack, "generates random numbers before the seed is set"), seeding
        return _finding("seeded-too-late", f"{suspect.what} is used before it is seeded", at, *noted)
    if seeded:
        message = f"{suspect.what} is seeded only on {phrases.ranks(rank.number for rank in seeded)}"
        seeding = seedings[seeded[0].lineage], "other ranks do not get here"
        return _finding("unseeded-stream", message, at, seeding, *first_draw)
    if above := next((place for name, place in seedings.items() if run.ranks[0].lineage.startswith(f"{name}/")), None):
        message = f"{suspect.what} is seeded in the process that starts the ranks, and not in the ranks"
        return _finding("unseeded-stream", message, at, (above, "a spawned process does not inherit this"), *first_draw)
    return _finding("unseeded-stream", f"{suspect.what} is never seeded", at, *first_draw)


def of_seeds(seeds: list[events.Seeding], at: RunDivergence, clocks: list[events.Suspect]) -> Finding:
    first = seeds[0]
    near = [each for each in clocks if any(_is_near(each.stack[0], place) for place in first.stack if each.stack)]
    clock = next(((each.stack[0], "a guess: it comes from this reading of the clock") for each in near), (None, ""))
    noted = _called(first.stack, "a different seed in each run")
    return _finding("seed-varies", "the seed itself differs from run to run", at, *noted, clock)


def _is_near(reading: Place, seeding: Place) -> bool:
    return reading.file == seeding.file and ("seed" in reading.source.lower() or reading.line == seeding.line)


def of_hash_seed(at: RunDivergence) -> Finding:
    return _finding("set-order", "the training depends on Python's hash seed, probably through the order of a set", at)


def of_unknown(at: RunDivergence, run: Run) -> Finding:
    found = _finding("source-unknown", "two runs differ, with every known source of nondeterminism fixed", at)
    guesses = [each for each in suspects(run).values() if each.kind == "thread" and each.stack]
    found.locations += blame.locations(*((each.stack[0], "a guess: these threads may race") for each in guesses[:1]))
    return found


def _finding(slug: str, message: str, at: RunDivergence, *noted: tuple[Place | None, str]) -> Finding:
    if not at.trains:
        message = message.replace("the training", "the evaluation")
    proof = "" if slug == "source-unknown" else "with all other sources of nondeterminism fixed, "
    return finding(
        slug,
        message,
        severity="note" if not at.trains else "warning" if slug == "listing-order" else "error",
        ranks=[at.rank],
        step=at.step,
        locations=blame.locations(*noted, (at.place, "the difference first shows here")),
        details=[
            f"{proof}two runs first differ in {at.what} at step {at.step}"
            + (f", and {at.size}" if at.trains else "; the training itself is deterministic")
        ],
    )


def cuda_kernels(run: Run) -> list[Finding]:
    used = {each.name: each.place for each in reversed(run.everywhere(events.NondeterministicOp))}
    if not used:
        return []
    names = sorted(used)
    return [
        finding(
            "cuda-kernels",
            f"on a GPU these operations may be nondeterministic: {', '.join(names)}",
            severity="note",
            locations=blame.locations(*((used[name], name) for name in names[:_MOST_KERNELS])),
        )
    ]
