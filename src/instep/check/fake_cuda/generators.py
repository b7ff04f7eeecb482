"""The fake devices' generators, which are to the CPU's as CUDA's are: seeded with it, and drawn apart from it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from instep.check.fake_cuda import callers, settings
from instep.instrument import fake_device
from instep.torch_compat import cuda_seams, patch

# The functions that may draw. Those written in Python are listed too, since a mode does not see inside them.
DRAWS = frozenset(
    """
    rand rand_like randn randn_like randint randint_like randperm random_ normal normal_ uniform_ bernoulli bernoulli_
    binomial multinomial poisson cauchy_ exponential_ geometric_ log_normal_ _standard_gamma _sample_dirichlet
    dropout dropout_ dropout1d dropout2d dropout3d native_dropout alpha_dropout alpha_dropout_ feature_dropout
    feature_dropout_ feature_alpha_dropout feature_alpha_dropout_ rrelu rrelu_ gumbel_softmax
    scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu
    fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices
    kaiming_uniform_ svd_lowrank pca_lowrank lobpcg torchscript
    """.split()  # noqa: SIM905
)

_SEED_BYTES = 8  # a CPU generator's state begins with its initial seed
_CUDA_STATE_BYTES = 16
_Real = torch.Generator
_defaults: list["_CudaGenerator"] = []
_lock = threading.RLock()


class _CudaGenerator(_Real):
    """A CPU generator whose stream for a seed is not the CPU's stream for that seed."""

    index = 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        sees_cuda = callers.sees_cuda(sys._getframe(1))
        return torch.device("cuda", self.index) if sees_cuda else fake_device.STAND_INS[self.index]

    def manual_seed(self, seed: int) -> "_CudaGenerator":
        stated = super().manual_seed(seed).initial_seed().to_bytes(_SEED_BYTES, sys.byteorder)
        state = super().manual_seed(xxhash.xxh3_64_intdigest(stated)).get_state()
        super().set_state(_with_head(state, stated))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.index, self.get_state().numpy())

    def set_state(self, new_state: torch.Tensor) -> "_CudaGenerator":
        if new_state.numel() == _CUDA_STATE_BYTES:  # saved on a real GPU
            return self.manual_seed(xxhash.xxh3_64_intdigest(bytes(new_state.tolist())))
        super().set_state(new_state)
        return self


def _with_head(state: torch.Tensor, head: bytes) -> torch.Tensor:
    # Through memory and not through operations, which the probes would take for the script's.
    ctypes.memmove(state.data_ptr(), head, len(head))
    return state


def install() -> None:
    _defaults.extend(_on(index) for index in range(fake_device.MAX_DEVICES))
    patch.replace(torch.cuda, "default_generators", tuple(_defaults))
    for name, function in _FUNCTIONS.items():
        for owner in torch.cuda, torch.cuda.random, torch.accelerator, getattr(torch.accelerator, "random", None):
            if hasattr(owner, name):  # `torch.accelerator` gains them one by one from 2.14 on
                patch.replace(owner, name, function)
    # Once a parent has so much as asked for CUDA, `torch.manual_seed` in its forks would pass the devices over.
    patch.replace(*cuda_seams.IN_BAD_FORK, callers.constant(False))
    patch.replace(torch, "Generator", _generator_class(torch.Generator))
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def start_afresh() -> None:
    """Unseeded, a real device's generator begins from entropy."""
    for generator in _defaults:
        generator.seed()


def draw(index: int | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a function that may draw. Not all take a generator, so the device's state is lent to the CPU's."""
    with _lock:  # also for the host's draws, which another thread must not make from the lent state
        if index is None or fake_device.thread.drawing:
            return function(*args, **kwargs)
        host, device = torch.default_generator, _defaults[index]
        host_state, state, shard = host.get_state(), device.get_state(), _shard_of(args, kwargs)
        host.set_state(state if shard is None else _derived(state, shard))
        fake_device.thread.drawing = True
        try:
            return function(*args, **kwargs)
        finally:
            fake_device.thread.drawing = False
            # As on CUDA, the shards of a DTensor differ, and every rank's generator moves on alike.
            _Real.set_state(device, host.get_state() if shard is None else _derived(state, "next"))
            host.set_state(host_state)


def _shard_of(args: Any, kwargs: Any) -> list[int] | None:
    """For a draw into a DTensor, this rank's place along the mesh dimensions that divide it."""
    tensor: Any = next(iter(fake_device.tensors_in(args, kwargs)), None)
    if type(tensor).__name__ != "DTensor":
        return None
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return [place for place, placement in places if not placement.is_replicate()]


def _derived(state: torch.Tensor, label: object) -> torch.Tensor:
    known = ctypes.string_at(state.data_ptr(), state.nbytes)
    seed = xxhash.xxh3_64_intdigest(known + repr(label).encode())
    return _with_head(_Real().manual_seed(seed).get_state(), known[:_SEED_BYTES])


def _on(index: int) -> _CudaGenerator:
    generator = _CudaGenerator()
    generator.index = index
    return generator


def _revive(index: int, state: Any) -> _CudaGenerator:
    return _on(index).set_state(torch.from_numpy(state))


def _generator_class(base: Any) -> type:
    class Meta(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, _Real) if cls is Generator else super().__instancecheck__(value)

    class Generator(base, metaclass=Meta):
        def __new__(cls, device: Any = "cpu") -> Any:
            index = fake_device.index_named(device)
            if index is not None:
                return _on(index).manual_seed(_Real().initial_seed())
            return base(device) if cls is Generator else base.__new__(cls, device)

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    return Generator


def _default(device: Any = "cuda") -> _CudaGenerator:
    index = fake_device.index_named(device)
    return _defaults[fake_device.thread.device if index is None else index]


def manual_seed(seed: int) -> None:
    _default().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    state = _defaults[0].manual_seed(int(seed)).get_state()
    for generator in _defaults[1:]:
        _Real.set_state(generator, state)


def seed() -> None:
    _default().seed()


def seed_all() -> None:
    manual_seed_all(_defaults[0].seed())


def initial_seed(device: Any = "cuda") -> int:
    return _default(device).initial_seed()


def get_rng_state(device: Any = "cuda") -> torch.Tensor:
    return _default(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    _default(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in _defaults[: settings.current.devices]]


def set_rng_state_all(new_states: Any) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        manual_seed, manual_seed_all, seed, seed_all, initial_seed,
        get_rng_state, set_rng_state, get_rng_state_all, set_rng_state_all,
    )
}  # fmt: skip
