"""How a layout is learned from the parameters that each rank holds."""

import numpy as np
import pytest

from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.layouts import events, weights
from instep.check.scaling.layouts.analysis import initial
from instep.check.scaling.layouts.analysis.layout import Choices, Layout
from instep.instrument import sketches

pytestmark = pytest.mark.quick


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def held(path, array, **fields):
    squares = array[array != 0] ** 2
    return events.HeldParameter(
        key=path,
        paths=(path,),
        shape=array.shape,
        index=tuple(((0, size),) for size in array.shape),
        sketch=sketches.sketch(array, events.IDENTITY_BUCKETS).tobytes(),
        is_constant=array.min() == array.max(),
        moments=(squares.size, squares.mean(), (squares**2).mean()) if squares.size else (0, 0, 0),
        **fields,
    )


@pytest.fixture
def learn(tmp_path):
    def layout(ranks, whole):
        for path, array in whole.items():
            np.save(weights.path_of(tmp_path, path), array)
        *sides, reference = ([held(*each) for each in side.items()] for side in (*ranks, whole))
        return Layout(sides, reference, {}, str(tmp_path))

    return layout


def test_runs_give_back_their_indices():
    generator = np.random.default_rng(0)
    for _ in range(200):
        indices = generator.integers(events.PADDING, 4, generator.integers(12))
        assert events.indices_of(events.runs_of(indices)).tolist() == indices.tolist()


def test_a_sample_of_a_part_holds_the_wholes_sample_of_it():
    whole = random(5000)
    part = whole[::-3]
    ours, theirs = (each[sketches.sampled_positions(each, 32)[0]] for each in (whole, part))
    assert len(ours) == 32 and set(ours) & set(part) <= set(theirs)


@pytest.mark.parametrize("shards", [(0, 1, 0, 1), (0, 0, 1, 1)])
def test_a_bias_of_zeros_is_sharded_as_its_weight_is(learn, shards):
    weight = random(8, 4)
    ranks = [{"up.weight": np.split(weight, 2)[at], "up.bias": np.zeros(4)} for at in shards]
    layout = learn(ranks, {"up.weight": weight, "up.bias": np.zeros(8)})
    assert [each.shard for each in layout.by_target["up.bias"]] == [(at,) for at in shards]
    assert layout.starts_alike(["up.weight"])


def test_padding_lies_at_the_end(learn):
    layout = learn([{"head.weight": random(3, 2, seed=rank)} for rank in (1, 2)], {"head.weight": random(5, 2)})
    assert [events.indices_of(each.index[0]).tolist() for each in layout.pieces] == [[0, 1, 2], [3, 4, events.PADDING]]


def test_one_process_takes_a_fused_weight_section_by_section(learn):
    layout = learn([{"kv.weight": random(4, 2, seed=rank)} for rank in (1, 2)], {"kv.weight": random(8, 2)})
    fused = layout.choosing(Choices({("kv", 8): (4, 4)}))
    config = events.LayoutConfig(weights=layout.directory, given=layout.pieces, pieces=fused.pieces)
    assert (
        weights.assembled(config, "kv.weight", 0) == weights.given(config, "kv.weight", 0)[[0, 1, 4, 5, 2, 3, 6, 7]]
    ).all()


def test_experts_are_dealt_within_each_layer(learn):
    def experts(count, seed):
        names = [f"layers.{layer}.experts.{each}.weight" for layer in range(2) for each in range(count)]
        return {name: random(2, 2, seed=seed + at) for at, name in enumerate(names)}

    targets = {
        (each.rank, each.key): each.target for each in learn([experts(2, 10), experts(2, 20)], experts(4, 0)).pieces
    }
    assert targets[1, "layers.0.experts.1.weight"] == "layers.0.experts.3.weight"
    assert targets[0, "layers.1.experts.0.weight"] == "layers.1.experts.0.weight"


def test_shapes_that_do_not_add_up_give_no_layout(learn):
    with pytest.raises(NoVerdict, match="no known layout"):
        _ = learn([{"weight": random(2, 2, seed=rank)} for rank in (1, 2)], {"weight": random(8, 2)}).parts


@pytest.mark.parametrize("seed", range(5))
def test_a_shards_fan_in_is_told_from_chance(learn, seed):
    def cause(factor):
        ranks = [{"weight": factor * random(16, 16, seed=10 * rank + seed)} for rank in (1, 2)]
        return initial.other_scale(learn(ranks, {"weight": random(16, 32, seed=seed)}))

    assert cause(1) is None and cause(2**0.5).slug == "initial-scale"


def test_shards_from_one_seed_are_named(learn):
    assert initial.equal_shards(learn([{"weight": random(4, 4)}] * 2, {"weight": random(8, 4)})).slug == "equal-shards"


def test_a_layer_that_no_stage_holds_is_named(learn):
    layers = {f"layers.{at}.weight": random(2, 2, seed=at) for at in range(3)}
    stages = [{"layers.0.weight": layers[f"layers.{at}.weight"]} for at in range(2)]
    assert initial.dropped_layers(learn(stages, layers)).slug == "untrained-parameter"
