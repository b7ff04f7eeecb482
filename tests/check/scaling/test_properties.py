"""The pure parts of the `scaling` question: summaries, joins and verdicts."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.check.scaling.probes import joining
from instep.instrument import precision, sketches

pytestmark = pytest.mark.quick

LENGTHS, SEEDS = st.integers(1, 100_000), st.integers(0, 1000)


@given(LENGTHS, SEEDS)
def test_a_sketch_is_linear_and_keeps_distances(length, seed):
    one, other = np.random.default_rng(seed).normal(size=(2, length))
    difference = sketches.sketch(one, 512) - sketches.sketch(other, 512)
    assert np.allclose(difference, sketches.sketch(one - other, 512))
    assert np.linalg.norm(difference) == pytest.approx(np.linalg.norm(one - other), rel=0.15)


@given(LENGTHS, st.data())
def test_a_sketch_misses_no_single_element(length, data):
    values = np.zeros(length)
    values[data.draw(st.integers(0, length - 1))] = 1e-12
    assert np.abs(sketches.sketch(values, 512)).sum() == 1e-12


@given(st.integers(2, 500), st.integers(2, 5), SEEDS)
def test_checksums_add_up_over_any_split_and_padding(length, ranks, seed):
    values = np.random.default_rng(seed).normal(size=length)
    parts = [np.pad(values[rank::ranks], rank) for rank in range(ranks)]
    assert sum(map(sketches.checksum, parts)) == sketches.checksum(values) != sketches.checksum(values[1:])


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6)), min_size=2, max_size=4), st.booleans())
def test_ragged_parts_join_along_their_batch_axis(shapes, batch_first):
    parts = [np.full(shape, rank + 1.0) for rank, shape in enumerate(shapes)]
    width = max(columns for _, columns in shapes)
    whole = np.concatenate([np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts])
    if not batch_first:
        parts, whole = [part.T for part in parts], whole.T
    axis = joining.batch_axis(whole.shape, parts)
    assert axis == (0 if batch_first else 1)
    assert np.array_equal(joining.join(parts, axis, np.zeros_like(whole)), whole)


@given(st.floats(1e-5, 10), st.floats(1e-8, 0.2))
def test_the_verdict_does_not_go_by_size(fault, rounding):
    assert precision.nature(fault + rounding, fault) == "fault"
    assert precision.nature(rounding, rounding * 2.0**-29) == "rounding"
    assert precision.nature(rounding, math.nan) == "fault"
