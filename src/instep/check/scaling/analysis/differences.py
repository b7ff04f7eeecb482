"""How far the gradients of one optimizer step are apart in two launches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.events import OptimizerStep, Stage

RankSteps = Sequence[OptimizerStep]  # one step, as each rank recorded it
Sketches = dict[str, np.ndarray]

_PURE = 1e-7  # what may be left of a difference once a factor is taken out, for it to be that factor alone
_MUCH_LARGER = 100  # clipping by one norm scales both sides alike, and cannot grow a difference this much
_REPLICAS_AGREE = 1e-5  # of the norm; ranks may sum the same float32 numbers in another order


@dataclass(frozen=True)
class GradientDifference:
    size: float  # relative to the reference's norm; infinite if only the ranks' gradient is not finite
    norm: float  # the reference's
    factor: float | None  # the ranks' gradient is the reference's times this, if it is a multiple at all
    layers: dict[str, float]  # each layer's share of `size`, in the optimizer's order

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm)

    @property
    def is_blank(self) -> bool:
        """All zeros on both sides, which would be equal whatever the script did."""
        return self.norm == 0 and self.size == 0


def between(ranks: RankSteps, reference: RankSteps, stage: Stage) -> GradientDifference:
    ours, theirs = mean_of(ranks, stage), mean_of(reference, stage)
    names = list({**theirs, **ours})
    pairs = [
        (ours.get(name, 0 * theirs.get(name, np.zeros(0))), theirs.get(name, 0 * ours.get(name, np.zeros(0))))
        for name in names
    ]
    if (ours and theirs and ours.keys().isdisjoint(theirs)) or any(one.shape != other.shape for one, other in pairs):
        raise NoVerdict("the script trains different parameters on one process than on several")
    with np.errstate(all="ignore"):
        one, other = (
            np.concatenate([np.zeros(0), *side]) for side in (zip(*pairs, strict=True) if pairs else ((), ()))
        )
        norm = _norm(other)
        scale = norm or _norm(one) or 1.0
        squares: dict[str, float] = defaultdict(float)
        for name, (left, right) in zip(names, pairs, strict=True):
            squares[layer_of(name)] += _norm((left - right) / scale) ** 2
        size = math.sqrt(sum(squares.values()))
        factor = float(one @ other) / scale / scale
        is_pure = norm > 0 and _norm(one - factor * other) <= _PURE * abs(factor) * norm
    layers = {name: math.sqrt(square) for name, square in squares.items()}
    return GradientDifference(size if math.isfinite(size) else math.inf, norm, factor if is_pure else None, layers)


def worst(ranks: RankSteps, reference: RankSteps) -> GradientDifference:
    """Before clipping, which would hide a gradient of the wrong length, unless they diverge only after it."""
    unclipped, final = between(ranks, reference, "unclipped"), between(ranks, reference, "final")
    if not agree(ranks, "unclipped"):  # not yet reduced, and the script may go on to sum them and not to average them
        return final
    return final if final.size > _MUCH_LARGER * unclipped.size else unclipped


def mean_of(ranks: RankSteps, stage: Stage) -> Sketches:
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    for step in ranks:
        for gradient in step.gradients.get(stage, step.gradients["final"]):
            parts[gradient.name].append(np.frombuffer(gradient.sketch))
    if any(len({len(part) for part in found}) > 1 for found in parts.values()):
        raise NoVerdict("the ranks hold different parts of the model")
    with np.errstate(all="ignore"):
        return {name: _mean(found, len(ranks)) for name, found in parts.items()}


def agree(ranks: RankSteps, stage: Stage) -> bool:
    """Whether all ranks hold the same gradient, or each its shard of one."""

    def whole(step: OptimizerStep) -> dict[str, np.ndarray]:
        gradients = step.gradients.get(stage, step.gradients["final"])
        return {
            each.name: sketch for each in gradients if not each.sharded and (sketch := np.frombuffer(each.sketch)).any()
        }

    first, *others = map(whole, ranks)
    if any(
        other.keys() != first.keys() or any(other[name].shape != first[name].shape for name in first)
        for other in others
    ):
        return False
    scale = math.hypot(*map(_norm, first.values()))
    with np.errstate(all="ignore"):
        return not any(_norm(other[name] - first[name]) > _REPLICAS_AGREE * scale for other in others for name in first)


def layer_of(name: str) -> str:
    model, _, path = name.partition("/")
    return path.rpartition(".")[0] or (path if model.startswith("optimizer#") else f"{model.partition('#')[0]}.{path}")


def _mean(parts: list[np.ndarray], count: int) -> np.ndarray:
    """Equal parts stay exactly as they are, which a sum and a division by three would not leave them."""
    if len(parts) == count and all(np.array_equal(parts[0], part) for part in parts[1:]):
        return parts[0]
    return np.sum(parts, axis=0) / count


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))
