from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.exact import stages, tree
from instep.exact.loader import shard_count

pytestmark = pytest.mark.quick


class Term:
    """Adds like a float, commutatively and not associatively, but remembers how."""

    def __init__(self, shape):
        self.shape = shape

    def add_(self, other):
        self.shape = frozenset([self.shape, other.shape])
        return self


def slots_of(plan):
    """Of each rank, what its shards leave in its slots."""
    stacks = [[[] for _ in range(count)] for count in plan.slots]
    for rank, moves in enumerate(plan.moves):
        for move in moves:
            stack, term = stacks[rank][move.slot], Term(move.shard)
            assert len(stack) == move.depth
            while len(stack) > move.floor:
                term = stack.pop().add_(term)
            stack.append(term)
    return [[term for (term,) in own] for own in stacks]


def the_tree(start, stop):
    middle = (start + stop + 1) // 2
    return start if stop - start == 1 else frozenset([the_tree(start, middle), the_tree(middle, stop)])


@given(st.integers(1, 200), st.integers(1, 70))
def test_any_number_of_ranks_sums_the_same_tree_with_even_loads(shards, ranks):
    plan = tree.plan(shards, (0,) * ranks)
    slots = slots_of(plan)
    assert plan.fold([slots[rank][slot] for rank, slot in plan.sources]).shape == the_tree(0, shards)
    assert [move.shard for moves in plan.moves for move in moves] == list(range(shards))
    assert max(map(len, plan.moves)) == -(-shards // ranks)


def through_stages(shards, hosts):
    """The owners' sums with the slice of a bucket that each covers, and how many buckets are sent between hosts."""
    routes = [stages.stages(shards, hosts, rank) for rank in range(len(hosts))]
    held = {rank: (own, 0, Fraction(1)) for rank, own in enumerate(slots_of(tree.plan(shards, hosts)))}
    crossing = 0
    for turn in zip(*routes, strict=True):
        before, held = held, {}
        for rank, stage in enumerate(turn):
            assert (stage is not None) == (rank in before)
            if stage is None:
                continue
            (_, start, width), others = before[rank], [turn[each] for each in stage.members]
            assert stage.receives == [each.sends[stage.place] for each in others]
            assert all(before[each][1:] == (start, width) for each in stage.members)
            if stage.place >= stage.owners:
                continue
            width /= stage.owners
            rows = [Term(term.shape) for each in stage.members for term in before[each][0]]
            assert len(rows) == sum(stage.receives) + stage.is_pair * len(before[rank][0])
            for lefts, rights in stage.additions:
                assert len({*lefts, *rights}) == 2 * len(lefts)
                for left, right in zip(lefts, rights, strict=True):
                    rows[left].add_(rows[right])
            held[rank] = [rows[each] for each in stage.sums], start + stage.place * width, width
            pairs = zip(stage.members, stage.receives, strict=True)
            crossing += width * sum(count + 1 for each, count in pairs if hosts[each] != hosts[rank])  # 1 goes back
    return held.values(), crossing


@given(st.integers(1, 200), st.lists(st.integers(0, 4), min_size=1, max_size=24).map(tuple))
def test_any_placement_of_ranks_on_hosts_sums_the_same_tree(shards, hosts):
    held, _ = through_stages(shards, hosts)
    slices = stages.groups(hosts).slices
    assert all([term.shape for term in sums] == [the_tree(0, shards)] for sums, _, _ in held)
    assert sorted(each[1:] for each in held) == [(Fraction(n, slices), Fraction(1, slices)) for n in range(slices)]
    plan = tree.plan(shards, hosts)
    assert [move.shard for rank in plan.order for move in plan.moves[rank]] == list(range(shards))


@given(st.integers(1, 200), st.sampled_from([2, 4, 8]), st.integers(1, 8), st.randoms())
def test_a_power_of_two_of_equal_hosts_sends_no_more_than_a_ring_of_hosts(shards, count, each, chance):
    hosts = chance.sample([*range(count)] * each, count * each)
    assert through_stages(shards, tuple(hosts))[1] <= 2 * (count - 1)


@given(st.integers(1, 200), st.sampled_from([1, 2, 4, 8, 64]))
def test_a_power_of_two_of_ranks_needs_one_slot_each(shards, ranks):
    assert max(tree.plan(shards, (0,) * ranks).slots) == 1


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 40))
def test_a_short_batch_has_no_empty_and_no_larger_shard(samples, batch_size, shards):
    samples = min(samples, batch_size)
    sizes = [part.stop - part.start for part in tree.split(samples, shard_count(samples, batch_size, shards))]
    assert sum(sizes) == samples and len(sizes) <= shards and 1 <= min(sizes) <= max(sizes) <= -(-batch_size // shards)
