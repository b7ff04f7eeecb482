"""Which line a hang is blamed on, from the markers of programs whose ranks run one after the other, with no torch."""

import ast
import random
import sys
from array import array

import msgspec
import pytest

from instep.guard import events
from instep.guard.analysis import hang
from instep.guard.analysis.rank_groups import RankGroup
from instep.guard.analysis.timeline import Timeline
from instep.guard.in_rank import branches, markers
from instep.guard.messages import TraceExcerpt
from instep.instrument import user_code

pytestmark = pytest.mark.quick

CHANNEL = events.Channel.of(1, 1, (0, 1), pair=False, blocks_host=True)
STREAM = """
def rows_of(count):
    if rank == 0:
        count += 1
    return range(count)

def stream():
    for count in shards:
        for row in rows_of(count):
            if keeps():
                yield row

def train():
    batches = enumerate(batched(stream()))
    {}
        if (index + 1) % accumulation == 0:
            issue("all_reduce")
    issue("barrier")

train()
"""
LOOPS = {
    "for": "for index, batch in batches:  # here",
    "while": """while True:
        index, batch = next(batches, (0, None))
        if batch is None:  # here
            break""",
}


def excerpt_of(monkeypatch, text, rank, **names):
    """`issue(op)` stands for a collective."""
    excerpt, codes = TraceExcerpt(0, rank), array("q")

    def enter(key, regions, sites):
        excerpt.sources.append(events.SourceFile(key, "train.py", sites))
        sys._getframe(1).f_globals.update({markers.switch_name(key, region): True for region in regions})

    def issue(op):
        index, stack = len(excerpt.calls), user_code.user_stack(sys._getframe(1))
        signature = events.key(op, bits=16) << events.SIZE_BITS
        fields = CHANNEL, op, "float32", None, "", True, False, events.HOST, "user", "", stack, signature, ()
        excerpt.calls.append(events.Collective(index, *fields))
        codes.extend((events.ISSUE | index << events.INDEX_BITS | index, 0))

    def mark(code, value=None):
        codes.extend((code, 0))
        return value

    monkeypatch.setattr(branches, "enter", enter)
    names |= {markers.MARK: mark, markers.BACK: mark, markers.ORDER: lambda _, value: value}
    tree = ast.fix_missing_locations(markers.rewrite(ast.parse(text), text))
    exec(compile(tree, "train.py", "exec"), names | {"rank": rank, "issue": issue})
    excerpt.events = codes.tobytes()
    return excerpt


def mute(excerpt, text):
    [source] = excerpt.sources
    sites = msgspec.msgpack.decode(source.sites, type=list[events.MarkerSite])
    excerpt.muted = [events.Muted(source.key, each.region) for each in sites if text in each.source]


def batched(rows):
    return zip(*[iter(rows)] * 3, strict=False)


def blamed(excerpts):
    """None if the ranks issue the same collectives."""
    pairs = enumerate(zip(*(each.calls for each in excerpts), strict=False))
    index = next((index for index, (mine, theirs) in pairs if mine.op != theirs.op), None)
    if index is None:
        return None
    sides = [RankGroup([each.rank], [Timeline(each)], (CHANNEL.key, index)) for each in excerpts]
    return hang.explain(sides).locations[0].source


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("is_hot", [False, True], ids=["all marked", "rows not marked"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_stream_that_ends_early_is_blamed_on_the_loop_that_reads_it(monkeypatch, loop, is_hot, accumulation):
    def blamed_with(dice):
        kept, text = dice.choice([1, 0.7]), STREAM.format(LOOPS[loop])
        names = {"keeps": lambda: dice.random() < kept, "batched": batched, "accumulation": accumulation}
        shards = ([dice.randint(1, 12) for _ in range(dice.randint(3, 5))] for _ in range(2))
        excerpts = [excerpt_of(monkeypatch, text, rank, shards=each, **names) for rank, each in enumerate(shards)]
        if is_hot:
            mute(excerpts[0], "for row in")
        return blamed(excerpts)

    found = {blamed_with(random.Random(seed)) for seed in range(12)} - {None}
    assert [each.endswith("# here") for each in found] == [True], found
