import copy
import dataclasses
import inspect
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import instep
from instep.compare.verdicts import CannotCompare


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(*middle):
    return nn.Sequential(nn.Linear(64, 96), *middle, nn.Tanh(), nn.Linear(96, 5))


def in_parts(model, parts=3):
    return lambda x: torch.cat([model(part) for part in x.chunk(parts)])


def reordered(x):
    return x.flip(1).cumsum(1)[:, -1]


def test_a_copy_is_identical():
    model = mlp()
    result = instep.compare(model, copy.deepcopy(model), torch.randn(9, 64), gradients=True)
    assert (result.verdict, result.error, bool(result)) == ("identical", 0, True)


def test_another_order_of_sums_is_rounding_with_both_sizes():
    result = instep.compare(lambda x: x.sum(1), reordered, torch.randn(40, 999))
    assert result.verdict == "rounding"
    assert 1e-9 < result.error < 1e-5 and result.error64 < 1e-14
    assert "`sum`" in result.where and "in float64" in str(result)


def test_a_split_batch_has_gradients_apart_by_rounding():
    model = mlp()
    assert instep.compare(model, in_parts(model), torch.randn(90, 64), gradients=True).verdict == "rounding"


def test_split_batch_norm_is_named():
    model = mlp(nn.BatchNorm1d(96))
    result = instep.compare(in_parts(model), model, torch.randn(12, 64))
    assert (result.verdict, bool(result)) == ("different", False)
    assert "`batch_norm` in `1`" in result.where


@settings(max_examples=12)
@given(exponent=st.integers(2, 7), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_fault_of_any_size_is_found_under_any_noise(exponent, dtype):
    def summed(x):
        return sum(x.unbind(1))

    x = torch.randn(50, 40, generator=torch.Generator().manual_seed(1)).to(dtype)
    assert instep.compare(lambda x: x.sum(1), summed, x).verdict == "rounding"
    assert instep.compare(lambda x: x.sum(1) * (1 + 10.0**-exponent), summed, x).verdict == "different"


def test_the_line_of_the_first_difference_is_given():
    def ours(x):
        hidden = F.gelu(x.sin(), approximate="tanh")
        return hidden.cos().sum(1)

    result = instep.compare(ours, lambda x: F.gelu(x.sin()).cos().sum(1), torch.randn(6, 30))
    assert result.verdict == "different"
    assert (
        "first's `gelu` (" in result.where and f"test_compare.py:{inspect.getsourcelines(ours)[1] + 1})" in result.where
    )


def test_hand_written_attention_is_rounding():
    def attend(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    inputs = torch.randn(3, 2, 2, 12, 16).unbind()
    assert instep.compare(attend, F.scaled_dot_product_attention, *inputs, gradients=True).verdict == "rounding"


def test_weights_folded_in_float32_are_rounding():
    linear, norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
    norm(torch.randn(40, 16) * 3)
    plain = nn.Sequential(linear, norm).eval()
    assert instep.compare(plain, nn.utils.fuse_linear_bn_eval(linear, norm), torch.randn(8, 16)).verdict == "rounding"


def test_autocast_is_rounding():
    model = mlp()
    result = instep.compare(torch.autocast("cpu", torch.bfloat16)(model.forward), model, torch.randn(8, 64))
    assert result.verdict == "rounding" and result.error > 1e-4


def test_a_detached_path_shows_only_in_the_gradients():
    model, x = mlp(), torch.randn(4, 64)

    def cut(x):
        return model[2](model[1](model[0](x)).detach())

    assert instep.compare(model, cut, x).verdict == "identical"
    result = instep.compare(model, cut, x, gradients=True)
    assert result.verdict == "different" and "the gradient of 0." in result.where


def test_a_wrong_gradient_behind_a_softmax_is_found():
    result = instep.compare(
        lambda x: x.softmax(1), lambda x: (2 * x - x.detach()).softmax(1), torch.randn(4, 5), gradients=True
    )
    assert result.verdict == "different" and "the gradient of input[0]" in result.where


@dataclasses.dataclass
class Scored:
    scores: dict
    best: torch.Tensor
    label: str = "scores"


def test_nested_inputs_outputs_and_keywords():
    def score(total):
        return lambda batch, *, bias: Scored({"all": [total(batch["x"][0]) + bias]}, batch["x"][0].argmax(1))

    batch = {"x": [torch.randn(30, 500)], "name": "dev"}
    assert instep.compare(score(lambda x: x.sum(1)), score(reordered), batch, bias=1.0).verdict == "rounding"
    result = instep.compare(score(lambda x: x.sum(1)), score(lambda x: x.mean(1)), batch, bias=1.0)
    assert result.verdict == "different" and "output.scores['all'][0]" in result.where


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (lambda x: x[:2], "shape"),
        (lambda x: (x, x), "only the"),
        (lambda x: x / 0 * 0, "not finite"),
        (lambda x: x.argsort(), "output"),
    ],
)
def test_what_is_not_a_small_number_is_different(other, said):
    result = instep.compare(lambda x: x + 0, other, torch.randn(5))
    assert result.verdict == "different" and said in result.where


def test_nan_on_both_sides_is_no_pass_and_infinity_is():
    assert not instep.compare(torch.log, torch.log, torch.tensor([-1.0]))
    assert instep.compare(torch.log, torch.log, torch.tensor([0.0, 2.0])).verdict == "identical"


def test_dropout_is_held_still_and_its_rate_still_counts():
    model, x = mlp(nn.Dropout(0.3)), torch.randn(12, 64)
    assert instep.compare(model, model, x).verdict == "identical"
    result = instep.compare(model, lambda x: model(x.flip(0)).flip(0), x)
    assert result and "dropout" in result.remarks[0]
    assert not instep.compare(model, copy.deepcopy(model).eval(), x)


def test_numpy_and_python_numbers():
    x = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    assert instep.compare(lambda x: x.sum(), lambda x: x.cumsum()[-1], x).verdict == "rounding"
    assert instep.compare(lambda: 0.1 + 0.2, lambda: 0.3).verdict == "rounding"


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 8, max_norm=0.5), nn.BatchNorm1d(8)
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.history, self.generator = 0, [], torch.Generator().manual_seed(1)

    def forward(self, ids, x):
        self.calls += 1
        self.history.append(len(x))
        self.seen = self.seen + 1
        noise = torch.rand(8, generator=self.generator) + torch.rand(8) + random.random() + np.random.rand()
        return self.norm(self.table(ids) + x.mul_(2)) * noise


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_it_was(fails):
    model, ids, x = Stateful(), torch.arange(6), torch.randn(6, 8)
    model.norm.weight.grad = torch.ones(8)

    def state():
        tensors = [model.state_dict(), x, model.norm.weight.grad, model.generator.get_state(), torch.get_rng_state()]
        streams = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]
        plain = model.calls, list(model.history), model.table.weight.grad, model.training, torch.get_default_dtype()
        return instep.fingerprint(tensors), streams, plain, x.requires_grad

    def other(ids, x):
        return model(ids, x) * 3 / 3 + (1 / 0 if fails else 0)

    before = state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            instep.compare(model, other, ids, x, gradients=True)
    else:
        assert instep.compare(model, other, ids, x, gradients=True).verdict == "rounding"
    assert state() == before


def test_a_compilers_fault_is_not_taken_for_rounding():
    def wrong(graph, inputs):
        return lambda *args: [each * 1.01 for each in graph(*args)]

    def plain(x):
        return x.sin() + 1

    assert instep.compare(torch.compile(plain, backend=wrong), plain, torch.randn(8)).verdict == "different"


def test_refusals():
    x = torch.randn(40, 999)

    def insists(x):
        assert x.dtype == torch.float32
        return reordered(x)

    with pytest.raises(CannotCompare, match="does not run in float64"):
        instep.compare(lambda x: x.sum(1), insists, x)
    with pytest.raises(CannotCompare, match="neither returns anything"):
        instep.compare(lambda: None, lambda: None)
    with pytest.raises(CannotCompare, match="no output has a gradient"):
        instep.compare(torch.argmax, torch.argmax, x, gradients=True)
    with pytest.raises(TypeError, match="second argument"):
        instep.compare(torch.sin, x)
    with pytest.raises(ValueError, match="lazy"):
        instep.compare(lazy := nn.LazyLinear(3), lazy, x)


def test_data_parallel_without_devices_is_its_module():
    model = nn.DataParallel(mlp())
    x = torch.randn(8, 64).to(next(model.parameters()).device)
    assert instep.compare(model, model.module, x, gradients=True)


@pytest.mark.gpu
def test_data_parallel_on_a_gpu():
    x = torch.randn(64, 64, device="cuda")
    sound, broken = (nn.DataParallel(mlp(*middle).cuda(), device_ids=[0, 0]) for middle in ([], [nn.BatchNorm1d(96)]))
    assert instep.compare(sound, sound.module, x, gradients=True)
    assert "batch_norm" in instep.compare(broken, broken.module, x).where


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text()
    [example] = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    exec(example, names := {})
    assert names["result"].error64 > 0.01
