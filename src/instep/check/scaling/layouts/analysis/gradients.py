"""How far each piece's gradient is from the same elements of one process's, in one iteration."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.layouts.analysis.layout import Layout, Part
from instep.check.scaling.layouts.events import GradientState, ParameterStep, Piece
from instep.instrument import precision

_SMALLEST_SHARE = 1e-4  # of the whole gradient; a smaller one, such as a key's bias, may be nothing but rounding
_PURE = 1e-7  # what may be left of a difference once a factor is taken out, for it to be that factor alone


def norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))


def factor_between(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """By which `ours` is a multiple of `theirs`, if it is one and neither is zero."""
    if not (norm(ours) > 0 and norm(theirs) > 0):
        return None
    factor = float(ours @ theirs) / norm(theirs) ** 2
    return factor if norm(ours - factor * theirs) <= _PURE * norm(ours) else None


def is_close(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and math.isclose(one, other, rel_tol=10 * _PURE)


@dataclass(eq=False)
class PieceStep:
    part: Part
    ours: ParameterStep
    theirs: ParameterStep
    slot: int  # of this piece among one process's sketches
    whole: float = 0.0  # the norm of one process's whole gradient

    @cached_property
    def gradient(self) -> np.ndarray:
        return np.frombuffer(self.ours.states[-1].sketches[0])

    @cached_property
    def expected(self) -> np.ndarray:
        return np.frombuffer(self.theirs.states[-1].sketches[self.slot])

    @cached_property
    def size(self) -> float:
        return self.distance(self.gradient, self.expected)

    @property
    def is_wrong(self) -> bool:
        return precision.nature(self.size, self.size) == "fault"

    @property
    def is_blank(self) -> bool:
        return norm(self.expected) <= _SMALLEST_SHARE**2 * self.whole and not self.is_wrong

    @cached_property
    def factor(self) -> float | None:
        return factor_between(self.gradient, self.expected)

    @property
    def changes(self) -> list[GradientState]:
        """The calls that changed it on the rank. Setting `.grad` to what it already is does not."""
        states = self.ours.states
        return [
            each
            for each, later in pairwise(states)
            if each.stack and (each.call != "__set__" or each.sketches != later.sketches)
        ]

    def distance(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        return norm(ours - theirs) / (max(norm(theirs), _SMALLEST_SHARE * self.whole) or norm(ours) or 1)

    def weights(self, when: str) -> tuple[np.ndarray, np.ndarray]:
        """The rank's and one process's, "before" or "after" the step."""
        return np.frombuffer(getattr(self.ours, when)[0]), np.frombuffer(getattr(self.theirs, when)[self.slot])


class IterationGradients:
    def __init__(self, layout: Layout, ranks: ScalingRecords, reference: ScalingRecords, number: int) -> None:
        self.number = number
        ours = {(rank, each.key): each for rank in range(ranks.world) for each in _steps(ranks, rank, number)}
        theirs = {each.key: each for each in _steps(reference, 0, number)}
        self.pieces: list[PieceStep] = []
        slots: Counter[str] = Counter()
        unstepped: list[tuple[Part, bytes]] = []
        for part in layout.parts:
            piece, slot = part.piece, slots[part.piece.target]
            slots[piece.target] += 1
            own, expected = ours.get((piece.rank, piece.key)), theirs.get(piece.target)
            if own and own.has_gradient and not expected:
                raise NoVerdict(f"the ranks train `{part.name}`, and one process does not")
            # A rank may hold the whole model, and run only its own stage of it.
            if expected and own and (own.has_gradient or part.held.is_used):
                self.pieces.append(PieceStep(part, own, expected, slot))
            elif expected:
                unstepped.append((part, expected.states[-1].sketches[slot]))
        stepped = {_elements(each.part.piece) for each in self.pieces}
        self.untrained = [
            part for part, sketch in unstepped if _elements(part.piece) not in stepped and np.frombuffer(sketch).any()
        ]
        self.whole = math.hypot(*{_elements(each.part.piece): norm(each.expected) for each in self.pieces}.values())
        for each in self.pieces:
            each.whole = self.whole

    @cached_property
    def wrong(self) -> list[PieceStep]:
        return [each for each in self.pieces if each.is_wrong] if math.isfinite(self.whole) else []

    @property
    def is_telling(self) -> bool:
        return 0 < self.whole < math.inf

    def copies_of(self, step: PieceStep) -> list[PieceStep]:
        return [each for each in self.pieces if _elements(each.part.piece) == _elements(step.part.piece)]


def _steps(run: ScalingRecords, rank: int, number: int) -> list[ParameterStep]:
    return [each for each in run.of(ParameterStep, rank) if each.iteration == number]


def _elements(piece: Piece) -> tuple[object, ...]:
    return piece.target, piece.index
