"""Which ranks hold copies of a split model's parameters, on built records."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.guard import events
from instep.guard.analysis.copies import CopyComparison
from instep.guard.events import OptimizerLayout, PossibleCopy

pytestmark = pytest.mark.quick

SET = 5
MATRIX, VECTOR = (8, 4), (8,)


def copy(step, rank):
    return 100 + step, 200 + step


def shard(step, rank):
    return 1000 * (rank + 1) + step, 2000 * (rank + 1) + step


def begins_equal(step, rank):
    """An unreduced copy, or a shard of ones."""
    return shard(step, rank)[0] if step else 1, shard(step, rank)[1]


def decays_alike(step, rank):
    """Weight decay moves it before it has a gradient."""
    return shard(step, rank) if step > 2 else (1 + step, 0)


def diverges_late(step, rank):
    return shard(step, rank) if step > 2 else copy(step, rank)


def compare(*parameters, order=(0, 1), **layout):
    """Each parameter is its digests by step and rank, its shape and its region."""
    comparison = CopyComparison(2)
    described = [PossibleCopy(shape, region=region) for _, shape, region in parameters]
    for rank in order:
        links = {"stages": [1 - rank]} if layout.get("stages") else {"by_hand": [(0, 1)]} | layout
        comparison.describe(
            rank, OptimizerLayout(declared=[()], parameters={SET: described}, is_complete=True, **links)
        )
        for step in range(5):
            rows = [digests(step, rank) for digests, _, _ in parameters]
            words = [
                word for at, (weights, gradient) in enumerate(rows) for word in (events.row(at, gradient), weights)
            ]
            comparison.add(rank, SET, bytes(array("q", [*words, events.SAMPLE | step, events.EVERYTHING])))
            comparison.compare(closing=False)
    return comparison, comparison.compare(closing=True).get(SET)


@pytest.mark.parametrize("values", [begins_equal, decays_alike])
def test_a_vector_among_shards_is_a_shard(values):
    comparison, divergence = compare((copy, VECTOR, 0), (shard, MATRIX, 1), (values, VECTOR, 1))
    assert not divergence and comparison.compared and not comparison.undecided


@given(st.permutations([0, 1]))
def test_a_vector_among_copies_is_a_copy(order):
    _, divergence = compare((copy, VECTOR, 0), (shard, MATRIX, 1), (begins_equal, VECTOR, 0), order=order)
    assert divergence.copies == {0, 2} and divergence.key == 1


def test_equal_gradients_prove_a_copy_wherever_it_is():
    assert compare((shard, MATRIX, 1), (diverges_late, VECTOR, 1))[1].key == 3


def test_experts_from_one_seed_are_neither_drift_nor_known_for_shards():
    comparison, divergence = compare((begins_equal, MATRIX, 1), (begins_equal, VECTOR, 1))
    assert not divergence and comparison.undecided == 2 and not comparison.nothing_is_replicated


def test_stages_from_one_seed_hold_no_copies():
    comparison, divergence = compare((begins_equal, MATRIX, 0), stages=True)
    assert not divergence and not comparison.compared and comparison.nothing_is_replicated
