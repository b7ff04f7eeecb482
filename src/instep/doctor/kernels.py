"""Common operations, and what besides their inputs decides their bits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.library.fingerprint import fingerprint

_BATCH = 32  # large enough for kernels to split it among threads
_SMALLER_BATCHES = (1, 2, 5, 16)  # kernels have other paths for one sample, for a few, and for odd sizes
_REPEATS = 4  # colliding atomic additions nearly always differ within so many


class KernelSpec(NamedTuple):
    function: Callable[..., Tensor]  # of a batch and the weights
    sample: tuple[int, ...]  # the shape of one of the batch
    weights: Sequence[tuple[int, ...]] = ()
    by_sample: bool = True  # whether, in exact arithmetic, a sample's output depends on no other sample


def _bins(x: Tensor) -> Tensor:
    """Few for many values, so that writes collide."""
    return (x.detach().abs() * 1000).long() % 16


def _lstm(x: Tensor, *weights: Tensor) -> Tensor:
    start = x.new_zeros(1, len(x), 64)
    return torch.lstm(x, (start, start), weights, False, 1, 0.0, True, False, True)[0]


def _ctc(x: Tensor) -> Tensor:
    lengths = torch.full([len(x)], 64), torch.full([len(x)], 16)
    return F.ctc_loss(x.log_softmax(2).transpose(0, 1), 1 + _bins(x[:, 0, :16]), *lengths, reduction="none")


TABLE = {
    "linear": KernelSpec(F.linear, (1024,), [(256, 1024), (256,)]),
    "linear on sequences": KernelSpec(F.linear, (32, 128), [(128, 128)]),
    "linear in bfloat16": KernelSpec(lambda x, w: F.linear(x.bfloat16(), w.bfloat16()), (1024,), [(256, 1024)]),
    "bmm": KernelSpec(lambda x: x @ x.mT, (16, 512)),
    "conv1d": KernelSpec(F.conv1d, (16, 64), [(16, 16, 5)]),
    "conv2d": KernelSpec(F.conv2d, (16, 16, 16), [(32, 16, 3, 3), (32,)]),
    "depthwise conv2d": KernelSpec(lambda x, w: F.conv2d(x, w, groups=16), (16, 16, 16), [(16, 1, 3, 3)]),
    "conv_transpose2d": KernelSpec(F.conv_transpose2d, (16, 8, 8), [(16, 16, 3, 3)]),
    "attention": KernelSpec(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (1, 160, 32)),
    "LSTM": KernelSpec(_lstm, (8, 64), [(256, 64), (256, 64)]),
    "layer_norm": KernelSpec(lambda x, w, b: F.layer_norm(x, [256], w, b), (16, 256), [(256,), (256,)]),
    "group_norm": KernelSpec(lambda x, w: F.group_norm(x, 4, w), (16, 16, 16), [(16,)]),
    "batch_norm": KernelSpec(lambda x, w: F.batch_norm(x, None, None, w, training=True), (2048,), [(2048,)], False),
    "softmax": KernelSpec(lambda x: x.softmax(1), (4099,)),
    "gelu": KernelSpec(F.gelu, (4099,)),
    "silu": KernelSpec(F.silu, (4099,)),
    "cross_entropy": KernelSpec(lambda x: F.cross_entropy(x, _bins(x[:, 0])), (16, 256), by_sample=False),
    "ctc_loss": KernelSpec(_ctc, (64, 20)),
    "sum of a tensor": KernelSpec(lambda x: x.sum(), (4099,), by_sample=False),
    "sum of each sample": KernelSpec(lambda x: x.sum(1), (40_000,)),
    "norm of a tensor": KernelSpec(lambda x: x.norm(), (4099,), by_sample=False),
    "cumsum": KernelSpec(lambda x: x.cumsum(1), (4099,)),
    "embedding": KernelSpec(lambda x, w: F.embedding(_bins(x), w), (128,), [(16, 32)]),
    "indexing": KernelSpec(lambda x, w: w[_bins(x)], (128,), [(16, 32)]),
    "index_select": KernelSpec(lambda x: x.index_select(1, _bins(x[0])), (4099,)),
    "gather": KernelSpec(lambda x: x.gather(1, _bins(x)), (4099,)),
    "index_add": KernelSpec(lambda x: x.new_zeros(len(x), 16).index_add(1, _bins(x[0]), x), (4099,)),
    "scatter_add": KernelSpec(lambda x: x.new_zeros(len(x), 16).scatter_add(1, _bins(x), x), (4099,)),
    "index_put with accumulate": KernelSpec(
        lambda x: x.new_zeros(16).index_put((_bins(x),), x, accumulate=True), (4099,), by_sample=False
    ),
    "interpolate": KernelSpec(lambda x: F.interpolate(x, scale_factor=2.5, mode="bilinear"), (4, 16, 16)),
    "grid_sample": KernelSpec(lambda x: F.grid_sample(x, x[:, :2].movedim(1, 3), align_corners=False), (4, 16, 16)),
    "max_pool2d": KernelSpec(lambda x: F.max_pool2d(x, 3, 1), (4, 16, 16)),
    "adaptive_avg_pool2d": KernelSpec(lambda x: F.adaptive_avg_pool2d(x, 7), (4, 16, 16)),
    "reflection padding": KernelSpec(lambda x: F.pad(x, [7] * 4, "reflect"), (4, 16, 16)),
}


class Change(NamedTuple):
    where: str  # "output" or "gradient"
    size: float  # the largest difference over the largest value


class KernelResult(NamedTuple):
    repeating: Change | None
    remedy: str  # what deterministic mode does about that
    batch: Change | None
    threads: Change | None


def thread_counts() -> list[int]:
    """What torchrun gives a rank, and what plain `python` does."""
    return sorted({1, 2, torch.get_num_threads()})


def judge(kernel: KernelSpec, device: torch.device) -> KernelResult:
    trial = _Trial(kernel, device)
    counts = thread_counts() if device.type == "cpu" else [1]
    remedy = ""
    with _threads(counts[-1]):
        if repeating := trial.repeat():
            remedy = _remedy(trial)
        # What differs from itself cannot show what else it depends on.
        steady = not repeating or repeating.where != "output"
        batch = trial.shrink() if kernel.by_sample and steady else None
    results = []
    for count in counts if len(counts) > 1 and not repeating else ():
        with _threads(count):
            results.append(trial.run())
    return KernelResult(repeating, remedy, batch, _change(results))


class _Trial:
    def __init__(self, kernel: KernelSpec, device: torch.device) -> None:
        self._function, generator = kernel.function, torch.Generator().manual_seed(0)
        batch = torch.randn(_BATCH, *kernel.sample, generator=generator)
        weights = [torch.randn(shape, generator=generator) / 16 for shape in kernel.weights]
        self._inputs = [each.to(device).requires_grad_() for each in (batch, *weights)]
        output = self._function(*self._inputs)
        self._upstream = torch.randn(output.shape, generator=generator).to(output)

    def run(self) -> list[Tensor]:
        """The output, and then the gradients."""
        output = self._function(*self._inputs)
        gradients = torch.autograd.grad((output * self._upstream).sum(), self._inputs, materialize_grads=True)
        return [output.detach(), *gradients]

    def repeat(self) -> Change | None:
        return _change([self.run() for _ in range(_REPEATS)])

    def shrink(self) -> Change | None:
        """Do the first samples give the same output without the others?"""
        batch, *weights = self._inputs
        whole = self._function(batch, *weights).detach()
        parts = [self._function(batch[:size].clone(), *weights).detach() for size in _SMALLER_BATCHES]
        return _change([[torch.cat([whole[:size] for size in _SMALLER_BATCHES])], [torch.cat(parts)]])


def _change(results: list[list[Tensor]]) -> Change | None:
    for index, (first, *others) in enumerate(zip(*results, strict=True)):
        bits = fingerprint(first)
        if differing := [other for other in others if fingerprint(other) != bits]:
            distance = max((other.float() - first.float()).abs().max().item() for other in differing)
            return Change("gradient" if index else "output", distance / (first.abs().max().item() or 1))
    return None


def _remedy(trial: _Trial) -> str:
    with _setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, "error"):
        try:
            return "also in deterministic mode" if trial.repeat() else "deterministic mode fixes it"
        except RuntimeError:
            return "deterministic mode raises an error for it"


def _threads(count: int) -> Any:
    return _setting(torch.get_num_threads, torch.set_num_threads, count)


@contextmanager
def _setting(read: Callable[[], Any], write: Callable[[Any], None], value: object) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)
