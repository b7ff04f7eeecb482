"""Which ranks should agree, from built evidence."""

import pytest

from instep.instrument.topology import GradientGroup, ModelLayout, ParameterLayout, RankEvidence, Topology

pytestmark = pytest.mark.quick


def test_a_two_dimensional_mesh():
    def evidence(rank):
        column, row = (rank % 2, rank % 2 + 2), rank // 2
        parameters = ("split", ParameterLayout("dtensor", (rank,))), ("norm", ParameterLayout("dtensor", (0, 1, 2, 3)))
        return RankEvidence(rank, [ModelLayout((GradientGroup(column, True),), parameters)], batches=[row, row + 10])

    topology = Topology.of([evidence(rank) for rank in range(4)])
    assert topology.data_parallel == ((0, 2), (1, 3)) and topology.same_batches == ((0, 1), (2, 3))
    assert topology.should_share_batches(0, 1) and not topology.should_share_batches(0, 2)
    assert [topology.replicas_of(name, 1) for name in ("split", "norm", "other")] == [(1,), (0, 1, 2, 3), (1, 3)]
    assert not topology.unexplained


def test_replicas_that_repeat_each_others_batches_should_not_share_them():
    layout = ModelLayout((GradientGroup((0, 1)),))
    topology = Topology.of([RankEvidence(rank, [layout], batches=[5]) for rank in range(2)])
    assert topology.same_batches == ((0, 1),) and not topology.should_share_batches(0, 1)


@pytest.mark.parametrize("shared", [{"stepped_weights": 7}, {"first_gradients": {7}}, {"initial_weights": [7]}])
def test_values_show_replicas_that_no_wrapper_declares(shared):
    assert Topology.of([RankEvidence(rank, batches=[rank], **shared) for rank in range(3)]).largest_group == (0, 1, 2)


def test_ranks_with_other_weights_and_other_data_are_unexplained():
    topology = Topology.of([RankEvidence(rank, initial_weights=[rank], batches=[rank]) for rank in range(2)])
    assert topology.largest_group == (0,) and topology.unexplained == (1,)
