"""Nested containers, generator states and the user's frame."""

import random
import sys
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from instep.instrument import user_code
from instep.library import generator_state, nested

pytestmark = pytest.mark.quick
Pair = namedtuple("Pair", "left right")


@dataclass
class Sample:
    image: object


def test_each_leaf_comes_with_its_path():
    value = {"b": [1, Sample(2)], "a": Pair(3, "text")}
    found = [(nested.subscripts(path), leaf) for path, leaf in nested.walk(value)]
    assert found == [("['a'][0]", 3), ("['a'][1]", "text"), ("['b'][0]", 1), ("['b'][1].image", 2)]


def test_cycles_and_great_depths_are_left_out():
    cycle = [1]
    cycle.append(cycle)
    assert [leaf for _, leaf in nested.walk(cycle, max_depth=None)] == [1]
    assert [leaf for _, leaf in nested.walk([1, [2, [3]]], max_depth=2)] == [1, 2]


def test_other_objects_are_opened_only_on_request():
    graph = SimpleNamespace(edges=torch.ones(2), name="g")
    assert list(nested.leaves(graph)) == [graph]
    assert list(nested.leaves(graph, nested.batch_children)) == [graph.edges]
    assert list(nested.leaves(graph, nested.object_children)) == [graph.edges, "g"]


def test_a_map_keeps_types_and_shared_leaves():
    shared = torch.ones(1)
    mapped = nested.map_leaves(lambda path, leaf: leaf * 2, Pair(shared, Sample(shared)))
    assert type(mapped) is Pair and mapped.left is mapped.right.image and mapped.left == 2 and shared == 1


@pytest.mark.parametrize(
    "make, draw",
    [
        (random.Random, lambda each: each.random()),
        (np.random.RandomState, lambda each: each.rand()),
        (np.random.default_rng, lambda each: each.random()),
        (lambda: np.random.Generator(np.random.MT19937()), lambda each: each.random()),
        (lambda: np.random.Generator(np.random.Philox()), lambda each: each.random()),
        (torch.Generator, lambda each: torch.rand(1, generator=each).item()),
    ],
)
def test_a_generators_digest_follows_its_state(make, draw):
    one, other = make(), make()
    for each in (one, other):
        generator_state.seed(each, 5)
    state, before = generator_state.get_state(one), generator_state.digest(one)
    value = draw(one)
    assert generator_state.digest(one) != before == generator_state.digest(other)
    generator_state.set_state(one, state)
    assert generator_state.digest(one) == before and draw(one) == value


def test_the_users_frame_is_found_through_a_library():
    class Inner(torch.nn.Module):
        def forward(self):
            caller = sys._getframe(1)
            return user_code.user_frame(caller), user_code.library_frames(caller), user_code.user_stack(most=2)

    frame, between, stack = Inner()()
    assert frame is sys._getframe() and between and all("torch" in each.f_code.co_filename for each in between)
    assert [place.function.rpartition(".")[2] for place in stack] == ["forward", frame.f_code.co_name]
    assert user_code.user_frame(None) is None
