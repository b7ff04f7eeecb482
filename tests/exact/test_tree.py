import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.exact import tree
from instep.exact.loader import shard_count

pytestmark = pytest.mark.quick


class Term:
    """Adds like a float, commutatively and not associatively, but remembers how."""

    def __init__(self, shape):
        self.shape = shape

    def add_(self, other):
        self.shape = frozenset([self.shape, other.shape])
        return self


def summed(plan, target):
    stacks = {source: [] for source in plan.sources}
    for rank, moves in enumerate(plan.moves):
        for move in moves:
            stack, term = stacks[rank, move.slot], Term(move.shard)
            assert len(stack) == move.depth
            while len(stack) > move.floor:
                term = stack.pop().add_(term)
            stack.append(term)
    parts = [term for (term,) in stacks.values()]
    assert plan.fold(parts, target) is parts[target]
    return parts[target].shape


@given(st.integers(1, 200), st.integers(1, 70), st.integers(0, 1000))
def test_any_number_of_ranks_sums_the_same_tree_with_even_loads(shards, ranks, target):
    plan = tree.plan(shards, ranks)
    assert summed(plan, target % len(plan.sources)) == summed(tree.plan(shards, 1), 0)
    assert [move.shard for moves in plan.moves for move in moves] == list(range(shards))
    assert max(map(len, plan.moves)) == -(-shards // ranks)


@given(st.integers(1, 200), st.sampled_from([1, 2, 4, 8, 64]))
def test_a_power_of_two_of_ranks_needs_one_slot_each(shards, ranks):
    assert max(tree.plan(shards, ranks).slots) == 1


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 40))
def test_a_short_batch_has_no_empty_and_no_larger_shard(samples, batch_size, shards):
    samples = min(samples, batch_size)
    sizes = [part.stop - part.start for part in tree.split(samples, shard_count(samples, batch_size, shards))]
    assert sum(sizes) == samples and len(sizes) <= shards and 1 <= min(sizes) <= max(sizes) <= -(-batch_size // shards)
