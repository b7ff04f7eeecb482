"""Fingerprints of tensors, on the host and with the arithmetic that devices use."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep.record import events
from instep.record.in_rank import event_queue, reading
from instep.record.in_rank.reading import Reading
from instep.record.reader import EventReader
from instep.torch_compat import digest

pytestmark = pytest.mark.quick

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128, torch.int8, torch.int64]
WAYS = [digest.digest, lambda tensor: int(digest.digest_in_place(tensor))]


@given(st.sampled_from(WAYS), st.sampled_from(DTYPES), st.integers(1, 3000), st.data())
def test_any_one_bit_shows(way, dtype, size, data):
    tensor = torch.ones(size, dtype=dtype)
    changed = tensor.clone()
    raw = changed.view(torch.uint8)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert way(tensor) == way(tensor.clone()) != way(changed)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_order_and_pairs_of_signs_show_in_a_large_tensor(way, dtype):
    tensor = torch.arange(1, 600_000, dtype=dtype)
    variants = [tensor]
    for pair in ([0, 1], [5, 5 + (1 << 18)], [7, -1]):
        variants += tensor.clone(), tensor.clone()
        variants[-1][pair] = tensor[pair[::-1]]
        variants[-2][pair] *= -1
    assert len(set(map(way, variants))) == len(variants)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.bool])
def test_narrow_elements_are_joined_wherever_a_tensor_begins(dtype):
    size = (1 << 20) + (1 << 19) + 3
    tensor = (torch.arange(size + 1) % 2).to(dtype)[1:]
    variants = [tensor.clone() for _ in range(4)]
    for variant, at in zip(variants[1:], (0, 1 << 20, -1), strict=True):
        variant[at] = 0
    assert digest.digest_in_place(tensor) == digest.digest_in_place(variants[0])
    assert len({int(digest.digest_in_place(each)) for each in variants}) == len(variants)


def test_a_large_tensor_of_narrow_elements_makes_products_of_twice_its_size():
    class Products(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size += result.nbytes if function is torch.Tensor.mul else 0
            return result

    tensor = torch.empty(1 << 26, dtype=torch.bfloat16, device="meta")
    digest.digest(tensor)  # makes the keys
    with Products() as products:
        digest.digest(tensor)
    assert products.size == pytest.approx(2 * tensor.nbytes, rel=0.01)


@pytest.mark.parametrize("size", [0, 1, 1000, 40_000_000])
def test_the_devices_arithmetic_never_reads_a_value(size):
    result = digest.digest(torch.empty(size, device="meta"))
    assert (result.is_meta, result.shape, result.dtype) == (True, (), torch.int64)


def test_strides_make_no_difference_but_shape_does():
    tensor = torch.randn(6, 4)
    assert Reading(tensor.T.contiguous().T).parts == Reading(tensor).parts != Reading(tensor.view(4, 6)).parts
    assert digest.digest(tensor.T, 3, 9) == digest.digest(tensor.T.reshape(-1)[3:9])


def test_what_has_no_memory_is_not_read():
    freed = torch.ones(1000)
    part = freed[500:]
    freed.untyped_storage().resize_(0)
    for tensor in (freed, part, torch.empty(3, device="meta"), torch.nn.UninitializedParameter()):
        assert Reading(tensor).unread
    assert not Reading(torch.ones(1).expand(1 << 20, 1 << 20)).unread


def test_nests_are_read_whatever_the_order_of_their_keys():
    x, y = torch.ones(2), np.arange(3)
    assert Reading({"x": [x], "y": y}).parts == Reading({"y": y, "x": [x]}).parts != Reading({"x": y, "y": [x]}).parts


@pytest.mark.parametrize(
    ("name", "seed", "draw"),
    [
        ("Python", random.seed, random.random),
        ("numpy", np.random.seed, np.random.rand),
        ("torch", torch.manual_seed, lambda: torch.rand(1)),
    ],
)
def test_each_global_generator_is_read(name, seed, draw):
    def state(number, draws):
        seed(number)
        for _ in range(draws):
            draw()
        return reading.global_states()[name]

    assert state(0, 1) == state(0, 1)
    assert len({state(0, 0), state(0, 1), state(0, 2), state(1, 1)}) == 4


def test_a_tensor_that_is_read_twice_has_the_parts_of_its_copy():
    one, other = torch.arange(6.0).view(2, 3).t(), torch.ones(2)
    expected = reading.Reading((one, other, one.clone(), {"b": one.clone(), "a": 1})).parts
    for unchanged in None, reading.Reading(one), reading.Reading((np.ones(1), other)):
        assert reading.Reading((one, other, one, {"b": one, "a": 1}), unchanged=unchanged).parts == expected


def test_the_journal_never_waits_for_a_device_before_the_end(tmp_path, monkeypatch):
    class Late(digest.Batch):
        arrived = False

        def ready(self):
            return Late.arrived

        def values(self):
            assert Late.arrived, "the host waited"
            return [7]

    scalar = object.__new__(reading.OnDevice)
    book = event_queue.EventQueue(tmp_path, events.RecordPlan("launch", "op"))
    book.sign_of_training()
    site = book.site(events.Site("op", "add"))
    monkeypatch.setattr(event_queue, "_copy_to_host", lambda rows: [([scalar], Late([]))])
    book.rows += [(site, 0, 0, 0, 0, [scalar]), (site, 0, 0, 0, 0, [7])]
    book.flush(ends_step=True)
    assert not list(tmp_path.iterdir())
    Late.arrived = True
    book.close()
    stream = EventReader(*tmp_path.iterdir())
    late, prompt = stream.arrays(stream.take(0, 10))[1][:, events.OUTPUTS]
    assert late == prompt != 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 1000, 5_000_000])
def test_a_gpu_computes_the_same_sum_without_a_sync(dtype, size):
    tensor = (torch.arange(size) % 100).to(dtype)
    on_gpu = tensor.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = digest.Batch([digest.digest(on_gpu)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.values() == [int(digest.digest_in_place(tensor)) & digest.MASK]
