"""One rank's events, sorted into passes over loaders and iterations of training."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from instep.check import events
from instep.check.launch_events import Rank, Run
from instep.report.places import Place

Role = Literal["train", "eval", "unused"]
PERMUTATIONS = frozenset({"randperm", "shuffle", "permutation", "permuted"})

_STEPS_OF_A_TRAINING_RUN = 3  # an optimizer that first steps later than this trains the script's next model

_OfAPass = events.BatchKey | events.Indices | events.Skimmed | events.PassEnded | events.Cycled | events.StaleSeed


@dataclass(eq=False)
class LoaderPass:
    """One `iter()` of a loader."""

    rank: int
    loader: events.LoaderInfo
    began: events.PassBegan
    step: int
    shown_length: int | None = None  # what `len()` gave the script
    role: Role = "unused"
    ended: events.PassEnded | None = None
    skimmed: events.Skimmed | None = None
    is_cached: bool = False  # by `itertools.cycle`
    stale_attribute: str = ""  # see `events.StaleSeed`
    chunks: list[events.Indices] = field(default_factory=list)
    delivered: list[events.Delivered] = field(default_factory=list)
    loaded: dict[int, events.Loaded] = field(default_factory=dict)  # by batch
    draws: list[events.RandomDraw] = field(default_factory=list)  # by its sampler and its dataset, in any process
    seed_draw: events.RandomDraw | None = None  # from which its workers are seeded
    iterations: list["TrainIteration"] = field(default_factory=list)

    @cached_property
    def indices(self) -> np.ndarray:
        return np.frombuffer(b"".join(chunk.indices for chunk in self.chunks), np.int64)

    @property
    def complete(self) -> bool:
        """Whether every sample of the epoch is known."""
        if self.loader.iterable:
            return self.skimmed.complete if self.skimmed else self.ended is not None and not self.ended.altered
        return any(chunk.complete for chunk in self.chunks) or self.ran_whole

    @property
    def ran_whole(self) -> bool:
        """Whether the script got every batch of the real epoch."""
        if self.ended:
            return not self.ended.altered
        return self._is_read_to_its_length and self.shown_length == self.began.batches

    @property
    def is_over(self) -> bool:
        return self.ended is not None or self._is_read_to_its_length

    @property
    def _is_read_to_its_length(self) -> bool:
        """Lightning stops at a loader's `len()`, and never hears its StopIteration."""
        return len(self.delivered) == self.shown_length

    @property
    def batches(self) -> int | None:
        """How many the real epoch has."""
        if not self.complete:
            return self.began.batches
        return len(self.arrived) if self.loader.iterable else sum(chunk.batches for chunk in self.chunks)

    @property
    def batch_size(self) -> int:
        sizes = [chunk.last_size for chunk in self.chunks] or [each.size for each in self.loaded.values()]
        return max(sizes, default=1)

    @property
    def arrived(self) -> list[events.Loaded]:
        """The batches that the script got, and those that were skimmed. Workers load a few more."""
        numbers = {*(each.key.batch for each in self.delivered), *(self.skimmed.batches if self.skimmed else ())}
        return [self.loaded[batch] for batch in sorted(numbers & {*self.loaded})]

    @cached_property
    def loaded_sizes(self) -> set[int]:
        return {each.size for each in self.loaded.values()}

    @cached_property
    def samples(self) -> np.ndarray:
        """Indices, or for an iterable dataset the digests of the contents."""
        if not self.loader.iterable:
            return self.indices
        return np.array([content for batch in self.arrived for content in batch.contents], np.int64)

    @property
    def shuffles(self) -> list[events.RandomDraw]:
        """The draws that chose its order."""
        if not self.loader.iterable:
            return [draw for draw in self.draws if draw.during == "sampler"]
        drawn = [draw for draw in self.draws if draw.during == "sample"]
        whole = [draw for draw in drawn if draw.name in PERMUTATIONS]
        return (whole if 2 * len(whole) < len(self.samples) else []) + [e for e in drawn if e.name == "randrange"]

    @property
    def training_run(self) -> int:
        return self.iterations[0].training_run if self.iterations else 0

    @property
    def place(self) -> Place | None:
        return next(iter(self.loader.stack), self.began.place)


@dataclass(eq=False)
class TrainIteration:
    """What led to one backward pass."""

    step: int
    batch: int  # iterations with the same number worked on the same data
    forwards: list[events.Forward]
    draws: list[events.RandomDraw]
    backward: events.Backward
    source: LoaderPass | None
    skipped: int = 0  # how many iterations before it were left out
    training_run: int = 0  # scripts that train several models one after another may seed them alike
    tallies: dict[tuple[Place | None, str], int] = field(default_factory=dict)  # of lines that drew very often
    rollouts: list[events.RandomDraw] = field(default_factory=list)  # not in `draws`, as they may be an evaluation's

    @property
    def rows(self) -> list[int]:
        return [row for forward in self.forwards for row in forward.rows]

    @property
    def first_rows(self) -> list[int]:
        """Of its first forward pass, which gets the batch."""
        return self.forwards[0].rows if self.forwards else []

    @property
    def sizes(self) -> set[int]:
        return {size for forward in self.forwards for size in forward.sizes}

    @property
    def place(self) -> Place | None:
        return self.forwards[0].place if self.forwards else self.backward.place


class RankTrace:
    """What one rank loaded, drew and trained on, with the processes that it started."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.number = rank, rank.number
        self._loaders = {each.number: each for each in rank.of(events.LoaderInfo)}
        self._passes: dict[tuple[int, int], LoaderPass] = {}
        self.iterations: list[TrainIteration] = []
        self.free_draws: list[tuple[int, events.RandomDraw]] = []  # outside loaders, each after so many iterations
        self._collect_passes()
        self._assign_roles()
        self._collect_iterations()

    @property
    def passes(self) -> list[LoaderPass]:
        return list(self._passes.values())

    def of(self, role: Role) -> list[LoaderPass]:
        return [each for each in self._passes.values() if each.role == role]

    @property
    def setup_draws(self) -> list[events.RandomDraw]:
        early = [draw for iterations, draw in self.free_draws if not iterations and draw.during in ("other", "no_grad")]
        return [draw for draw in early if not any(draw is each.seed_draw for each in self._passes.values())]

    def _pass(self, key: _OfAPass | None) -> LoaderPass | None:
        return self._passes.get((key.loader, key.epoch)) if key else None

    def means_to_shuffle(self, each: LoaderPass) -> bool:
        """Its sampler says so, or drew an order: for this pass, or beforehand in a method of the user's sampler."""
        if each.shuffles or each.loader.shuffles:
            return True
        methods = tuple(f"{name}." for name in each.loader.sampler_classes)
        drawn = (draw.place for draw in self.setup_draws if draw.name in PERMUTATIONS)
        is_sorted = bool((np.diff(each.indices) >= 0).all())  # the draw only chose which samples it yields
        return any(place and place.function.startswith(methods) for place in drawn) and not is_sorted

    def _collect_passes(self) -> None:
        steps, opening, lengths = 0, None, self.rank.lengths
        for event in (each for process in (self.rank, *self.rank.helpers) for each in process.events):
            steps += isinstance(event, events.Stepped)
            if isinstance(event, events.PassBegan) and event.loader in self._loaders:
                opening = LoaderPass(self.number, self._loaders[event.loader], event, steps, lengths.get(event.loader))
                self._passes.setdefault((event.loader, event.epoch), opening)
            elif isinstance(event, events.Indices) and (found := self._pass(event)):
                found.chunks.append(event)
            elif isinstance(event, events.PassEnded) and (found := self._pass(event)):
                found.ended = event
            elif isinstance(event, events.Skimmed) and (found := self._pass(event)):
                found.skimmed = event
            elif isinstance(event, events.Cycled) and (found := self._pass(event)):
                found.is_cached = True
            elif isinstance(event, events.StaleSeed) and (found := self._pass(event)):
                found.stale_attribute = event.attribute
            elif isinstance(event, events.Loaded) and (found := self._pass(event.key)):
                found.loaded[event.key.batch] = event
            elif isinstance(event, events.Delivered) and (found := self._pass(event.key)):
                found.delivered.append(event)
                opening = None
            elif isinstance(event, events.RandomDraw) and (found := self._pass(event.key)):
                found.draws.append(event)
            elif isinstance(event, events.RandomDraw) and opening and event.name == "random_":
                opening.seed_draw, opening = event, None

    def _assign_roles(self) -> None:
        """A pass has the role that most of its batches had. Loaders prefetch, so no single batch can be trusted."""
        votes: defaultdict[LoaderPass, Counter[Role]] = defaultdict(Counter)
        latest: dict[int, LoaderPass] = {}
        work: list[events.Forward | events.Backward | events.Stepped] = []
        for event in (*self.rank.events, None):
            is_over = isinstance(event, events.PassEnded) and len(latest) == 1 and event.loader in latest
            if work and (event is None or is_over or isinstance(event, events.Delivered)):
                for each in latest.values():
                    votes[each][_role(work)] += 1
                latest, work = {}, []
            if isinstance(event, events.PassBegan) and not work:  # what was read and not used is no part of this
                latest = {number: each for number, each in latest.items() if not each.ended or len(each.delivered) < 2}
            elif isinstance(event, events.Delivered) and (found := self._pass(event.key)):
                latest[event.key.loader] = found
            elif isinstance(event, events.Forward | events.Backward) or (isinstance(event, events.Stepped) and work):
                work.append(event)
        for each, count in votes.items():
            trains = count["train"] > count["eval"] or count["train"] >= 2
            each.role = "train" if trains else "eval" if count["eval"] else "unused"

    def _collect_iterations(self) -> None:
        steps = batches = training_run = skipped = 0
        optimizers: set[int] = set()
        forwards: list[events.Forward] = []
        draws: list[events.RandomDraw] = []
        rollouts: list[events.RandomDraw] = []
        sources: dict[int, LoaderPass] = {}
        unstepped: list[TrainIteration] = []
        tallies: dict[tuple[Place | None, str], int] = {}
        for event in self.rank.events:
            if isinstance(event, events.Delivered) and (found := self._pass(event.key)):
                forwards, draws, rollouts = [], [], []
                if found.role == "train":
                    batches, sources[event.key.loader] = batches + 1, found
            elif isinstance(event, events.RandomDraw) and event.key is None:
                self.free_draws.append((len(self.iterations), event))
                draws.append(event)
            elif isinstance(event, events.Forward) and not event.evaluating:
                forwards.append(event)
            elif isinstance(event, events.Output):  # what fed an evaluation is not training's
                rollouts += [draw for draw in draws if draw.is_rollout and draw.during == "no_grad"]
                draws = [draw for draw in draws if draw.during == "forward" or (sources and draw.during == "other")]
            elif isinstance(event, events.Backward):
                feeding = next(iter(sources.values()), None)
                iteration = TrainIteration(
                    steps, batches or steps, forwards, draws, event, feeding, skipped, training_run, tallies, rollouts
                )
                for each in (self.iterations, unstepped, *(source.iterations for source in sources.values())):
                    each.append(iteration)
                forwards, draws, rollouts, skipped, tallies = [], [], [], 0, {}
            elif isinstance(event, events.Tally):
                tallies[event.place, event.name] = event.count
            elif isinstance(event, events.Skipped):
                skipped = event.backwards
            elif isinstance(event, events.Stepped):
                training_run += event.optimizer not in optimizers and steps >= _STEPS_OF_A_TRAINING_RUN
                optimizers.add(event.optimizer)
                for iteration in unstepped:
                    iteration.training_run = training_run
                steps, unstepped, draws, rollouts = steps + 1, [], [], []
            elif isinstance(event, events.PassBegan):
                sources = {number: each for number, each in sources.items() if not each.ended}


def _role(work: list[events.Forward | events.Backward | events.Stepped]) -> Role:
    """An evaluation that attacks its inputs has backward passes too, but all in eval mode and with no step."""
    kinds, modes = {*map(type, work)}, [each.evaluating for each in work if isinstance(each, events.Forward)]
    if events.Backward in kinds and (events.Stepped in kinds or not modes or not all(modes)):
        return "train"
    return "eval" if modes[-1] else "unused"


def rank_traces(run: Run) -> list[RankTrace]:
    return [RankTrace(rank) for rank in run.ranks]


def passes_by_epoch(traces: list[RankTrace], *roles: Role) -> list[list[LoaderPass]]:
    """The same epoch of the same loader on each rank that has it. Ranks may number their loaders differently."""
    groups: defaultdict[object, list[LoaderPass]] = defaultdict(list)
    for trace in traces:
        seen: Counter[object] = Counter()
        for each in (each for each in trace.passes if each.role in roles):
            made = tuple((place.file, place.line) for place in each.loader.stack)
            seen[made] += 1
            groups[made, seen[made]].append(each)
    return list(groups.values())
