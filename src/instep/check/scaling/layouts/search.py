"""Looks for the layout with which the forward pass agrees, and tells a wrong guess from a wrong script."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from msgspec import structs
from xxhash import xxh3_64_intdigest

from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.layouts import events
from instep.check.scaling.layouts.analysis import proof
from instep.check.scaling.layouts.analysis.layout import Axis, Choices, Layout, Sections
from instep.check.scaling.layouts.experiments import Experiments, Trial
from instep.report import phrases
from instep.report.places import line

_MOST_TRIALS = 16  # of other layouts, each a launch of one process
_ORDERS = 5  # in which ranks may hold stages or experts


class LayoutSearch:
    def __init__(self, experiments: Experiments, surveyed: Layout) -> None:
        self._experiments, self._surveyed = experiments, surveyed
        self._hints = proof.cut_sections(experiments.reference, surveyed)
        self._tried: set[tuple[events.Piece, ...]] = set()

    def first_guess(self) -> Layout:
        return self._surveyed.choosing(Choices(self._hints))

    def improved(self, trial: Trial) -> Trial:
        """A trial whose forward pass agrees, or diverges whatever the layout. It raises NoVerdict if there is none."""
        self._tried.add(trial.layout.pieces)
        while trial.faulty and (found := trial.divergence) and not found.is_reweighted:
            targets = proof.suspects(trial.traces, trial.layout, found)
            if not (flat := proof.flattening(trial.traces, trial.layout, found, targets)):
                break
            better = self._better(trial, self._likely(trial.layout, targets))
            if not better and self._is_independent(trial, flat):
                break
            better = better or self._better(trial, self._unlikely(trial.layout, targets))
            if better:
                trial = better
            elif trial.layout.starts_alike(targets) or self._survives(trial, flat):
                break
            else:
                names = phrases.names(sorted(trial.layout.by_target[each][0].name for each in targets), 2)
                where = line(trial.traces.reference.trace.place(found.number))
                raise NoVerdict(
                    f"the sharding layout of {names} could not be verified: with each one that was tried, the forward "
                    f"pass differs from the single-process run at {where}"
                )
        return trial

    def _better(self, trial: Trial, candidates: Iterable[Layout]) -> Trial | None:
        assert trial.divergence
        for layout in candidates:
            try:
                is_new = layout.pieces not in self._tried and _has_same_shapes(layout, trial.layout)
            except NoVerdict:
                continue
            if is_new and len(self._tried) <= _MOST_TRIALS:
                self._tried.add(layout.pieces)
                other = self._experiments.rearranged(trial, layout)
                if not (other.faulty and other.divergence) or other.divergence.number > trial.divergence.number:
                    return other
        return None

    def _likely(self, layout: Layout, targets: set[str]) -> Iterator[Layout]:
        for axis in _axes(layout, targets).keys() & self._hints.keys():
            yield from (_with(layout, axis, each) for each in ((), self._hints[axis]))

    def _unlikely(self, layout: Layout, targets: set[str]) -> Iterator[Layout]:
        if any(map(layout.is_reorderable, targets)):
            yield from (layout.choosing(replace(layout.choices, order=each)) for each in range(_ORDERS))
        for axis, shards in _axes(layout, targets).items():
            yield from (_with(layout, axis, each) for each in proof.equal_sections(axis, shards))

    def _is_independent(self, trial: Trial, flat: dict[str, events.Flattening]) -> bool:
        """Whether one process computes the same differing values from shards in a random order, as a sum over them."""
        assert trial.divergence
        if any(each.source != target for target, each in flat.items()):
            return False
        shuffled = tuple(_shuffled(each.piece, each.target, flat.get(each.piece.target)) for each in trial.layout.parts)
        other = self._experiments.rearranged(trial, trial.layout, pieces=shuffled, iterations=trial.config.traced + 1)
        number, ours, theirs = trial.divergence.number, trial.traces.reference.trace, other.traces.reference.trace
        if (
            trial.divergence.in_loss
            or number >= len(theirs.nodes)
            or len(theirs.values[number]) != len(ours.values[number])
        ):
            return False
        return np.allclose(ours.values[number], theirs.values[number], rtol=1e-9, atol=0)

    def _survives(self, trial: Trial, flat: dict[str, events.Flattening]) -> bool:
        """Whether the difference stays with weights that make every layout the same model."""
        assert trial.divergence
        config = structs.replace(trial.config, flat=flat, iterations=trial.config.traced + 1)
        other = self._experiments.run(trial.layout, config)
        found, site = other.divergence, trial.traces.reference.trace.site(trial.divergence.number)
        if found and not found.in_loss:
            return other.traces.reference.trace.site(found.number) == site
        wrong = (each for iteration in other.iterations[config.traced :] for each in iteration.wrong)
        return trial.divergence.in_loss and any(each.part.piece.target not in flat for each in wrong)


def _axes(layout: Layout, targets: set[str]) -> dict[Axis, int]:
    """With their numbers of shards, in the order of the model."""
    return dict(split for each in layout.by_target if each in targets for split in layout.splits_of(each).values())


def _with(layout: Layout, axis: Axis, sections: Sections) -> Layout:
    return layout.choosing(replace(layout.choices, sections={**layout.choices.sections, axis: sections}))


def _has_same_shapes(one: Layout, other: Layout) -> bool:
    pairs = zip(one.pieces, other.pieces, strict=True)
    return all([each.size for each in a.in_target] == [each.size for each in b.in_target] for a, b in pairs)


def _shuffled(piece: events.Piece, target: events.HeldParameter, flat: events.Flattening | None) -> events.Piece:
    """Each module gets an order of its own, which its weight and its bias share."""
    index = list(piece.index)
    for dim in flat.dims if flat else ():
        seed = xxh3_64_intdigest(f"{target.key.partition('.')[0]} {target.shape[dim]} {dim or ''}".encode())
        order = np.append(np.random.default_rng(seed).permutation(target.shape[dim]), events.PADDING)
        index[dim] = events.runs_of(order[events.indices_of(piece.index[dim])])
    return structs.replace(piece, index=tuple(index))
