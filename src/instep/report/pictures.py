"""Lays out the report's three pictures. Each has a bounded number of rows, however many ranks or layers there are."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from instep.report import LayerError, Track, phrases
from instep.report.sample_map import ProcessEpoch

MOST_TRACKS, MOST_LANES, MOST_LAYERS = 8, 24, 32
MOST_CELLS = 4096
_COLOURS = 6
_SHADES = 3
_MOST_SAMPLES, _MOST_STREAMS = 256, 64


class Cell(NamedTuple):
    rank: int
    style: str


class Split(NamedTuple):
    rows: list[tuple[str, str, Track]]  # label, style, events
    cells: list[Cell]  # every rank, where there are too many for a row each
    hidden: int  # ranks in no row

    @property
    def waits(self) -> bool:
        return any(mark.kind == "wait" for _, _, track in self.rows for mark in track.own)


def split(tracks: list[Track], blamed: list[int]) -> Split:
    alike: dict[object, Track] = {}
    for track in tracks:
        key = track.name, tuple(track.shared), tuple(track.own)
        alike.setdefault(key, replace(track, ranks=[])).ranks += track.ranks
    groups = sorted(alike.values(), key=lambda track: (-len(track.ranks), track.ranks == blamed))
    shown = groups[:MOST_TRACKS]
    styles = [f"c{min(index, _COLOURS - 1)}" for index in range(len(groups))]
    cells = sorted(Cell(rank, style) for track, style in zip(groups, styles, strict=True) for rank in track.ranks)
    if len(cells) <= MOST_TRACKS and not any(track.name for track in groups):
        by_rank = {rank: (style, track) for track, style in zip(groups, styles, strict=True) for rank in track.ranks}
        return Split([(f"rank {rank}", *by_rank[rank]) for rank in sorted(by_rank)], [], 0)
    rows = [
        (track.name or phrases.ranks(track.ranks), style, track) for track, style in zip(shown, styles, strict=False)
    ]
    hidden = sum(len(track.ranks) for track in groups[MOST_TRACKS:])
    return Split(rows, _bounded(cells, "c0") if len(cells) > MOST_TRACKS else [], hidden)


class Strip(NamedTuple):
    """A row of unit squares, as one SVG path for each style."""

    width: int
    paths: dict[str, str]


class SeenRow(NamedTuple):
    lane: ProcessEpoch
    samples: Strip
    streams: Strip
    notes: list[str]


class Seen(NamedTuple):
    rows: list[SeenRow]
    cells: list[Cell]
    hidden: int  # lanes


def seen(lanes: list[ProcessEpoch]) -> Seen:
    lanes = sorted(lanes, key=lambda lane: (lane.role != "train", lane.epoch, lane.rank, lane.worker or 0))
    lanes = _without_repeated_evaluation(lanes)
    overlaps = _Overlaps(lanes)
    notes = [overlaps.notes(lane) for lane in lanes]
    chosen = sorted(sorted(range(len(lanes)), key=lambda index: not notes[index])[:MOST_LANES])
    samples = min(max((len(lanes[index].samples) for index in chosen), default=0), _MOST_SAMPLES)
    streams = min(max((len(lanes[index].streams) for index in chosen), default=0), _MOST_STREAMS)
    rows = [
        SeenRow(lane, _strip(overlaps.samples(lane), samples), _strip(overlaps.streams(lane), streams), notes[index])
        for index in chosen
        for lane in [lanes[index]]
    ]
    marked = {lane.rank for lane, note in zip(lanes, notes, strict=True) if note}
    cells = [Cell(rank, "c1" if rank in marked else "c0") for rank in sorted({lane.rank for lane in lanes})]
    return Seen(rows, _bounded(cells, "c0") if len(lanes) > len(rows) else [], len(lanes) - len(rows))


def _without_repeated_evaluation(lanes: list[ProcessEpoch]) -> list[ProcessEpoch]:
    """Evaluation is meant to be the same each time, so it is drawn once."""
    firsts: dict[object, ProcessEpoch] = {}
    for index, lane in enumerate(lanes):
        alike = lane.rank, lane.worker, tuple(lane.samples), tuple(lane.streams)
        firsts.setdefault(alike if lane.role == "eval" else index, lane)
    return list(firsts.values())


class _Overlaps:
    """What the lanes have in common."""

    def __init__(self, lanes: list[ProcessEpoch]) -> None:
        self._samples = Counter((lane.role, lane.epoch, each) for lane in lanes for each in set(lane.samples))
        self._streams = Counter(each for lane in lanes for each in set(lane.streams))
        self._roles = {
            role: {each for lane in lanes if lane.role == role for each in lane.samples} for role in ("train", "eval")
        }
        self._leaked = self._roles["train"] & self._roles["eval"]
        self._first_epoch: dict[object, int] = {}
        for lane in lanes:
            self._first_epoch.setdefault(self._order(lane), lane.epoch)

    def samples(self, lane: ProcessEpoch) -> list[tuple[str, int]]:
        return [
            (
                "leak"
                if each in self._leaked
                else "twice"
                if self._samples[lane.role, lane.epoch, each] > 1
                else "once",
                each,
            )
            for each in lane.samples
        ]

    def streams(self, lane: ProcessEpoch) -> list[tuple[str, int]]:
        return [("twice" if self._streams[each] > 1 else "once", each) for each in lane.streams]

    def notes(self, lane: ProcessEpoch) -> list[str]:
        samples, streams = (Counter(kind for kind, _ in row) for row in (self.samples(lane), self.streams(lane)))
        first = self._first_epoch[self._order(lane)]
        facts = {
            f"{phrases.count(samples['twice'], 'sample')} shared": samples["twice"],
            f"{samples['leak']} in training and evaluation": samples["leak"],
            f"{phrases.count(streams['twice'], 'RNG state')} shared": streams["twice"],
            f"same order as epoch {first}": lane.role == "train" and len(lane.samples) > 1 and first != lane.epoch,
        }
        return [text for text, holds in facts.items() if holds]

    @staticmethod
    def _order(lane: ProcessEpoch) -> object:
        return lane.role, lane.rank, lane.worker, tuple(lane.samples)


def _strip(items: list[tuple[str, int]], width: int) -> Strip:
    """The shade follows the id, so that rows with the same items in the same order look alike."""
    paths: dict[str, str] = defaultdict(str)
    start = 0
    for style, run in groupby(f"{kind} s{(each * 2654435761 >> 13) % _SHADES}" for kind, each in items[:width]):
        length = len(list(run))
        paths[style] += f"M{start} 0h{length}v1h-{length}z"
        start += length
    return Strip(width, paths)


def _bounded(cells: list[Cell], usual: str) -> list[Cell]:
    """Past the limit a cell stands for several ranks, and shows the one that stands out."""
    size = math.ceil(len(cells) / MOST_CELLS)
    return [max(cells[i : i + size], key=lambda cell: cell.style != usual) for i in range(0, len(cells), size)]


class Dot(NamedTuple):
    percent: float
    text: str


class Errors(NamedTuple):
    rows: list[tuple[str, Dot | None, Dot | None]]  # name, float32, float64
    ticks: list[Dot]
    per_row: int  # each row is the worst of this many consecutive layers


def errors(layers: list[LayerError]) -> Errors:
    size = math.ceil(len(layers) / MOST_LAYERS)
    worst = [max(layers[i : i + size], key=_badness) for i in range(0, len(layers), size)]
    powers = [math.log10(value) for value in _values(worst) if value > 0]
    low, high = math.floor(min([*powers, -16])), math.ceil(max([*powers, 0]))
    stride = math.ceil((high - low) / 5)

    def dot(value: float | None) -> Dot | None:
        if value is None or not 0 <= value < math.inf:
            return None
        return (
            Dot(round(8 + 90 * (math.log10(value) - low) / (high - low), 1), f"{value:.1e}") if value else Dot(1, "0")
        )

    ticks = [
        Dot(round(8 + 90 * (power - low) / (high - low), 1), f"1e{power}") for power in range(high, low - 1, -stride)
    ]
    return Errors(
        [
            (f"layer {each.name}" if each.name.isdecimal() else each.name, dot(each.float32), dot(each.float64))
            for each in worst
        ],
        [Dot(1, "0"), *ticks],
        size,
    )


def _values(layers: Iterable[LayerError]) -> list[float]:
    return [
        value for each in layers for value in (each.float32, each.float64) if value is not None and math.isfinite(value)
    ]


def _badness(layer: LayerError) -> tuple[float, float]:
    return layer.float64 or 0, layer.float32 or 0
