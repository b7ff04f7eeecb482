"""Finds whether one recording goes on from a checkpoint of the other, by their weights."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from instep.record import events, fingerprints
from instep.record.diff.matching import EVENTS_AT_ONCE
from instep.record.reader import EventReader, Recording


def first_steps(a: Recording, b: Recording) -> tuple[int, int]:
    """How many steps each had behind it when it was launched. At most one of them is not 0."""
    rank = min(a.ranks.keys() & b.ranks.keys(), default=None)
    if rank is None:
        return 0, 0
    paths = a.ranks[rank][0].path, b.ranks[rank][0].path
    ours, theirs = ({*next(_digests(path, "initial"), (0, dict[int, str]()))[1]} for path in paths)
    if ours == theirs:
        return 0, 0
    if not b.plan.first and (steps := _steps_until(paths[0], theirs, ours)):
        return 0, steps
    return 0 if a.plan.first else _steps_until(paths[1], ours, theirs), 0


def _steps_until(path: Path, weights: set[int], initial: set[int]) -> int:
    """After which the run has these weights; 0 if it never has. Optimizers that take turns each bring a part."""
    steps = 0
    known = weights | initial
    for step, layouts in _digests(path, "weights") if weights else ():
        updated = {each if each in known else _with_shape(each, layout) for each, layout in layouts.items()}
        if updated - initial and updated <= weights:
            steps = step + 1
        elif steps:
            break
    return steps


def _with_shape(digest: int, layout: str) -> int:
    """On the host, a weight's fingerprint after a step is its bare digest, and an initial one's includes its shape."""
    return fingerprints.of_parts([digest, fingerprints.shape_in(layout)])


def _digests(path: Path, kind: events.Kind) -> Iterator[tuple[int, dict[int, str]]]:
    """Of each step, with their layouts."""
    reader = EventReader(path)
    is_wanted = np.zeros(0, bool)
    while (step := reader.step) is not None:
        found: dict[int, str] = {}
        while reader.step == step:
            ids, values, _ = reader.arrays(reader.take(step, EVENTS_AT_ONCE))
            if len(is_wanted) < len(reader.sites):
                is_wanted = np.array([site.kind == kind and site.decisive for site in reader.sites], bool)
            rows = is_wanted[ids[:, events.SITE]]
            layouts = (reader.layouts[each] for each in ids[rows, events.LAYOUT].tolist())
            found.update(zip(values[rows, events.OUTPUTS].tolist(), layouts, strict=True))
        yield step, found
