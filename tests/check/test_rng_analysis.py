"""The rules of the `rng` question, on built records."""

import pytest
from msgspec.structs import replace
from support.check_records import draw, run_of

from instep.check import events
from instep.check.analysis.rank_trace import rank_traces
from instep.check.rng.analysis import rules, unshared
from instep.instrument.topology import Exchange

pytestmark = pytest.mark.quick


def findings(world, drawn, groups=None):
    """Each rank trains on batches of 8, after `drawn(rank, step)`. The model has a weight of 8 by 8."""

    def build(rank):
        rank.add(events.Parts([(8, 8)], [], 0))
        share = rank.number // len(groups or [0])
        for step in range(4):
            start = 100 * share + 8 * step
            rank.train(range(start, start + 8), drawn(rank.number, step))

    return [(each.slug, each.ranks) for each in rules.answer(run_of(world, build, groups)).findings]


@pytest.mark.parametrize(
    ("shape", "fields", "is_per_sample"),
    [
        ((8, 3), {}, True),
        ((8, 8), {}, True),
        ((8, 8), {"like_parameter": True}, False),
        ((), {}, False),
        ((40,), {"factors": (5, 8)}, True),
        ((40,), {}, False),
        ((16,), {"factors": (2, 8)}, False),  # the global batch's
    ],
)
def test_a_shared_draw_is_a_fault_if_it_has_a_value_for_each_sample(shape, fields, is_per_sample):
    found = findings(2, lambda rank, step: draw(step, shape, **fields))
    assert found == [("shared-by-ranks", [0, 1])] * is_per_sample


def test_a_state_that_each_step_begins_from():
    assert findings(2, lambda rank, step: draw(rank, (8, 3))) == [("repeated-each-step", [0, 1])]


@pytest.mark.parametrize("stores_table", [True, False])
def test_one_seed_for_every_sample_is_a_fault_where_the_samples_come_from_a_table(stores_table):
    def build(rank):
        loader = rank.loader(16, stores_rows=False, stores_table=stores_table)
        rank.epoch(loader, range(16))
        for batch in [*range(4)] * 4:
            rank.add(replace(draw(0, (5,), during="sample"), key=events.BatchKey(loader, 0, batch), fresh=True))

    assert [each.slug for each in rules.answer(run_of(1, build)).findings] == ["repeated-each-step"] * stores_table


@pytest.mark.parametrize(
    ("names", "is_new_each_step", "severity"),
    [
        (["bernoulli_", "random_"], True, "warning"),
        (["bernoulli_", "random_"], False, "error"),
        (["bernoulli_", "normal_"], True, "error"),
        (["random_"], True, "error"),
    ],
)
def test_a_collators_masks_are_a_warning_if_only_the_ranks_share_them(names, is_new_each_step, severity):
    def build(rank):
        loader = rank.loader(32)
        rank.epoch(loader, range(rank.number, 32, 2))
        for batch in range(4):
            for index, name in enumerate(names):
                drawn = draw(10 * batch * is_new_each_step + index, (4, 16), name, "collate")
                rank.add(replace(drawn, key=events.BatchKey(loader, 0, batch)))

    assert [each.severity for each in rules.answer(run_of(2, build)).findings] == [severity]


@pytest.mark.parametrize(("offset", "words"), [(0, "load the same samples"), (16, "the samples differ")])
def test_the_samples_are_said_to_differ_only_if_they_do(offset, words):
    def build(rank):
        loader = rank.loader(32)
        rank.epoch(loader, range(offset * rank.number, offset * rank.number + 16))
        for batch in range(4):
            rank.add(replace(draw(batch, (4, 16), during="collate"), key=events.BatchKey(loader, 0, batch)))

    [found] = rules.answer(run_of(2, build)).findings
    assert words in found.details[-1]


def test_only_the_last_ranks_share_a_state():
    assert findings(4, lambda rank, step: draw(10 * min(rank, 2) + step, (8, 3))) == [("shared-by-ranks", [2, 3])]


@pytest.mark.parametrize(
    ("seeds", "expected"), [((0, 0, 1, 1), []), ((0, 1, 2, 1), [("shared-by-ranks", [1, 3])])], ids=["across", "within"]
)
def test_states_may_be_shared_across_data_parallel_groups_but_not_within_one(seeds, expected):
    assert findings(4, lambda rank, step: draw(10 * seeds[rank] + step, (8, 3)), [(0, 2), (1, 3)]) == expected


@pytest.mark.parametrize(
    ("name", "offset", "slugs", "gaps"),
    [("randint", 0, [], 0), ("randint", 100, [], 1), ("multinomial", 0, ["shared-by-ranks"], 0)],
)
def test_equal_batches_are_left_to_data_unless_they_are_equal_completions(name, offset, slugs, gaps):
    def build(rank):
        for step in range(4):
            start = offset * rank.number + 8 * step
            rank.train(range(start, start + 8), draw(step, (8, 1), name, "no_grad"))

    answer = rules.answer(run_of(2, build), {("train.py", 1), ("train.py", 30)})
    assert ([each.slug for each in answer.findings], len(answer.gaps)) == (slugs, gaps)


@pytest.mark.parametrize(("steps", "is_training"), [(range(8), True), ((0, 4), False), (range(1, 8), False)])
def test_samples_that_a_reference_model_scores_are_trainings_if_it_always_has_them(steps, is_training):
    def build(rank):
        for step in range(8):
            rows = range(100 * rank.number + 8 * step, 100 * rank.number + 8 * step + 8)
            rank.add(*[draw(step, (8, 1), "multinomial", "no_grad")] * (step in steps))
            rank.evaluate(rows)
            rank.train(rows)

    assert [each.slug for each in rules.answer(run_of(2, build)).findings] == ["shared-by-ranks"] * is_training


@pytest.mark.parametrize(
    ("during", "batch", "permutations", "is_per_sample"),
    [
        ("sample", 4, 4, True),
        ("collate", 4, 4, True),
        ("sample", 2, 1, False),  # of each shard that it reads
        ("sample", 1, 1, False),  # of a stream that makes whole batches
        ("collate", 4, 1, False),  # of the batch
    ],
)
def test_workers_may_share_a_permutation_unless_each_sample_has_one(during, batch, permutations, is_per_sample):
    def build(rank):
        loader = rank.loader(64, iterable=True)
        rank.add(events.PassBegan(loader, 0, None))
        for number in range(8):
            key, rows = events.BatchKey(loader, 0, number), [*range(batch * number, batch * (number + 1))]
            for index, row in enumerate(rows[:permutations]):
                drawn = draw(number // 2 * batch + index, (batch,), "permutation", during, content=row)
                rank.add(replace(drawn, key=key))
            rank.add(events.Loaded(key, number % 2, batch, rows), events.Delivered(key, number))
            rank.train(rows)

    assert [each.slug for each in rules.answer(run_of(1, build)).findings] == ["shared-by-workers"] * is_per_sample


def split_model(drawn):
    """Two ranks sum an activation of 8 by 4 on each of the same batches, after the draws of `drawn(rank, step)`."""

    def build(rank):
        rank.add(Exchange("activations", "all_reduce", (0, 1), (8, 4)))
        for step in range(3):
            rank.train(range(8 * step, 8 * step + 8), *drawn(rank.number, step))

    return unshared.suspects(rank_traces(run_of(2, build, groups=[[0], [1]])))


def mask(state, shape, line):
    return draw(state, shape, "bernoulli_", "forward", line)


def test_ranks_that_split_a_model_and_draw_alike_have_no_suspects():
    assert split_model(lambda rank, step: [mask(step, (8, 4), 30)]) == []


def test_a_mask_with_the_shape_of_a_summed_activation_is_tried_first():
    found = split_model(lambda rank, step: [mask(hash((rank, step, size)), (8, size), 30 + size) for size in (6, 4)])
    assert [[each.draw.place.line for each in tried] for tried in found] == [[34], [36, 34]]
    assert [each.line for each in unshared.finding_of(found[0]).locations] == [34, 1]


def test_the_draw_that_one_rank_makes_alone_is_named_before_the_mask():
    def drawn(rank, step):
        return [draw(0, (), "random_", line=20)] * (rank == 1 and not step) + [mask(10 * step + rank, (8, 4), 30)]

    (suspects,) = split_model(drawn)
    first, *others = unshared.finding_of(suspects).locations
    assert (first.line, [each.line for each in others]) == (20, [30, 1]) and first.note.startswith("rank 1 ")
