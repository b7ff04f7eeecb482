import dataclasses
import io
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.forked_ranks import agreed, on_ranks
from torch import nn

import instep
from instep.library import generators, seeds
from instep.torch_compat import training as internals


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.randn(1, dtype=torch.float64).item()


def test_importing_instep_imports_no_torch_and_every_name_resolves():
    subprocess.run([sys.executable, "-c", "import instep, sys; assert 'torch' not in sys.modules"], check=True)
    assert all(callable(getattr(instep, name)) for name in instep.__all__)


def test_seed_is_shared_or_independent_as_asked():
    def work(value, per_rank):
        instep.seed(value, per_rank=per_rank)
        return draws()

    assert len({agreed(2, work, value, False) for value in (0, 1 << 32, -1)}) == 3
    own = on_ranks(3, work, 0, True)
    assert own == on_ranks(3, work, 0, True, join=False)
    assert len({draw for each in own + on_ranks(3, work, 1, True) for draw in each}) == 18


def test_keys_that_agree_in_32_bits_give_different_streams():
    rest = bytes(range(256)) * 10
    first, second = torch.Generator(), torch.Generator()
    internals.set_twister(first, bytes(8) + rest)
    internals.set_twister(second, bytes(8) + rest[1:])
    assert first.initial_seed() == second.initial_seed() == 0
    assert not torch.equal(torch.rand(4, generator=first), torch.rand(4, generator=second))


def test_the_cpu_generators_layout_is_as_assumed():
    words = np.random.RandomState(5).get_state()[1]
    internals.set_twister(
        generator := torch.Generator(), (5 << 1).to_bytes(8, "little") + words.astype("<u4").tobytes()
    )
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(5).get_state())


def test_numpys_state_is_set_whole_and_apart_from_torchs():
    np.random.randn()  # leaves a spare draw
    seeds.reseed((1,), {})
    _, words, position, spare, _ = np.random.get_state()
    assert (words.tobytes(), position, spare) == (seeds._stream((1,), 2536)[40:][::-1], 624, 0)
    assert abs(np.corrcoef(np.random.rand(4000), torch.rand(4000, dtype=torch.float64).tolist())[0, 1]) < 0.06


def test_every_kind_of_owned_generator_is_found_and_reseeded():
    class Holder:
        def __init__(self, **parts):
            vars(self).update(parts, me=self)

    def sample():
        owner = Holder(
            steps=[Holder(a=np.random.default_rng(), b=np.random.RandomState())], c=random.Random(), d=torch.Generator()
        )
        owner.d.seed()
        seeds.reseed((1,), generators.held_by(owner))
        return owner.steps[0].a.random(), owner.steps[0].b.rand(), owner.c.random(), torch.rand(1, generator=owner.d)

    assert sample() == sample()


def test_rng_state_restores_everything_also_from_a_file():
    draws()  # leaves each library a spare normal draw
    state = instep.RngState.capture()
    with state:
        expected = draws()
    assert draws() == expected
    torch.save(state.state_dict(), file := io.BytesIO())
    instep.RngState.from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)).restore()
    assert draws() == expected
    with pytest.warns(UserWarning, match="cuda:99"):
        instep.RngState.from_state_dict(state.state_dict() | {"devices": {"cuda:99": torch.zeros(1)}}).restore()
    with pytest.raises(ValueError, match="format"):
        instep.RngState.from_state_dict({})


def test_agree():
    def work():
        rank = dist.get_rank()
        flags = [instep.agree(torch.tensor([False, rank == 1]), how) for how in ("any", "all")]
        numbers = [instep.agree(rank * 2, how) for how in ("min", "max", "sum", "mean")]
        odd = instep.agree(torch.tensor(float("nan")) if rank == 2 else 0, "max")
        return repr([flags, instep.agree(np.True_, "all"), numbers, odd, instep.agree({"size": rank}, "first")])

    assert agreed(3, work) == "[[True, False], True, [0, 4, 6, 2.0], nan, {'size': 0}]"


def test_agree_without_a_group(monkeypatch):
    assert instep.agree(torch.tensor(1.5), "mean") == 1.5 and instep.agree(0) is False
    with pytest.raises(ValueError, match="none of"):
        instep.agree(True, "most")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        instep.agree(True)


def test_keep_changes_no_bit_and_reaches_its_links():
    value, link, layer = (
        torch.tensor([-0.0, 2.0], requires_grad=True),
        torch.tensor([torch.inf], requires_grad=True),
        nn.Linear(1, 1),
    )
    kept = instep.keep(value, {"features": [link, None]}, layer)
    assert instep.fingerprint(kept) == instep.fingerprint(value)
    kept.mul_(3).sum().backward()
    assert value.grad.tolist() == [3, 3] and link.grad == 0 and layer.weight.grad == 0
    with pytest.raises(TypeError, match="floating-point"):
        instep.keep(torch.tensor(1), link)


def test_keep_lets_ddp_skip_a_head_on_one_rank():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.extra = nn.Linear(2, 1), nn.Linear(2, 1)

        def forward(self, x):
            return self.main(x) + self.extra(x) if dist.get_rank() else instep.keep(self.main(x), self.extra)

    def work():
        model = nn.parallel.DistributedDataParallel(Heads())
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
        return model.module.extra.bias.grad.item()

    assert agreed(2, work) == 1.0


def test_fingerprint_sees_bits_and_not_layout():
    x = torch.arange(6.0).view(2, 3)
    others = [
        x,
        x.view(3, 2),
        x.flip(0),
        x.view(torch.int32),
        x.nextafter(x + 1),
        x * -1,
        x.bfloat16(),
        [x],
        {"a": x},
        {"b": x},
    ]
    others += [x.to_sparse(), x.numpy(), x[:0], x[0, 0], torch.tensor(-0.0), 0, "0", None, [[x], x], [[x, x]]]
    assert len({instep.fingerprint(each) for each in others}) == len(others)
    assert instep.fingerprint({"a": x, "b": 1}) == instep.fingerprint({"b": 1, "a": x.t().contiguous().t()})
    with pytest.raises(TypeError, match="cannot fingerprint"):
        instep.fingerprint(object())


def test_fingerprint_looks_through_wrappers():
    def work():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        wrapped = nn.parallel.DistributedDataParallel(model)
        forms = [
            model,
            model.state_dict(),
            wrapped,
            torch.compile(wrapped),
            nn.Sequential(torch.compile(model[0]), model[1]),
        ]
        return len({instep.fingerprint(form) for form in forms})

    assert agreed(1, work) == 1


def test_every_collective_passes_a_watched_method():
    def work():
        seen, x = [], torch.zeros(2)
        internals.before_collectives(lambda group, name: seen.append(name))
        for call in [
            *(dist.barrier, lambda: dist.all_reduce(x), lambda: dist.broadcast(x, 0), lambda: dist.reduce(x, 0)),
            *(lambda: dist.all_gather([x.clone()], x), lambda: dist.all_gather_into_tensor(x.clone(), x)),
            *(lambda: dist.reduce_scatter_tensor(x.clone(), x), lambda: dist.all_to_all_single(x.clone(), x)),
        ]:
            call()
            assert seen.pop() and not seen

    on_ranks(1, work)


def test_fingerprint_leaves_a_tensor_resizable_and_takes_dataclasses_and_sets():
    x = torch.ones(2)
    batches = [dataclasses.make_dataclass("Batch", ["x", "tags"])(x, tags) for tags in ({"a", "b"}, {"a"})]
    assert instep.fingerprint(batches[0]) != instep.fingerprint(batches[1])
    assert len(x.resize_(100)) == 100


@pytest.mark.quick
def test_a_reseeding_does_not_depend_on_what_numpy_drew_before():
    found = []
    with instep.RngState.capture(devices=False):
        for between in lambda: np.random.seed(1), lambda: None, np.random.normal, lambda: np.random.rand(624):
            seeds.reseed(("other",), {})
            between()
            seeds.reseed(("key",), {})
            found.append(np.random.normal(size=3).tolist())
    assert found == found[:1] * 4
