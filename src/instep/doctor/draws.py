"""Random operations, and whether seeding and restoring reproduce each of them."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import RandomSampler

from instep.library.fingerprint import fingerprint
from instep.library.rng_state import RngState
from instep.library.seeds import seed

Draw = Callable[[Tensor], Any]  # gets a fresh 64 x 64 tensor of halves on the device

RNN_DROPOUT = "LSTM dropout"


def _attention(x: Tensor, backend: SDPBackend | None = None) -> Tensor:
    # With the identity for values, the output is the mask itself, and no order of summing can change it.
    dtype = torch.float16 if backend else x.dtype
    query, value = (each.to(dtype)[None, None] for each in (x, torch.eye(len(x), device=x.device)))
    if backend is None:
        return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5) != 0
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5) != 0


def _lstm(x: Tensor) -> Tensor:
    lstm = nn.LSTM(len(x), len(x), 2, dropout=0.5, device="meta").to_empty(device=x.device)
    for parameter in lstm.parameters():
        nn.init.constant_(parameter, 1 / 256)
    return lstm(x[None])[0]


_EVERYWHERE: dict[str, Draw] = {
    "dropout": lambda x: F.dropout(x),
    "in-place dropout": lambda x: F.dropout(x, inplace=True),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True),
    "half-precision dropout": lambda x: F.dropout(x.half()),
    "strided dropout": lambda x: F.dropout(x[1:, ::3]),
    "dropout2d": lambda x: F.dropout2d(x[..., None, None]),
    "alpha_dropout": lambda x: F.alpha_dropout(x, training=True),
    "attention dropout": _attention,
    RNN_DROPOUT: _lstm,
    "bernoulli": lambda x: torch.bernoulli(x),
    "bernoulli_": lambda x: x.bernoulli_(0.5),
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "randn": lambda x: torch.randn(x.shape, device=x.device),
    "small randn": lambda x: torch.randn(3, dtype=x.dtype, device=x.device),  # the CPU keeps a spare draw for these
    "randint": lambda x: torch.randint(1000, x.shape, device=x.device),
    "randperm": lambda x: torch.randperm(x.numel(), device=x.device),
    "multinomial": lambda x: torch.multinomial(x, 8),
    "multinomial with replacement": lambda x: torch.multinomial(x, 8, replacement=True),
    "normal": lambda x: torch.normal(x, x),
    "uniform_": lambda x: x.uniform_(),
    "trunc_normal_": lambda x: nn.init.trunc_normal_(x),
    "exponential_": lambda x: x.exponential_(),
    "geometric_": lambda x: x.geometric_(0.5),
    "cauchy_": lambda x: x.cauchy_(),
    "log_normal_": lambda x: x.log_normal_(),
    "poisson": lambda x: torch.poisson(x),
    "binomial": lambda x: torch.binomial(8 * x, x),
    "Gamma": lambda x: torch.distributions.Gamma(x, x).sample(),
    "Beta": lambda x: torch.distributions.Beta(x, x).sample(),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(x.view(16, 16, 16), 2, 11, return_indices=True),
}
_OF_DEVICE: dict[str, dict[str, Draw]] = {
    "cpu": {
        "RandomSampler": lambda x: list(RandomSampler(range(len(x)))),
        "Python's random": lambda x: [random.random(), random.gauss(0, 1)],
        "numpy.random": lambda x: [np.random.rand(), np.random.randn()],
    },
    "cuda": {
        "flash attention dropout": partial(_attention, backend=SDPBackend.FLASH_ATTENTION),
        "memory-efficient attention dropout": partial(_attention, backend=SDPBackend.EFFICIENT_ATTENTION),
        "cuDNN attention dropout": partial(_attention, backend=SDPBackend.CUDNN_ATTENTION),
    },
}


def table(device: torch.device) -> dict[str, Draw]:
    return _EVERYWHERE | _OF_DEVICE.get(device.type, {})


class DrawResult(NamedTuple):
    seeding: str  # what is wrong, or nothing
    restoring: str


def judge(draw: Draw, device: torch.device) -> DrawResult:
    def twice() -> list[str]:
        return [fingerprint(draw(torch.full((64, 64), 0.5, device=device))) for _ in range(2)]

    def after(value: int) -> list[str]:
        seed(value)
        return twice()

    # Seeds in turn, so that a seeding that only works when it changes the seed, or only once, shows too.
    first, again, other, back = after(1), after(1), after(2), after(1)
    if not first == again == back:
        seeding = "gives different values after the same seed"
    elif first == other:
        seeding = "gives the same values after a different seed"
    else:
        seeding = "gives the same values on every call" if first[0] == first[1] else ""

    draw(torch.full((64, 64), 0.5, device=device))  # an odd number of calls leaves spare draws in the state
    state, expected = RngState.capture(), twice()
    state.restore()
    at_once = twice()
    after(3)
    state.restore()
    restored = expected == at_once == twice()
    return DrawResult(seeding, "" if restored else "gives different values after a saved state is restored")
