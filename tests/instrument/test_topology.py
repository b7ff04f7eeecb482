"""Which ranks should agree, from built evidence."""

import pytest

from instep.instrument.topology import Exchange, GradientGroup, ModelLayout, ParameterLayout, RankEvidence, Topology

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


def pair_of(rank):
    return rank - rank % 2, rank - rank % 2 + 1


@pytest.mark.parametrize("batch_of", [lambda rank: rank // 2, lambda rank: rank], ids=["by replica", "by rank"])
def test_ranks_that_sum_activations_split_layers_whatever_their_batches(batch_of):
    def evidence(rank):
        summed = Exchange("activations", "all_reduce", pair_of(rank), (4, 6, 8))
        return RankEvidence(rank, initial_weights=[7], batches=[batch_of(rank)], exchanges=[summed])

    topology = Topology.of([evidence(rank) for rank in range(4)])
    assert topology.same_inputs == ((0, 1), (2, 3)) and topology.data_parallel == ((0, 2), (1, 3))


def test_stages_from_one_seed_are_not_replicas():
    def evidence(rank):
        passed = [Exchange("stage", op, (rank ^ 1,), (4, 8), "other") for op in ("send", "recv")]
        return RankEvidence(rank, initial_weights=[7], batches=[rank] * (rank % 2), exchanges=passed)

    topology = Topology.of([evidence(rank) for rank in range(4)])
    assert topology.pipelines == ((0, 1), (2, 3)) and topology.largest_group == (1, 3) and not topology.unexplained


@pytest.mark.parametrize("op", ["all_gather", "all_to_all"], ids=["a contrastive loss", "experts"])
def test_some_exchanges_do_not_excuse_equal_batches(op):
    def evidence(rank):
        exchanges, weights = [Exchange("activations", op, (0, 1), (4, 8))], rank if op == "all_to_all" else 7
        return RankEvidence(rank, stepped_weights=weights, batches=[5], inputs=[5], losses=[9], exchanges=exchanges)

    assert Topology.of([evidence(rank) for rank in range(2)]).data_parallel == ((0, 1),)
