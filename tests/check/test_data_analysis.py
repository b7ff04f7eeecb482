"""The rules of the `data` question, on built records."""

import random

import msgspec
import pytest
from support.check_records import at, draw, run_of

from instep.check import events
from instep.check.data.analysis.rules import DataAnalysis

pytestmark = pytest.mark.quick

ERROR, NOTE = [("eval-leak", "error")], [("eval-leak", "note")]
NAMES = ["val_loader = DataLoader(val)", "train_eval = DataLoader(train)", "a = DataLoader(b)"]


def findings(world, build, groups=None):
    return DataAnalysis(run_of(world, build, groups)).answer().findings


def verdicts(world, build, groups=None):
    return [(each.slug, each.severity) for each in findings(world, build, groups)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("evaluated", "has_clean", "training", "evaluation", "expected"),
    [
        (range(80, 100), False, {}, {}, []),
        (range(70, 90), False, {}, {}, ERROR),
        (range(70, 90), True, {}, {}, ERROR),
        (range(20), False, {}, {}, ERROR),
        (range(20), True, {}, {}, NOTE),
        (range(20), True, {}, {"concatenated": True}, ERROR),
        (range(80), False, {}, {}, NOTE),
        (range(80), False, {"from_random_split": True}, {}, ERROR),
        (range(80), True, {"from_random_split": True}, {}, NOTE),
    ],
)
def test_a_leak_is_weighed_by_evidence_and_not_by_name(name, evaluated, has_clean, training, evaluation, expected):
    def build(rank):
        rank.epoch(rank.loader(80, 100, **training), range(rank.number, 80, 2))
        rank.epoch(rank.loader(len(evaluated), 100, source=name, **evaluation), evaluated, trains=False)
        if has_clean:
            rank.epoch(rank.loader(8, 100), range(92, 100), trains=False)

    assert verdicts(2, build) == expected


def test_a_part_of_the_training_set_is_no_partial_leak_where_samples_are_drawn_with_replacement():
    def build(rank):
        drawn = random.Random(rank.number).choices(range(400), k=200)
        rank.epoch(rank.loader(400, 500, replacement=True), drawn)
        rank.epoch(rank.loader(100, 500), range(100), trains=False)
        rank.epoch(rank.loader(48, 500), range(452, 500), trains=False)

    assert verdicts(2, build) == NOTE


@pytest.mark.parametrize("name", ["model(val_x)", "model(train_x)"])
@pytest.mark.parametrize(
    ("epochs", "batches", "expected"),
    [
        (2, [range(70, 100)], ERROR),
        (1, [range(70, 100)], NOTE),  # the rest of the evaluation may be training data that was not reached
        (2, [range(100)], NOTE),
        (2, [range(30), range(80, 100)], []),
        (2, [range(80, 100)], []),
    ],
)
def test_a_leak_without_loaders(name, epochs, batches, expected):
    def build(rank):
        for start in [*range(4 * rank.number, 80, 8)] * epochs:
            rank.train(range(start, start + 4))
        for rows in batches:
            rank.evaluate(rows, name)

    assert verdicts(2, build) == expected


def test_the_last_two_ranks_get_the_same_rows():
    def build(rank):
        for step in range(6):
            start = 16 * step + 4 * min(rank.number, 2)
            rank.train(range(start, start + 4))

    [found] = findings(4, build)
    assert (found.slug, found.ranks) == ("same-batches", [2, 3])


def test_the_last_two_ranks_read_overlapping_streams():
    def build(rank):
        start = min(40 * rank.number, 100)
        rank.epoch(rank.loader(200, iterable=True), range(start, start + 40))

    assert verdicts(4, build) == [("ranks-overlap", "error")]


def test_only_the_last_rank_repeats_its_order():
    def build(rank):
        loader, share = rank.loader(60, shuffles=True), [*range(rank.number, 60, 3)]
        for epoch in range(2):
            rank.epoch(loader, random.Random(epoch * (rank.number < 2)).sample(share, len(share)))

    [found] = findings(3, build)
    assert (found.slug, found.ranks) == ("same-order", [2])


def test_ranks_of_different_data_parallel_groups_may_share_batches():
    def build(rank):
        rank.epoch(rank.loader(48, partitions=True), range(rank.number // 2, 48, 2))

    assert verdicts(4, build, groups=[(0, 2), (1, 3)]) == []
    assert verdicts(4, build) == [("same-batches", "error")]


@pytest.mark.parametrize(
    ("start", "overlaps"),
    [
        (lambda rank, step: 4 * (step + rank), True),
        (lambda rank, step: 4 * (step + 4 * rank), True),
        (lambda rank, step: 4 * step + 2 * rank, True),
        (lambda rank, step: 4 * (2 * step + rank), False),
        (lambda rank, step: 4 * (step + 6 * rank) % 48, False),  # the ranks exchange their halves in the second epoch
    ],
)
def test_ranks_that_read_on_from_different_offsets(start, overlaps):
    def build(rank):
        for step in range(11):
            rank.train(range(start(rank.number, step), start(rank.number, step) + 4))

    assert verdicts(2, build) == [("ranks-overlap", "error")] * overlaps


@pytest.mark.parametrize("batch", [1, 2, 8])
@pytest.mark.parametrize("size", [30, 300, 3000])
def test_rows_that_are_picked_at_random_do_not_overlap(batch, size):
    def build(rank):
        for _ in range(24):
            rank.train(picker.sample(range(size), batch), draw(picker.getrandbits(60), (batch,), "random_"))

    picker = random.Random(0)
    assert not any(verdicts(2, build) for _ in range(30))


@pytest.mark.parametrize("is_cycled", [True, False])
def test_an_epoch_that_is_replayed_from_memory(is_cycled):
    def build(rank):
        rank.epoch(loader := rank.loader(16), range(rank.number, 16, 2))
        shuffle = events.RandomDraw("torch", "randperm", None, 1, (16,), events.Origin((), True), "sampler", key, False)
        rank.add(shuffle, *[events.Cycled(loader, 0)] * is_cycled)
        for step in range(4):
            rank.train(range(100 * rank.number + 4 * step, 100 * rank.number + 4 * step + 4))

    key = events.BatchKey(0, 0, 0)
    assert verdicts(2, build) == [("same-order", "error")] * is_cycled


def padded_run(*results):
    def build(rank):
        rank.epoch(rank.loader(80, 101), range(rank.number, 80, 2))
        rank.epoch(rank.loader(21, 101), [*range(80, 101), 80][rank.number :: 2], trains=False)
        rank.add(events.Gathered(at(40)), *(events.Scalar(at(41), value) for value in results))

    return run_of(2, build)


def test_padding_is_followed_into_the_numbers_that_the_script_computes():
    [padding] = DataAnalysis(padded_run()).paddings()
    assert (padding.total, padding.size) == (22, 21)
    assert padding.shows_results(padded_run(0.5)) and not padding.shows_results(padded_run())
    assert padding.changed_at(padded_run(0.5), padded_run(0.6)) == [at(41)]
    assert not padding.changed_at(padded_run(0.5), padded_run(0.5))
    assert not padding.changed_at(padded_run(*range(22)), padded_run(*range(21), 0)), "a number for each sample"


DROPPED = [("samples-dropped", "error")]


@pytest.mark.parametrize("is_subset", [False, True])
@pytest.mark.parametrize(
    ("holders", "readers", "fields", "expected"),
    [
        (1, 4, {"partitions": True}, DROPPED),
        (1, 4, {}, DROPPED),  # a framework's sampler
        (1, 4, {"stores_rows": False, "stores_table": True}, DROPPED),
        (1, 4, {"sampler_classes": ("Mine",)}, [("samples-dropped", "warning")]),
        (2, 4, {}, DROPPED),  # a shard for each node, divided among all ranks
        (1, 2, {"partitions": True}, DROPPED),
        (1, 2, {"sampler_classes": ("Mine",)}, []),  # it selects
        (1, 1, {}, []),
        (1, 1, {"partitions": True}, []),
        (2, 2, {"partitions": True}, []),  # a shard for each node, divided within it
        (2, 2, {}, []),
    ],
)
def test_shards_that_are_divided_again(is_subset, holders, readers, fields, expected):
    def build(rank):
        shard = range(rank.number // holders, 400, 4 // holders)
        share = range(rank.number % readers, len(shard), readers)
        if is_subset:
            rank.epoch(rank.loader(len(shard), 400, members=1 + shard[0], **fields), [shard[at] for at in share])
        else:
            rank.epoch(rank.loader(len(shard), contents=shard, **fields), share)

    assert verdicts(4, build) == expected


@pytest.mark.parametrize(
    ("shape", "changes", "expected"),
    [
        ((100, 8), {}, []),
        ((), {}, []),
        ((8,), {"stream": "random generator", "origin": events.Origin((), False)}, DROPPED),
    ],
)
def test_nothing_is_lost_of_data_that_each_rank_draws_for_itself(shape, changes, expected):
    def build(rank):
        rank.add(msgspec.structs.replace(draw(rank.number, shape), **changes))
        rank.epoch(rank.loader(100, contents=range(rank.number, 200, 2)), range(rank.number, 100, 2))

    assert verdicts(2, build) == expected


@pytest.mark.parametrize(("start", "expected"), [(32, []), (31, []), (28, NOTE), (24, ERROR)])
def test_a_leak_that_chance_may_explain_is_a_note(start, expected):
    def build(rank):
        rank.epoch(rank.loader(32), range(rank.number, 32, 2))
        rank.epoch(rank.loader(16, contents=range(start, start + 16)), range(16), trains=False)

    assert verdicts(2, build) == expected


def test_the_line_that_asks_for_a_batch_is_not_blamed_for_a_librarys_shuffle():
    asking = at(30, function="Endless.__next__")

    def build(rank):
        loader = rank.loader(40, line=10)
        rank.epoch(loader, range(40))
        first = next(number for number, each in enumerate(rank.events) if isinstance(each, events.Delivered))
        key = rank.events[first].key
        shuffle = msgspec.structs.replace(draw(1, (40,), "randperm", "sampler"), place=asking, key=key)
        rank.events[first : first + 1] = [shuffle, msgspec.structs.replace(rank.events[first], place=asking)]

    [found] = findings(2, build)
    assert (found.slug, [each.line for each in found.locations]) == ("same-batches", [10])


@pytest.mark.parametrize(("is_by_rank", "lines"), [(True, [3, 10]), (False, [10])])
def test_a_frameworks_shuffle_that_differs_between_ranks_is_traced_to_their_seeds(is_by_rank, lines):
    def build(rank):
        rank.add(events.Seeding("train.py:3", "torch", (at(3),), rank.number * is_by_rank))
        loader = rank.loader(80, line=10)
        rank.epoch(loader, random.Random(rank.number).sample(range(80), 40))
        shuffle = draw(rank.number, (80,), "randperm", "sampler", line=20)
        rank.add(msgspec.structs.replace(shuffle, key=events.BatchKey(loader, 0, 0)))

    [found] = findings(2, build)
    assert (found.slug, [each.line for each in found.locations]) == ("ranks-overlap", lines)
