"""The verdict on two callables."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from instep.compare import distances
from instep.compare.calls import CallResult, ComparedCallable
from instep.instrument import fake_device, precision
from instep.instrument.dropout import MASK_OPERATORS
from instep.instrument.tensors import array_of
from instep.report import LayerError, phrases
from instep.report.places import line

Verdict = Literal["identical", "rounding", "different"]
Both = tuple[CallResult, CallResult]

_BEYOND_ROUNDING = 1000  # times its own rounding error, for a compiled or fused call to be wrong


class CannotCompare(ValueError):
    """The two differ, and whether that is rounding cannot be told. The message says why."""


@dataclass
class Comparison:
    """True unless the verdict is "different"."""

    verdict: Verdict
    error: float = 0.0  # the largest relative difference, in the precision that they run in
    error64: float | None = None  # the same in float64, if that was needed
    where: str = ""  # where they first diverge
    remarks: list[str] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list, repr=False)  # each output and gradient

    def __bool__(self) -> bool:
        return self.verdict != "different"

    def __str__(self) -> str:
        sizes = (
            f": they differ by {phrases.percent(self.error)}, and by {phrases.percent(self.error64)} in float64"
            if self.error64 is not None
            else ""
        )
        return "\n  ".join([self.verdict + sizes, *filter(None, [self.where]), *self.remarks])


def compare(
    f: Callable[..., Any], g: Callable[..., Any], /, *inputs: Any, gradients: bool = False, **keywords: Any
) -> Comparison:
    """Whether `f(*inputs, **keywords)` and the same call of `g` are "identical", "rounding" apart, or "different".

    There is no tolerance: where the bits differ both run again in float64, in which rounding vanishes and a fault does
    not. With `gradients`, those of their parameters and inputs are compared too. Each is called a few times, from the
    same generator states, and its buffers, attributes and `.grad`, the inputs and the generators are left as they were.
    """
    for name, function in (("first", f), ("second", g)):
        if not callable(function):
            raise TypeError(f"the {name} argument must be a module or a function, not a {type(function).__name__}")
    return _Comparer(
        ComparedCallable(f, inputs, keywords, gradients), ComparedCallable(g, inputs, keywords, gradients), gradients
    ).verdict()


class _Comparer:
    def __init__(self, first: ComparedCallable, second: ComparedCallable, gradients: bool) -> None:
        self._sides, self._remarks = (first, second), list[str]()
        self._observed = self._call()
        self._parameters = distances.parameter_pairs(first, second) if gradients else {}
        if self._parameters is None:
            self._remarks.append("their parameters do not correspond, so only the inputs' gradients were compared")
        if not any(each is not None for side in self._observed for each in side.outputs.values()):
            raise CannotCompare("neither returns anything to compare")
        has_gradient = any(name.startswith("the gradient") for name in self._pairs(self._observed))
        if gradients and not has_gradient and not distances.mismatch(*self._observed):
            raise CannotCompare("no output has a gradient to compare")

    def verdict(self) -> Comparison:
        plain = self._call(observed=False)
        if odd := distances.mismatch(*plain):
            return Comparison("different", math.inf, where=odd, remarks=self._remarks)
        result = self._judged(plain, self._observed, no_dropout=False)
        draws = self._sides[0].snapshot.draws | self._sides[1].snapshot.draws
        if not result and draws & MASK_OPERATORS:
            self._remarks.append("their dropout masks may differ, so dropout was disabled")
            no_dropout = self._call(no_dropout=True)
            result = self._judged(no_dropout, no_dropout, no_dropout=True)
        if not result and draws - MASK_OPERATORS:
            self._remarks.append(
                "they use random numbers, which match only if both make the same random calls in the same order"
            )
        return result

    def _call(self, **how: bool) -> Both:
        return self._sides[0].call(**how), self._sides[1].call(**how)

    def _pairs(self, both: Both) -> distances.Pairs:
        return distances.pairs_of(*both, self._parameters or {})

    def _judged(self, plain: Both, observed: Both, no_dropout: bool) -> Comparison:
        pairs = self._pairs(plain)
        scales = distances.scales_of(pairs)
        narrow = {name: distances.gap(*pair, scales[name]) for name, pair in pairs.items()}
        error = max(narrow.values())
        if not error and plain[0].dtypes == plain[1].dtypes:
            return Comparison("identical", remarks=self._remarks)
        if broken := next((name for name, pair in pairs.items() if narrow[name] and _is_not_finite(*pair)), None):
            return Comparison("different", math.inf, where=f"{_shown(broken)} is not finite", remarks=self._remarks)
        try:
            both = self._call(float64=True, no_dropout=no_dropout)
        except Exception as failure:
            if error > precision.MOST_ROUNDING:
                return Comparison(
                    "different",
                    error,
                    where=_where(max(narrow, key=narrow.__getitem__), observed),
                    remarks=self._remarks,
                )
            raise CannotCompare(
                f"they differ by {phrases.percent(error)}, and one of them does not run in float64: {failure}"
            ) from failure
        wide_pairs = self._pairs(both)
        wide = {
            name: distances.gap(*wide_pairs[name], scales[name]) if name in wide_pairs else math.inf for name in pairs
        }
        faults = self._faults(narrow, wide, both) or self._miscompiled(pairs, self._pairs(observed), wide_pairs, scales)
        first = faults[0] if faults else next((name for name in narrow if narrow[name]), "")
        where = _where(first, both if faults else observed) if first else "only their dtypes differ"
        layers = [LayerError(_shown(name), _finite(narrow[name]), _finite(wide[name])) for name in pairs]
        return Comparison(
            "different" if faults else "rounding", error, max(wide.values()), where, self._remarks, layers
        )

    def _faults(self, narrow: dict[str, float], wide: dict[str, float], both: Both) -> list[str]:
        natures = {name: precision.nature(narrow[name], wide[name]) for name in narrow}
        rounded = any(side.narrow or any(map(_is_narrow, side.outputs.values())) for side in both)
        # Weights that were folded or cached in float32 bring that rounding with them.
        is_exact = (
            "negligible" in natures.values()
            and not rounded
            and _constants(self._sides[0]) == _constants(self._sides[1])
        )
        faults = [
            name for name, nature in natures.items() if nature == "fault" or (nature == "negligible" and is_exact)
        ]
        if rounded and faults and not any(precision.stays_put(narrow[name], wide[name]) for name in faults):
            raise CannotCompare(
                f"they differ by {phrases.percent(max(narrow.values()))}, and a part of them stays in float32 "
                "whatever it is given"
            )
        return faults

    def _miscompiled(
        self, plain: distances.Pairs, observed: distances.Pairs, wide: distances.Pairs, scales: dict[str, float]
    ) -> list[str]:
        """Observed calls are not compiled, so float64 says nothing of a compiler's own fault."""
        for name in plain.keys() & observed.keys() & wide.keys():
            for as_run, eager, exact in zip(plain[name], observed[name], wide[name], strict=True):
                own = max(distances.gap(eager, exact, scales[name]), float(np.finfo(np.float32).eps))
                if _BEYOND_ROUNDING * own < distances.gap(as_run, eager, scales[name]):
                    self._remarks.append(
                        "one of them gives a different result when it is not compiled, or from call to call"
                    )
                    return [name]
        return []


def _where(name: str, both: Both) -> str:
    path, texts = name.removeprefix("output"), {}
    for side, outcomes in (("first", both), ("second", both[::-1])):
        if path != name and (found := distances.first_divergence(*outcomes, path)):
            module = f" in `{found.module}`" if found.module else ""
            texts[side] = f"`{found.name}`{module}" + (f" ({line(found.place)})" if found.place else "")
    if not texts:
        return f"they first diverge in {_shown(name)}"
    alike = texts.get("first") == texts.get("second")
    spot = texts["first"] if alike else " and ".join(f"the {side}'s {text}" for side, text in texts.items())
    return f"they first diverge at {spot}, on the way to {name}"


def _shown(name: str) -> str:
    return name.partition("\0")[0]


def _is_not_finite(one: Any, other: Any) -> bool:
    if not all(isinstance(each, np.ndarray) and each.dtype.kind in "fc" for each in (one, other)):
        return False
    return bool((~(np.isfinite(one) & np.isfinite(other)) & (one != other)).any())


def _is_narrow(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (np.float16, np.float32)


def _constants(side: ComparedCallable) -> set[int]:
    """The older numbers that a side reads, whatever views of them it takes."""
    held = (each for each in side.snapshot.read.values() if each.is_floating_point() and each.dtype != torch.float64)
    arrays = (array_of(each) for each in held if fake_device.storage_of(each) is not None)
    return {xxh3_64_intdigest(np.sort(array, axis=None).tobytes()) for array in arrays}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
