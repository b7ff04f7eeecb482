"""The judgements, on records built from what torch's own samplers give, and the probes' pure parts."""

import ast
import builtins

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from instep.check import events as check_events
from instep.check.data.analysis import sample_identity
from instep.check.data.analysis.rules import DataAnalysis
from instep.check.launch_events import Run
from instep.check.shorten import epochs, hooks, limits, rewriting
from instep.instrument.topology import GradientGroup, ModelLayout
from instep.report.places import Place

pytestmark = pytest.mark.quick

WORLDS, BATCHES = st.integers(2, 5), st.integers(1, 9)


def record(size, orders, batch, drop_last=False):
    """`orders[rank][epoch]` are indices."""
    made = Place("train.py", 1)
    loader = check_events.LoaderInfo(
        number=0, stack=(made,), maker="", sampler_place=made, split_place=None, stream_place=None, iterable=False,
        drops_last=drop_last, shuffles=True, replacement=False, partitions=True,
        members=0, size=size, source=0, stores_rows=True, exact=False,
    )  # fmt: skip
    files = []
    for rank, own in enumerate(orders):
        events = [
            check_events.Born(str(rank), rank),
            check_events.Joined(rank, len(orders)),
            ModelLayout((GradientGroup((*range(len(orders)),)),)),
            loader,
        ]
        events.append(check_events.SampleDigests(0, size, [*range(size)], [*range(1000, 1000 + size)]))
        for epoch, order in enumerate(own):
            events.append(check_events.PassBegan(0, epoch, made))
            for number, indices in enumerate(BatchSampler(order, batch, drop_last)):
                digest = hash(tuple(indices))
                events += [
                    check_events.Indices(0, epoch, np.array(indices, np.int64).tobytes(), 1, len(indices), False),
                    check_events.Delivered(check_events.BatchKey(0, epoch, number), digest),
                    check_events.Forward(made, False, [len(indices)], indices, digest),
                    check_events.Backward(made, digest),
                    check_events.Stepped(made, 0, 0, 0),
                ]
            events += [check_events.Indices(0, epoch, b"", 0, 0, True), check_events.PassEnded(0, epoch, False)]
        files.append(events)
    return Run.sort(files)


def slugs(size, world, batch, drop_last=False, told=None, seed=lambda rank: 0, epoch=lambda epoch: epoch, own=int):
    def order(rank, number):
        sampler = DistributedSampler(range(size), told or world, own(rank), seed=seed(rank), drop_last=drop_last)
        sampler.set_epoch(epoch(number))
        return list(sampler)

    orders = [[order(rank, number) for number in range(2)] for rank in range(world)]
    return [each.slug for each in DataAnalysis(record(size, orders, batch, drop_last)).answer().findings]


@given(st.integers(1, 150), WORLDS, BATCHES, st.booleans())
def test_a_distributed_sampler_is_never_blamed(size, world, batch, drop_last):
    assert slugs(size, world, batch, drop_last) == []


@given(st.integers(150, 300), WORLDS, BATCHES, st.booleans())
def test_each_misuse_of_it_is(size, world, batch, drop_last):
    job = size, world, batch, drop_last
    assert slugs(*job, epoch=lambda epoch: 0) == ["same-order"]
    assert slugs(*job, seed=lambda rank: 100 * rank) == ["ranks-overlap"]
    assert slugs(*job, own=lambda rank: 0) == ["same-batches"]
    assert slugs(*job, told=2 * world) == ["samples-dropped"]


@given(st.integers(0, 2**32), st.integers(2, 5000), st.integers(8, 400), st.integers(8, 400))
def test_samples_that_are_equal_by_chance_are_not_shared(seed, kinds, one, other):
    generator = np.random.default_rng(seed)
    assert not sample_identity.shared(*(generator.integers(kinds, size=size).tolist() for size in (one, other)))


@given(st.lists(st.integers(-(2**62), 2**62) | st.integers(0, 40)))
def test_distinct(samples):
    assert sample_identity.distinct(np.array(samples, np.int64)).tolist() == sorted(set(samples))


@given(st.integers(0, 60), BATCHES, st.booleans(), st.integers(0, 4))
def test_the_batches_are_torchs(size, batch, drop_last, head):
    stock = list(BatchSampler(range(size), batch, drop_last))
    ours = epochs._BatchSamplerIterator(BatchSampler(range(size), batch, drop_last))
    assert [each for _, each in zip(range(head), ours, strict=False)] == stock[:head]
    assert ours.remaining(len(stock)) == [index for each in stock[head:] for index in each]


PROGRAM = """
import time
class Stack(list):
    def empty(self):
        return not self
def walk(count, text):
    seen, stack, step = [], Stack(range(count)), 0
    while step < count:
        step += 1
        if step % 30 == 0:
            continue
        seen.append(stack.pop())
    else:
        seen.append(stack.empty())
    for index, letter in enumerate(text, 1):
        seen += [*sorted({letter, text[0]}), max({index, 3}), sum(each for each in {1, index})]
    match seen:
        case [first, *_]:
            seen.append(first)
    return seen, hash(count), list(zip(*[text, text])), time.time() > 0
"""


@given(st.integers(0, 100), st.text(max_size=5))
def test_code_that_does_not_train_computes_the_same_when_rewritten(count, text):
    stock, hook = {}, hooks.ScriptHooks(limits.LIGHT, fixed_hashes=False)
    rewritten = {"__builtins__": vars(builtins) | {rewriting.HOOK: hook}}
    exec(PROGRAM, stock)
    exec(
        compile(ast.fix_missing_locations(rewriting.rewrite(ast.parse(PROGRAM), PROGRAM)), "<test>", "exec"), rewritten
    )
    assert rewritten["walk"](count, text) == stock["walk"](count, text)
