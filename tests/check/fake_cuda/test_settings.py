"""What a rehearsal does that real GPUs would not: its settings, its stand-ins and its list of substitutions."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.forked_ranks import on_ranks
from torch import nn

from instep.check import fake_cuda
from instep.check.fake_cuda import shared_gpus
from instep.instrument import fake_device

fake_cuda.preload()


def played(work, devices=2, **settings):
    """The result, and the substitutions that were told of."""

    def play():
        told = []
        fake_cuda.install(fake_cuda.DeviceSettings(devices, "cpu", **settings), lambda key, text: told.append(key))
        return work(), told

    return on_ranks(1, play, join=False)[0]


def test_only_what_was_used_is_listed_and_once():
    def work():
        with torch.autocast("cuda"):
            torch.compile(nn.Linear(1, 1).cuda())(torch.ones(1).cuda())

    assert played(lambda: torch.ones(1).add(1).item()) == (2, [])
    assert played(work)[1] == ["autocast-off", "cuda", "compile"]


def test_a_cpu_script_keeps_its_bits():
    def work():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
        model(torch.randn(4, 8)).sum().backward()
        return model[0].weight.grad.tolist()

    assert played(work)[0] == on_ranks(1, work, join=False)[0]


@pytest.mark.parametrize(("autocast", "dtype"), [(False, torch.float32), (True, torch.float16)])
def test_autocast_is_off_unless_asked_for(autocast, dtype):
    def work():
        with torch.autocast("cuda"):
            return nn.Linear(2, 2).cuda()(torch.ones(2).cuda()).dtype

    assert played(work, autocast=autocast)[0] == dtype


@pytest.mark.parametrize("wanted", [True, False])
def test_the_scaler_is_on_unless_turned_off(wanted):
    assert played(lambda: torch.amp.GradScaler().is_enabled(), grad_scaler=wanted)[0] == wanted


def test_an_unseeded_device_starts_from_entropy():
    first, second = (played(lambda: torch.rand(4, device="cuda").tolist())[0] for _ in range(2))
    assert first != second


def test_each_device_has_its_own_generator():
    def work():
        torch.manual_seed(0)
        return [torch.rand(4, device=device).tolist() for device in (0, 0, 1)]

    first, second, other = played(work)[0]
    assert first == other != second


def noisy(x):
    return x + torch.rand_like(x)


@pytest.mark.torchscript
def test_torchscript_draws_from_the_devices_generator():
    def work():
        host, x = torch.get_rng_state(), torch.ones(64).cuda()
        results = [torch.jit.script(each)(x) for each in (noisy, nn.Dropout()) for _ in range(2)]
        assert all(each.is_cuda for each in results) and len({each.sum().item() for each in results[:2]}) == 2
        return torch.equal(host, torch.get_rng_state())

    assert played(work)[0]


def test_probes_can_tell_the_streams_apart():
    def work():
        there, own = torch.ones(1).cuda(), torch.Generator()
        calls = [((there,), {}), ((there.cpu(),), {}), ((), {"device": "cuda"}), ((there,), {"generator": own})]
        calls.append(((), {"generator": torch.default_generator}))
        return [fake_device.stream_of(*call)[0] for call in calls]

    assert played(work)[0] == ["cuda", "cpu", "cuda", "own", "cpu"]


def test_data_parallel_splits_the_batch_and_sums_the_gradients():
    def work():
        plain, x, seen = nn.Linear(2, 1).cuda(), torch.randn(7, 2), []
        model = nn.DataParallel(copy.deepcopy(plain))
        model.module.register_forward_pre_hook(lambda _, args: seen.append((len(args[0]), args[0].device.index)))
        plain(x.cuda()).sum().backward()
        model(x).sum().backward()
        torch.testing.assert_close(model.module.weight.grad, plain.weight.grad)
        return seen

    assert played(work, devices=3)[0] == [(3, 0), (3, 1), (1, 2)]


def test_a_cuda_graph_is_refused_with_the_reason():
    with pytest.raises(AssertionError, match="cannot replay a CUDA graph without a GPU"):
        played(lambda: torch.cuda.CUDAGraph())


def test_flex_attention_has_gradients():
    def work():
        from torch.nn.attention.flex_attention import flex_attention

        x = torch.randn(1, 1, 8, 16, device="cuda", requires_grad=True)
        outputs = flex_attention(x, x, x), nn.functional.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in outputs), atol=1e-4, rtol=1e-4)
        return True

    assert played(work)[0]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
def test_asking_for_real_gpus_where_there_are_none():
    with pytest.raises(AssertionError, match="--device cpu simulates CUDA"):
        on_ranks(1, lambda: fake_cuda.install(fake_cuda.DeviceSettings(2, "cuda")), join=False)


@pytest.mark.parametrize(
    ("gpus", "devices", "is_pretended"), [(1, 2, True), (1, 1, True), (2, 2, False), (2, 1, False)]
)
def test_auto_takes_gpus_only_with_one_for_each_rank(monkeypatch, gpus, devices, is_pretended):
    def play():
        told = []
        fake_cuda.install(fake_cuda.DeviceSettings(devices, "auto", gpus_needed=2), lambda key, text: told.append(key))
        return fake_device.installed, "too-few-gpus" in told

    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert on_ranks(1, play, join=False)[0] == (is_pretended, is_pretended)


@pytest.mark.parametrize("is_gloo", [False, True])
def test_a_send_goes_through_the_host_only_where_gloo_replaces_nccl(monkeypatch, is_gloo):
    tensor, group, given = mock.Mock(), mock.Mock(group_name="g"), []
    monkeypatch.setattr(shared_gpus.groups, "_asked", {"g": "nccl"} if is_gloo else {})
    for call in shared_gpus._send, shared_gpus._receive:
        call(lambda tensor, *args, **kwargs: given.append(tensor), tensor, 1, group)
        call(lambda tensor, *args, **kwargs: given.append(tensor), tensor, group=group, group_dst=1)
    assert [each is tensor for each in given] == [not is_gloo] * 4


@given(st.integers(0, 63), st.integers(1, 8))
def test_ranks_are_folded_onto_the_gpus_that_exist(index, gpus):
    named = [index, f"cuda:{index}", torch.device("cuda", index), "cuda", "cpu", None]
    real = index % gpus
    folded = [real, f"cuda:{real}", torch.device("cuda", real), "cuda", "cpu", None]
    assert [shared_gpus.real_device(each, gpus) for each in named] == folded
