"""From each shard's backward to the global gradient in `.grad`.

A *key* names one sum. Parameter i has key i for the first gradient that it gets in a shard. Reentrant checkpointing
and a second `run.backward` give it more, after the first may have been merged or sent; those have key i + the number of
parameters, are summed in a tree of their own, and join the first at the very end.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress, groupby

import torch
from torch import Tensor, nn

from instep.exact import exchange
from instep.exact.control_channel import ControlChannel
from instep.exact.errors import ExactError, SharedError
from instep.exact.partials import Partials, copy_shared
from instep.exact.pool import Pool
from instep.exact.tree import Move, ReductionPlan

_HOST_ALIGNMENT = 64  # bytes, of torch's allocator; memory from numpy has less
_SMALL_BYTES = 16 << 10  # adding such a gradient takes less time than the call that asks for it
_MOST_KEPT = 31 << 20  # bytes; glibc does not adapt to a block of 32 MB or more


class Gradients:
    """Lasts as long as the run: the parameters' hooks, and the pools."""

    def __init__(self, model: nn.Module, device: torch.device, channel: ControlChannel) -> None:
        named = [
            (name, each) for name, each in model.named_parameters() if each.is_floating_point() or each.is_complex()
        ]
        self.names, self.parameters = [name for name, _ in named], [each for _, each in named]
        self.device, self.channel = device, channel
        self.collective = exchange.CollectiveSum(channel, device)
        self.pools: list[Pool] = []
        self._pooled: set[int] = set()  # their keys
        self._layouts: dict[int, Tensor] = {}
        self.receiver: Callable[[int, Tensor], None] | None = None  # None leaves a gradient where autograd put it
        self.plain_backward = False  # whether that has happened
        self.copies = False  # set once the script has kept a gradient, which the next shard loop must not overwrite
        self._expected = {index for index, each in enumerate(self.parameters) if each.requires_grad}
        self.small = {index for index, each in enumerate(self.parameters) if each.nbytes <= _SMALL_BYTES}
        if device.type == "cpu":
            _keep_freed_memory(sum(self.parameters[index].nbytes for index in self._expected))
        owner = weakref.ref(self)
        hooks = [_hook(each, partial(_arrive, owner, index)) for index, each in enumerate(self.parameters)]
        self.close = weakref.finalize(self, _remove, hooks)

    @property
    def flag_count(self) -> int:
        """One for each key, and a last one for a retired pool."""
        return 2 * len(self.parameters) + 1

    def reclaim(self) -> dict[nn.Parameter, Tensor]:
        """Free the pools for a shard loop. Returns what is left in `.grad`, which is added to, as in torch."""
        carried = {each: each.grad.clone() for each in self.parameters if each.grad is not None}
        for parameter, gradient in carried.items():
            parameter.grad = gradient
        for pool in self.pools:
            if not pool.is_returned():
                pool.give_up()
                self.copies = True
        return carried

    def make_room(self, keys: set[int], plan: ReductionPlan) -> None:
        """All ranks call this together. Pools come on first need, so frozen parameters cost nothing."""
        for index, pool in enumerate(self.pools):
            if not pool.fits(plan):
                self.pools[index] = Pool(pool.shapes, list(map(max, pool.slots, plan.slots)), self.device, self.channel)
        if new := (keys | self._expected) - self._pooled:
            self._pooled |= new
            # Last parameters first, which is roughly the order of backward.
            shapes = {key: self._shape(key) for key in sorted(new, key=lambda key: (key >= len(self.parameters), -key))}
            by_dtype = sorted(shapes.items(), key=lambda pair: str(pair[1].dtype))
            for _, members in groupby(by_dtype, lambda pair: pair[1].dtype):
                self.pools.append(Pool(dict(members), plan.slots, self.device, self.channel))

    def as_in_a_pool(self, key: int, total: Tensor) -> Tensor:
        """With a pool's strides and alignment, by which kernels choose their order of summing."""
        shape = self._shape(key)
        is_aligned = not (total.storage_offset() or total.data_ptr() % _HOST_ALIGNMENT)
        if is_aligned and total.stride() == shape.stride() and total.dtype is shape.dtype:
            return total
        return torch.empty_like(shape, device=self.device).copy_(total)

    def _shape(self, key: int) -> Tensor:
        if (shape := self._layouts.get(key)) is None:
            parameter = self.parameters[key % len(self.parameters)]
            shape = self._layouts[key] = _real(torch.empty_like(parameter.detach(), device="meta"))
        return shape


class GradientSum:
    """One shard loop's gradient."""

    def __init__(self, gradients: Gradients, plan: ReductionPlan) -> None:
        self._all, self._plan = gradients, plan
        self.carried = gradients.reclaim()
        self._pools = [pool for pool in gradients.pools if pool.fits(plan)]
        self._partials = Partials(plan, gradients.channel.rank, self._pools)
        self._first: set[int] = set()
        self._later: dict[int, Tensor] = {}
        self._small: dict[int, Tensor] = {}  # of the backward pass under way, which are added together after it
        self._queue: list[tuple[Pool, int]] = []  # buckets yet to start while backward runs, the next one last
        self._started: list[Pool] = []

    def begin(self, move: Move) -> None:
        self._partials.begin(move)
        self._first = set()

    def receive(self, index: int, gradient: Tensor) -> None:
        if index in self._first:
            self._later[index] = self._later[index] + gradient if index in self._later else gradient
            return
        self._first.add(index)
        if index in self._all.small and not self._queue:
            self._small[index] = gradient
            return
        self._partials.add(index, gradient)
        while self._queue and self._queue[-1][0].members[self._queue[-1][1]] <= self._first:
            self._all.collective.start(*self._queue.pop(), self._plan)

    def own(self) -> None:
        """After a backward pass: keep nothing that the next one could overwrite."""
        if self._small:
            self._partials.add_all(self._small)
            self._small = {}
        self._partials.own()
        copy_shared(self._later, self._later)

    def end(self) -> None:
        while self._later:
            index, gradient = self._later.popitem()
            self._partials.add(index + len(self._all.parameters), gradient)
        self._partials.end()

    def overlap(self) -> None:
        """Before the last shard: from now on buckets start as they fill, in one order on all ranks."""
        self._started = [pool for pool in self._pools if not pool.everyone]
        self._queue = [(pool, bucket) for pool in self._started for bucket in range(len(pool.buckets))][::-1]
        for pool in self._started:
            self._partials.settle(pool, slice(-1))

    def flush(self) -> None:
        """Start the buckets that `overlap` promised to the other ranks, whether or not the shard succeeded."""
        while self._queue:
            self._all.collective.start(*self._queue.pop(), self._plan)
        if self._started:
            self._all.collective.finish()

    def seal(self) -> bytearray:
        """After the last shard: make the pools ready for other ranks to read, and flag the keys that were used."""
        for pool in self._pools:
            self._partials.settle(pool, slice(-1, None) if pool in self._started else slice(None))
        self.flush()
        flags = bytearray(self._all.flag_count)
        flags[-1] = any(pool.retired for pool in self._all.pools)
        for key in self._partials.used():
            flags[key] = 1
        return flags

    def finish(self, used: bytes, scale: float | Tensor) -> None:
        """All ranks call this together, with the flags of all. A parameter that no shard reached keeps its `.grad`."""
        scales = isinstance(scale, Tensor) or scale != 1
        if self._all.channel.size == 1:  # nothing is sent, so the tensors that autograd made will do
            totals = {key: self._all.as_in_a_pool(key, each) for key, each in self._partials.take().items()}
            for total in totals.values() if scales else ():
                torch.atleast_1d(total).mul_(scale) if isinstance(scale, Tensor) else total.mul_(scale)
            self._publish(totals)
            return
        keys = set(compress(range(len(used) - 1), used))
        for pool in self._all.pools if used[-1] else ():
            pool.retired = pool.everyone is not None
        self._all.make_room(keys, self._plan)
        pools = [pool for pool in self._all.pools if not keys.isdisjoint(pool.shapes)]
        self._exchange([pool for pool in pools if pool not in self._started], keys, scale)
        for pool in pools:
            if not pool.everyone and scales:
                pool.flats[0].mul_(scale)
        self._publish({key: total for pool in pools for key, total in pool.lend(keys).items()})

    def _exchange(self, pools: list[Pool], keys: set[int], scale: float | Tensor) -> None:
        channel, collective = self._all.channel, self._all.collective
        if new := [pool for pool in pools if pool not in self._pools]:
            for pool in new:
                self._partials.settle(pool)
            channel.barrier()
        for pool in pools:
            for bucket, members in enumerate(pool.members):
                if keys.isdisjoint(members):
                    continue
                if pool.everyone:
                    exchange.sum_in_memory(pool, bucket, self._plan, channel.rank, float(scale))
                else:
                    collective.start(pool, bucket, self._plan)
        collective.finish()
        channel.barrier()

    def _publish(self, totals: dict[int, Tensor]) -> None:
        parameters = self._all.parameters
        for key in [key for key in totals if key >= len(parameters)]:
            totals[key - len(parameters)].add_(totals.pop(key))
        for index, total in totals.items():
            parameter = parameters[index]
            if self._all.copies:
                total = total.clone()
            if parameter.is_complex():
                total = torch.view_as_complex(total)
            if self.carried and parameter in self.carried:
                total.add_(self.carried[parameter])
            try:
                parameter.grad = total
            except RuntimeError as error:
                raise SharedError(
                    f"`{self._all.names[index]}` changed its device, dtype or shape after Exact took the model: move "
                    "and convert the model before, or pass Exact(device=...)"
                ) from error


def _arrive(owner: "weakref.ref[Gradients]", index: int, parameter: Tensor) -> None:
    gradients, gradient = owner(), parameter.grad
    if gradients is None or gradient is None:
        return
    if gradients.receiver is None:
        gradients.plain_backward = True
        return
    parameter.grad = None
    if gradient.is_sparse:
        raise ExactError(
            f"`{gradients.names[index]}` has a sparse gradient, which has no fixed order: use sparse=False"
        )
    gradients.receiver(index, _real(gradient) if gradient.dtype.is_complex else gradient)


def _keep_freed_memory(gradient_bytes: int) -> None:
    """Partial sums are freed in each step, and glibc would return their pages to the system, to fault on them again.

    It keeps twice the size of the largest block that was freed. This one is never written, so it takes no memory.
    Larger gradients would not fit in what it keeps, and would only fragment the heap.
    """
    if gradient_bytes <= _MOST_KEPT:
        torch.empty(min(8 * gradient_bytes, _MOST_KEPT), dtype=torch.uint8, device="cpu")


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> torch.utils.hooks.RemovableHandle:
    """Frozen parameters too, since they may be unfrozen."""
    trainable = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    return handle


def _remove(hooks: Iterable[torch.utils.hooks.RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
