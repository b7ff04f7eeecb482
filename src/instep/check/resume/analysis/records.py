"""One launch's records, joined into the steps that each rank took."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from instep.check import events as check_events
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.launch_events import Rank, Run
from instep.check.resume import events
from instep.instrument.log import Reader
from instep.report.places import Place

E = TypeVar("E")
DrawSite = tuple[Place | None, str, str]  # with the generator and the function
PieceKey = tuple[str, str]  # its kind, and what tells it from others of that kind in any launch

_MOST_STEPS_A_BATCH = 2  # a GAN steps two optimizers
_FEWEST_SEEDINGS = 8  # by one line of one process, which is more than a launch has epochs
# Each `iter()` of a DataLoader draws one number so, whose effect shows in the workers' draws. `randint` uses it too.
_WORKERS_SEED = "random_"


@dataclass(eq=False)
class TrainStep:
    pieces: dict[PieceKey, events.StatePiece] = field(default_factory=dict)
    variables: dict[str, events.ScriptVariable] = field(default_factory=dict)
    loops: list[events.LoopPosition] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    rows: list[list[int]] = field(default_factory=list)
    draw_counts: dict[str, int] = field(default_factory=dict)
    settings: dict[tuple[str, str], float] = field(default_factory=dict)  # by optimizer and name
    losses: list[float] = field(default_factory=list)
    draws: dict[DrawSite, list[check_events.RandomDraw]] = field(default_factory=dict)
    # The last batch that a loader had given by then. Loaders read ahead, and do so alike in a resumed run.
    source: LoaderPass | None = None
    batch: int | None = None  # a digest of its indices, or of a stream's batch itself

    def of(self, kind: events.PieceKind) -> dict[PieceKey, events.StatePiece]:
        return {key: piece for key, piece in self.pieces.items() if piece.kind == kind}

    @cached_property
    def weights(self) -> frozenset[int | float]:
        return frozenset(digest for piece in self.of("weights").values() for digest in piece.parts.values())

    @property
    def has_indices(self) -> bool:
        return self.source is not None and not self.source.loader.iterable


@dataclass(eq=False)
class TrainingRecord:
    """For a resumed launch that stands for the whole job, the steps before its own are those that it resumed from."""

    ranks: dict[int, list[TrainStep]]
    recorded: list[events.ResumeEvent] = field(default_factory=list)  # of all processes, rank 0's first
    first: int = 0  # the launch's own first step
    has_finished: bool = False  # the script came to its end
    saves_in_child: bool = False  # a process that is no rank writes files, and nothing waits for it
    reseeding: frozenset[str] = frozenset()  # lines that seed a generator for each step or sample
    began_in_mid_epoch: bool = False  # a resumed launch opens a new pass wherever it begins

    @classmethod
    def read(cls, directory: Path, run: Run, has_finished: bool) -> "TrainingRecord":
        files = read_files(directory)
        ranks = {rank.number: _steps(rank, files.get(rank.lineage, [])) for rank in run.ranks}
        recorded = [event for lineage in sorted(files) for event in files[lineage]]
        children = (files[each] for each in files.keys() - {rank.lineage for rank in run.ranks})
        in_child = any(isinstance(event, events.Serialized) for each in children for event in each)
        seedings = (Counter(each.site for each in process.of(check_events.Seeding)) for process in run.processes)
        reseeding = frozenset(site for each in seedings for site, count in each.items() if count >= _FEWEST_SEEDINGS)
        ranks = {number: steps for number, steps in ranks.items() if steps}
        return cls(ranks, recorded, 0, has_finished, in_child, reseeding)

    def __len__(self) -> int:
        return min(map(len, self.ranks.values()), default=0)

    @property
    def steps(self) -> list[TrainStep]:
        """Of the first rank that trains."""
        return next(iter(self.ranks.values()), [])[: len(self)]

    def of(self, kind: type[E]) -> list[E]:
        return [event for event in self.recorded if isinstance(event, kind)]

    @property
    def first_process(self) -> list[events.ResumeEvent]:
        """The events of the first one that trains."""
        starts = [at for at, each in enumerate(self.recorded) if isinstance(each, events.ResumeProcessStarted)]
        stepping = next((at for at, each in enumerate(self.recorded) if isinstance(each, events.TrainingStep)), 0)
        first = max((at for at in starts if at <= stepping), default=0)
        return self.recorded[first : next((at for at in starts if at > stepping), None)]

    def after(self, earlier: "TrainingRecord", steps: int) -> "TrainingRecord":
        ranks = {rank: earlier.ranks[rank][:steps] + own for rank, own in self.ranks.items()}
        return replace(self, ranks=ranks, first=steps, began_in_mid_epoch=steps not in earlier.epoch_starts)

    @cached_property
    def epoch_starts(self) -> list[int]:
        """The steps that begin an epoch: a pass over a loader, or else an iteration of the outermost loop."""
        epochs = [step.source or (step.loops[0].value if step.loops else None) for step in self.steps]
        starts = [at for at in range(1, len(epochs)) if epochs[at] != epochs[at - 1] and epochs[at] is not None]
        if starts and starts[0] <= _MOST_STEPS_A_BATCH and not self.steps[0].source:  # it is a loop over steps
            return [0]
        return [0, *(at for at in starts if at != self.first or not self.began_in_mid_epoch)]

    def epoch_around(self, step: int) -> tuple[int, int | None]:
        """Its first step, and the next epoch's if that was reached."""
        starts = self.epoch_starts
        return max(at for at in starts if at <= step), next((at for at in starts if at > step), None)


def read_files(directory: Path) -> dict[str, list[events.ResumeEvent]]:
    """By lineage."""
    files = (list(Reader(path, events.ResumeEvent)) for path in directory.glob(f"*{events.SUFFIX}"))
    return {each[0].lineage: each for each in files if each}


def _steps(rank: Rank, recorded: list[events.ResumeEvent]) -> list[TrainStep]:
    stepping = list(dict.fromkeys(each.optimizer for each in recorded if isinstance(each, events.OptimizerSettings)))
    steps: list[TrainStep] = []
    for event in recorded:
        if isinstance(event, events.TrainingStep):
            state = event.state
            pieces = dict(_keyed(state.pieces, stepping))
            steps.append(TrainStep(pieces, state.variables, state.loops, event.inputs, event.rows, event.draws))
        elif isinstance(event, events.OptimizerSettings):
            for name, value in event.values.items():
                steps[-1].settings.setdefault((str(stepping.index(event.optimizer)), name), value)
    _add_batches_and_draws(rank, steps)
    ends = [each for each in recorded if isinstance(each, events.StateAfterStep)]
    return steps + [TrainStep(dict(_keyed(each.pieces, stepping))) for each in ends[-1:]]


def _keyed(pieces: list[events.StatePiece], stepping: list[str]) -> Iterator[tuple[PieceKey, events.StatePiece]]:
    """Optimizers are told apart by the order of their first steps, since a resumed launch may make more of them."""
    counts: dict[PieceKey, int] = defaultdict(int)
    knows_stepping = any(each.kind == "weights" and each.name in stepping for each in pieces)
    for piece in pieces:
        if piece.kind in ("weights", "optimizer") and knows_stepping:
            if piece.name in stepping:
                yield (piece.kind, str(stepping.index(piece.name))), piece
        else:
            counts[piece.kind, piece.name] += 1
            yield (piece.kind, f"{piece.name} {counts[piece.kind, piece.name]}"), piece


def _add_batches_and_draws(rank: Rank, steps: list[TrainStep]) -> None:
    passes = {(each.loader.number, each.began.epoch): each for each in RankTrace(rank).of("train")}
    in_workers = defaultdict(list)
    for draw in (draw for helper in rank.helpers for draw in helper.of(check_events.RandomDraw)):
        in_workers[draw.key].append(draw)
    pending = iter(steps)
    step, delivered = next(pending, None), None
    for event in rank.events:
        if step is None:
            break
        if isinstance(event, check_events.Delivered) and (event.key.loader, event.key.epoch) in passes:
            delivered = event
            for draw in in_workers[event.key]:
                _add_draw(step, draw)
        elif isinstance(event, check_events.RandomDraw):
            if event.key is None or (event.key.loader, event.key.epoch) in passes:
                _add_draw(step, event)
        elif isinstance(event, check_events.Backward):
            step.losses.append(event.value)
            if delivered:
                step.source = passes[delivered.key.loader, delivered.key.epoch]
                step.batch = _identity(step.source, delivered)
        elif isinstance(event, check_events.Stepped) and step.losses:
            step = next(pending, None)


def _add_draw(step: TrainStep, draw: check_events.RandomDraw) -> None:
    seeds_workers = draw.name == _WORKERS_SEED and not draw.shape and draw.during != "sampler"
    if draw.during != "weights" and not seeds_workers and not draw.is_a_librarys:
        step.draws.setdefault((draw.place, draw.stream, draw.name), []).append(draw)


def _identity(source: LoaderPass, delivered: check_events.Delivered) -> int:
    """Indices do not change with the augmentation."""
    chunks = [each for each in source.chunks if each.batches]
    if source.loader.iterable or delivered.key.batch >= len(chunks):
        return delivered.digest
    return hash((source.loader.size, chunks[delivered.key.batch].indices))
