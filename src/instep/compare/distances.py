"""How far two outcomes are apart, and where they first diverge."""

import math
from typing import Any

import numpy as np

from instep.compare.calls import CallResult, ComparedCallable, TracedResult

Pairs = dict[str, tuple[Any, Any]]

_FLOOR = 1e-4  # of the largest tensor's norm: a smaller one may be zero but for rounding
_TESTED = 32  # of a result's sampled values, which the other side's larger samples should all hold


def mismatch(ours: CallResult, theirs: CallResult) -> str | None:
    """A difference that is not one of numbers."""
    if odd := sorted(ours.outputs.keys() ^ theirs.outputs.keys()):
        return f"only the {'first' if odd[0] in ours.outputs else 'second'} gives output{odd[0] or ' on its own'}"
    for path, one in ours.outputs.items():
        other = theirs.outputs[path]
        if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.shape != other.shape:
            return f"output{path} has shape {one.shape} in the first and {other.shape} in the second"
    return None


def parameter_pairs(
    first: ComparedCallable, second: ComparedCallable
) -> dict[str, tuple[int | None, int | None]] | None:
    """By identity, or else by name, or else by the order of their use. None if they do not correspond."""
    ours, theirs = first.parameters, second.parameters

    def name(key: int, index: int) -> str:
        each = ours[key] if key in ours else theirs[key]
        return first.name_of(each) or second.name_of(each) or f"parameter {index}"

    if ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys():
        return {f"{name(key, index)}\0{index}": (key, key) for index, key in enumerate(ours | theirs)}
    named = [{side.name_of(each): key for key, each in side.parameters.items()} for side in (first, second)]
    by_name = [(key, named[1].get(label)) for label, key in named[0].items() if label]
    for pairs in (by_name, list(zip(ours, theirs, strict=False))):
        fits = all(other in theirs and ours[one].shape == theirs[other].shape for one, other in pairs)
        if fits and len(pairs) == len(ours) == len(theirs):
            return {f"{name(one, index)}\0{index}": (one, other) for index, (one, other) in enumerate(pairs)}
    return None


def pairs_of(ours: CallResult, theirs: CallResult, parameters: dict[str, tuple[Any, Any]]) -> Pairs:
    pairs = {f"output{path}": (one, theirs.outputs.get(path)) for path, one in ours.outputs.items()}
    gradients = {
        name: (ours.gradients.get(one), theirs.gradients.get(other)) for name, (one, other) in parameters.items()
    }
    inputs = ours.input_gradients | theirs.input_gradients
    gradients = dict(reversed(gradients.items())) | {
        name: (ours.input_gradients.get(name), theirs.input_gradients.get(name)) for name in inputs
    }
    for name, (one, other) in gradients.items():
        if one is not None or other is not None:
            pairs[f"the gradient of {name}"] = (
                np.zeros_like(other) if one is None else one,
                np.zeros_like(one) if other is None else other,
            )
    return pairs


def scales_of(pairs: Pairs) -> dict[str, float]:
    norms = {name: max(map(_norm, pair)) for name, pair in pairs.items()}
    largest = {
        kind: max(norm for name, norm in norms.items() if name[:3] == kind) for kind in {name[:3] for name in norms}
    }
    return {name: max(norm, _FLOOR * largest[name[:3]]) for name, norm in norms.items()}


def gap(one: Any, other: Any, scale: float) -> float:
    """Relative to `scale`. Infinite for a NaN, and for unequal values that are not floating-point numbers."""
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return 0.0 if type(one) is type(other) and (one is other or one == other) else math.inf
    if np.array_equal(one, other):
        return 0.0
    if one.shape != other.shape or not {one.dtype.kind, other.dtype.kind} & {"f", "c"}:
        return math.inf
    with np.errstate(all="ignore"):
        wide = np.result_type(one, other, np.float64)
        distance = float(np.linalg.norm(np.where(one == other, 0, one.astype(wide) - other.astype(wide))))
    return distance / (scale or max(_norm(one), _norm(other))) if math.isfinite(distance) and distance else math.inf


def first_divergence(ours: CallResult, theirs: CallResult, path: str) -> TracedResult | None:
    """On the way to this output, the earliest result that the other side has nowhere, in any layout or split."""
    known = np.sort(np.concatenate([np.zeros(0, np.uint32), *(each.sample for each in theirs.computed)]))

    def is_new(number: int) -> bool:
        values = ours.computed[number].sample[:_TESTED]
        found = known[np.minimum(np.searchsorted(known, values), len(known) - 1)] if len(known) else values + 1
        return bool((found != values).any())

    number = ours.makers.get(path)
    if number is None or not is_new(number):
        return None
    while earlier := [each for each in ours.computed[number].inputs if is_new(each)]:
        number = min(earlier)
    return ours.computed[number]


def _norm(value: Any) -> float:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fc":
        return 0.0
    return float(np.linalg.norm(value[np.isfinite(value)].astype(np.result_type(value, np.float64))))
