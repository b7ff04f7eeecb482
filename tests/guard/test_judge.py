"""The judge and the messages between hosts, on built records."""

import itertools
from array import array

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from instep.guard import events
from instep.guard.events import ReplicaSet
from instep.guard.in_rank.membership import attempt_number
from instep.guard.launcher.judge import JobJudge
from instep.guard.launcher.relay import Hub, Uplink
from instep.guard.messages import FindingMessage, RankProgress, TraceExcerpt, TraceRequest
from instep.guard.ring import Ring

pytestmark = pytest.mark.quick

REPLICA_SET = 5 << events.REPLICA_SET_SHIFT


def judge_replicas_that_differ(replica_sets):
    """Rank 1's trace never arrives. Rank 0's does, if there are `replica_sets`."""
    judge, said = JobJudge(2), []
    for rank in (0, 1):
        samples = bytes(array("q", [REPLICA_SET | 1, 7 << 16, REPLICA_SET | 2, (8 + rank) << 16]))
        judge.receive(RankProgress(rank, samples={5: samples}), 0.0)
    for now in range(1, 40):
        if now == 30:
            judge.close()
        for message in judge.tick(now):
            said.append(message)
            if isinstance(message, TraceRequest) and replica_sets:
                judge.receive(TraceExcerpt(message.number, 0, replica_sets=replica_sets), now)
    return judge, [msgspec.json.decode(each.finding) for each in said if isinstance(each, FindingMessage)]


def test_drift_is_reported_though_a_trace_is_late():
    _, (finding,) = judge_replicas_that_differ([ReplicaSet(REPLICA_SET, True, True, [], None)])
    assert (finding["kind"], finding["severity"]) == ("drift", "error")


@pytest.mark.parametrize(
    "replica_sets", [[], [ReplicaSet(REPLICA_SET, False, False, [], None)]], ids=["no trace", "no wrapper"]
)
def test_a_difference_that_cannot_be_judged_is_not_a_pass(replica_sets):
    judge, findings = judge_replicas_that_differ(replica_sets)
    assert not findings and "were seen to differ" in judge.gaps()["drift"]


def test_a_trace_that_is_too_large_for_the_store_arrives_whole():
    store, excerpt = HashStore(), TraceExcerpt(1, 3, events=bytes(range(256)) * 40_000)
    Uplink(store, "job", "host").send([3], [excerpt])
    keys = store.num_keys()
    assert [host_message.messages for host_message in Hub(store, "job").receive()] == [[excerpt]]
    assert store.num_keys() == keys - 3


@given(st.randoms(), st.lists(st.tuples(st.integers(2, 4), st.booleans()), min_size=1, max_size=6))
def test_the_ranks_of_an_attempt_agree_on_its_number(dice, attempts):
    """In each attempt a rank may die before it joins, and the number of ranks may have changed."""
    store, names = HashStore(), []
    for restarts, (world, one_dies) in enumerate(attempts):
        ranks = dice.sample(range(world), world - one_dies)
        names.append({(world, attempt_number(store, rank, world, restarts)) for rank in ranks})
    assert all(len(each) == 1 for each in names) and len({*itertools.chain(*names)}) == len(attempts)


@pytest.mark.parametrize("written", [0, 5, Ring.CAPACITY - 1, Ring.CAPACITY, Ring.CAPACITY + 3])
def test_a_rank_reads_its_own_latest_events(tmp_path, written):
    ring = Ring(tmp_path / "ring", create=True)
    for number in range(written):
        ring.append(number, -number)
    for start in 0, max(written - 2, 0), written:
        assert ring.own_since(start, 8) == ring.read(max(start, written - 8), written)[1].tolist()
