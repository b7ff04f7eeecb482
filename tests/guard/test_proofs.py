"""The ring, the comparisons of calls and of replicas, and the deadlock proof, against plain models of each."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.guard.analysis import deadlock
from instep.guard.analysis.call_log import CallLog
from instep.guard.analysis.replicas import ReplicaComparison
from instep.guard.events import HOST, Channel
from instep.guard.messages import CallRun, PendingCall, PendingCalls
from instep.guard.ring import Ring

pytestmark = pytest.mark.quick

WORLD = 4
GROUPS = [(0, 1, 2, 3), (0, 1), (2, 3), (1, 2), (0, 2, 3)]


def channel(key):
    return Channel.of(key, key, GROUPS[key], pair=False, blocks_host=True)


def run_of(start, words):
    return CallRun(start, bytes(array("q", words)), bytes(8 * len(words)))


def test_the_ring_gives_what_it_still_holds_and_says_where_that_begins(tmp_path):
    ring, total = Ring(tmp_path / "ring", create=True), Ring.CAPACITY + 1000
    for number in range(total):
        ring.append(number, -number)
    for start, stop in (0, total), (0, 500), (Ring.CAPACITY - 5, Ring.CAPACITY + 5), (total, total):
        first, events = Ring(tmp_path / "ring").read(start, stop)
        assert first == min(max(start, 1001), stop)
        assert events.tolist() == [each for number in range(first, stop) for each in (number, -number)]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=30), st.randoms(), st.booleans())
def test_the_first_dispute_is_found_in_whatever_order_news_arrives(words, dice, faulty):
    own, odd, at = [list(words) for _ in range(WORLD)], dice.randrange(WORLD), dice.randrange(len(words))
    own[odd][at] += faulty
    call_log, sent = CallLog(), [0] * WORLD
    call_log.open(channel(0))
    while behind := [rank for rank in range(WORLD) if sent[rank] < len(words)]:
        rank = dice.choice(behind)
        start, sent[rank] = sent[rank], dice.randint(sent[rank] + 1, len(words))
        call_log.add(rank, 0, run_of(start, own[rank][start : sent[rank]]))
    found = [(log.first_mismatch, log.sides()) for log in call_log.with_mismatches()]
    assert found == [(at, [[odd], [rank for rank in range(WORLD) if rank != odd]])] * faulty


@given(st.integers(1, 30), st.randoms(), st.booleans())
def test_replicas_that_part_are_sorted_into_sides_though_ranks_skip_samples(length, dice, faulty):
    odd, at = dice.randrange(WORLD), dice.randrange(length)
    keys = [[key for key in range(length) if key == at or dice.random() < 0.9] for _ in range(WORLD)]
    replicas = ReplicaComparison()
    while behind := [rank for rank in range(WORLD) if keys[rank]]:
        rank, count = dice.choice(behind), dice.randint(1, 8)
        words = [word for key in keys[rank][:count] for word in (key, 7 * key + (faulty and (rank, key) == (odd, at)))]
        replicas.add(rank, 0, bytes(array("q", words)))
        del keys[rank][:count]
    found = [(divergence.key, divergence.sides()) for divergence in replicas.divergences.values()]
    assert replicas.compared() and found == [(at, [[odd], [rank for rank in range(WORLD) if rank != odd]])] * faulty


class WatchedJob:
    """Each rank makes blocking calls on the groups that its program lists."""

    def __init__(self, programs):
        self.programs, self.call_log = programs, CallLog()
        self.issued, self.finished = [0] * WORLD, [0] * WORLD
        for key in range(len(GROUPS)):
            self.call_log.open(channel(key))

    def call(self, rank):
        key = self.programs[rank][self.finished[rank]]
        return key, self.programs[rank][: self.finished[rank]].count(key)

    def waiting(self):
        return {rank for rank in range(WORLD) if self.issued[rank] > self.finished[rank]}

    def left(self):
        return {rank for rank in range(WORLD) if self.finished[rank] == len(self.programs[rank])}

    def movable(self):
        def is_answered(key, index):
            return all(self.programs[each][: self.issued[each]].count(key) > index for each in GROUPS[key])

        running = sorted(set(range(WORLD)) - self.left())
        return [rank for rank in running if rank not in self.waiting() or is_answered(*self.call(rank))]

    def move(self, rank):
        if rank in self.waiting():
            self.finished[rank] += 1
        else:
            key, index = self.call(rank)
            self.call_log.add(rank, key, run_of(index, [1]))
            self.issued[rank] += 1

    def proven(self):
        moves = {rank: PendingCall(HOST, *self.call(rank), True, True, "all_reduce", None) for rank in self.waiting()}
        pending_calls = {rank: PendingCalls([move], {move.channel: [HOST]}) for rank, move in moves.items()}
        return {rank: self.call(rank) for rank in deadlock.prove(self.call_log, pending_calls, self.left())}


@given(st.lists(st.integers(0, len(GROUPS) - 1), min_size=2, max_size=12), st.randoms(), st.integers(0, 2))
def test_a_proof_holds_only_ranks_that_never_move_again_and_in_the_end_all_of_them(calls, dice, faults):
    programs = [[key for key in calls if rank in GROUPS[key]] for rank in range(WORLD)]
    for program in dice.sample(programs, faults):
        dice.shuffle(program)
        del program[: dice.randrange(2)]
    job, claims = WatchedJob(programs), set()
    while ranks := job.movable():
        job.move(dice.choice(ranks))
        claims |= job.proven().items()
    assert claims == job.proven().items() == {(rank, job.call(rank)) for rank in job.waiting()}
    assert faults or not claims
