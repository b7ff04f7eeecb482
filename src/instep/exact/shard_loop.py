"""One loop over a step's shards, from the first reseeding to the global gradient."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.exact import data_check, tree
from instep.exact.carried_state import Watch
from instep.exact.errors import ExactError, describe
from instep.exact.gradients import GradientSum
from instep.exact.loading import LoadRequest
from instep.exact.replica import DATA_BYTES, LOSS_COLUMNS, WRITES_BYTES, Replica
from instep.exact.step import Step
from instep.exact.verify import ShardVerifier
from instep.torch_compat import training as internals


class ShardLoop:
    def __init__(self, engine: Replica, step: Step) -> None:
        self._engine, self._step, self._channel = engine, step, engine.channel
        self._number = engine.step if step._number is None else step._number
        self._plan = tree.plan(len(step._label.sizes), self._channel.hosts)
        self._moves = self._plan.moves[self._channel.rank]
        self._sum = GradientSum(engine.gradients, self._plan)
        self._on_host = engine.device.type == "cpu"
        self._rows = self._zeros(*engine.table_shape)
        self._verifier = (
            ShardVerifier(engine.gradients.names) if engine.verify_next or engine.carried_state.differing else None
        )
        self._watch: Watch | None = None
        self._receive: Callable[[int, Tensor], None] = self._sum.receive
        self._backwards = 0
        self.in_backward = False
        self.shard_token = object()  # another for each shard
        self.error: str | None = None  # of a `backward`, which the script's loop body raised and not this

    def shards(self) -> Iterator[Any]:
        """This rank's work. It ends with `finish`, or with `undo` if it or another rank's has failed."""
        engine, carried = self._engine, self._engine.carried_state
        self._compare_data()
        engine.monitor.begin(compare_values=engine.monitor.is_due() or self._verifier is not None)
        is_due = (engine.monitor.compares_values or carried.counters) and not (
            self._step._looked_at or engine.verify_next
        )
        watch = self._watch = carried.watch(sys._getframe()) if is_due and engine.is_deterministic else None
        engine.external_state.begin(engine.callers.modules, engine.monitor.compares_values)
        engine.ran_shards = True
        if not self._moves:
            self._overlap()
        for row, (move, batch) in enumerate(zip(self._moves, self._step._batches, strict=True)):
            self._sum.begin(move)
            if move is self._moves[-1]:
                self._overlap()
            self._row, self._receive = self._rows[row], self._sum.receive
            if self._verifier and row == 0:
                self._receive = self._verifier.observe(move.shard, batch, self._row, self._sum.receive)
            elif watch and row == 0:
                self._receive = watch.observe(batch, self._row, self._sum.receive)
            yield from self._shard(move.shard, batch)
            self._sum.end()
        self._used = self._sum.seal()
        if self._verifier:
            yield from self._recompute(self._verifier)
        elif watch and self._moves and watch.find_suspects():
            self._receive = watch.observe(watch.batch, self._spare_row(), None)
            yield from self._repeat(self._moves[0].shard, watch.batch)
            watch.require_same(self._moves[0].shard, self._number)
        engine.monitor.end()
        engine.external_state.end()

    def _shard(self, shard: int, batch: Any) -> Iterator[Any]:
        engine, step = self._engine, self._step
        engine.reseed("shard", self._number, step._shard_loops, shard)
        step.shard, engine.gradients.receiver, self.shard_token = shard, _refuse_plain_backward, object()
        yield batch
        step.shard, engine.gradients.receiver = None, None
        if self.error:
            raise ExactError(f"a shard went on after its backward pass had failed with {self.error}")
        if engine.statistics.width:
            row = self._row[LOSS_COLUMNS:]
            engine.statistics.read(torch.from_numpy(row) if self._on_host else row)
            engine.statistics.rewind()

    def _compare_data(self) -> None:
        step, comparison = self._step, self._engine.data_comparison
        if comparison.pending:
            comparison.compare_held(step._loader.name)
        if step._label.pieces and step._loader.name in comparison.differing:  # it was loaded before that was known
            step._label = step._loader.shards.load_apart(LoadRequest(step._label, [], compares="always"))[0]

    def _zeros(self, *shape: int) -> Any:
        """On the host an array, since a few numbers take several times as long in a tensor."""
        return np.zeros(shape) if self._on_host else torch.zeros(shape, dtype=torch.float64, device=self._engine.device)

    def _overlap(self) -> None:
        if self._engine.overlap and self._channel.size > 1:
            # A bucket that one rank never starts would hang the others' GPUs. Past this point all ranks start all.
            self._channel.synchronize(f"the last shard of {self._place()}")
            self._sum.overlap()

    def _recompute(self, verifier: ShardVerifier) -> Iterator[Any]:
        shard, batch = self._step.spare_shard, self._step.spare_batch()
        self._receive = verifier.observe(shard, batch, self._spare_row(), None)
        yield from self._repeat(shard, batch)

    def _spare_row(self) -> Any:
        self._row = self._zeros(self._engine.table_shape[1])
        return self._row

    def _repeat(self, shard: int, batch: Any) -> Iterator[Any]:
        self._step.verifying = True
        with self._watch.undone() if self._watch else nullcontext():
            yield from self._shard(shard, batch)
        self._step.verifying = False

    def backward(self, loss: Tensor, weight: float | Tensor | None, scaler: torch.amp.GradScaler | None) -> None:
        assert self._step.shard is not None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"run.backward takes the shard's mean loss as a tensor of one element, not {found}")
        weight = _weight(self._step._label.sizes[self._step.shard] if weight is None else weight)
        receive = self._receive
        if isinstance(weight, Tensor):
            # Reading it would make the host wait. The mean of nothing is NaN, so such a shard is masked out instead.
            receive = _masking(receive, weight == 0)
        elif not weight:
            return
        self._note(loss, weight)
        if torch.is_grad_enabled():
            scaled = loss if scaler is None else scaler.scale(loss)
            # Over the global batch's length, which is known already, gradients keep the size that half precision needs.
            part = weight / self._step.samples
            share = torch.empty_like(scaled).fill_(part) if isinstance(part, Tensor) else torch.full_like(scaled, part)
            with self._receiving(receive):
                scaled.backward(share)
            self._sum.own()
            self._backwards += 1

    @contextmanager
    def summing(self) -> Iterator[Callable[[Tensor], None]]:
        """Around a shard whose own code calls `backward()`. Those gradients are summed as they are.

        This gives a function to call once with the shard's loss.
        """
        assert self._step.shard is not None
        samples = self._step._label.sizes[self._step.shard]
        with self._receiving(self._receive):
            yield lambda loss: self._note(loss, samples)
        self._sum.own()

    def _note(self, loss: Tensor, weight: float | Tensor) -> None:
        if self._on_host:
            self._row[0] += loss.item() * float(weight) if weight else 0
            self._row[1] += float(weight)
            return
        total = loss.detach().reshape(()).double() * weight
        self._row[0].add_(total.masked_fill(weight == 0, 0) if isinstance(weight, Tensor) else total)
        self._row[1].add_(weight)

    @contextmanager
    def _receiving(self, receive: Callable[[int, Tensor], None]) -> Iterator[None]:
        gradients, carried = self._engine.gradients, self._sum.carried
        if carried and any(parameter.grad is not gradient for parameter, gradient in carried.items()):
            raise ExactError("zero_grad() was called inside the loop over a step's shards: call it before or after")
        for parameter in carried:
            parameter.grad = None
        gradients.receiver, self.in_backward = receive, True
        try:
            yield
        except Exception as error:
            self.error = describe(error)
            raise
        finally:
            gradients.receiver, self.in_backward = _refuse_plain_backward, False
            for parameter, gradient in carried.items():
                parameter.grad = gradient

    def finish(self) -> None:
        engine, step = self._engine, self._step
        rows = self._rows.tobytes() if self._on_host else b""
        writes = (engine.monitor.writes + engine.statistics.writes).to_bytes(WRITES_BYTES, signed=True)
        engine.monitor.writes = engine.statistics.writes = 0
        data = (step._loader.cursor.data.ljust(data_check.DIGITS) + step._label.content).encode().ljust(DATA_BYTES)
        payloads = self._channel.synchronize(self._place(), writes + data + self._used + rows)
        flags, start = WRITES_BYTES + DATA_BYTES, WRITES_BYTES + DATA_BYTES + len(self._used)
        for at in range(WRITES_BYTES, flags, data_check.DIGITS) if len({each[:flags] for each in payloads}) > 1 else ():
            digests = [each[at : at + data_check.DIGITS].strip() for each in payloads]
            data_check.require_equal(digests, f"[{step._loader.name}]")
        used = reduce(or_, map(int.from_bytes, {each[flags:start] for each in payloads})).to_bytes(len(self._used))
        table = self._table([each[start:] for each in payloads] if rows else None)
        uneven = not all(each.startswith(writes) for each in payloads)
        if self._channel.size > 1 and (engine.monitor.compares_values or uneven):
            engine.monitor.compare_replicas(self._channel, engine.statistics.starts())
        if self._verifier:
            cause = engine.carried_state.explanation() if engine.carried_state.differing else ""
            engine.verify_next, engine.carried_state.differing = False, []
            self._verifier.compare(self._channel, self._number, cause)
        elif self._channel.size > 1 and engine.monitor.compares_values:
            engine.carried_state.compare_ranks(self._channel, self._watch)
        self._watch = None  # it holds the script's frames
        loss, weight = table[:, :LOSS_COLUMNS].sum(0)
        step._totals = loss, weight
        self._sum.finish(used, self._scale(weight))
        if engine.statistics.width:
            engine.statistics.fold(torch.as_tensor(table[:, LOSS_COLUMNS:], device=engine.device))
        if not self._backwards:
            internals.let_scalers_start_late()
        engine.streams.reseed("after", self._number, step._shard_loops)
        engine.cursors.ahead = not step._shard_loops and engine.step > self._number + 1
        step._shard_loops += 1
        step._count()

    def undo(self) -> None:
        """Leave the model as the shard loop found it, and no other rank waiting for a bucket."""
        self._step.shard, self._step.verifying, self._engine.gradients.receiver = None, False, None
        self._engine.statistics.rewind()
        self._engine.external_state.release()
        self._sum.flush()

    def _place(self) -> str:
        step = self._step
        data = f"{step.samples} samples {step._label.digest}".rstrip()
        notes = ", verifying" * bool(self._verifier) + ", comparing weights" * self._engine.monitor.compares_values
        where = f"pass {step._shard_loops}, batch {step.position} of epoch {step.epoch}"
        return f"step {self._number} ({where}, {data}{notes}) of [{step._loader.name}]"

    def _table(self, payloads: list[bytes] | None) -> Any:
        """Every shard's row, in shard order: an array from the ranks' payloads, or else a tensor on the device."""
        counts = [(rank, len(self._plan.moves[rank])) for rank in self._plan.order]
        if payloads is not None:
            columns = self._engine.table_shape[1]
            rows = bytearray().join(payloads[rank][: 8 * columns * count] for rank, count in counts)
            return np.frombuffer(rows).reshape(-1, columns)
        everyone = self._rows[None]
        if self._channel.size > 1:
            everyone = self._rows.new_empty(self._channel.size, *self._rows.shape)
            internals.all_gather(everyone.view(-1), self._rows.view(-1), self._channel.device_group)
        return torch.cat([everyone[rank, :count] for rank, count in counts if count])

    def _scale(self, weight: float | Tensor) -> float | Tensor:
        if not isinstance(weight, Tensor):
            return self._step.samples / (float(weight) or math.inf)
        # With a dimension, so that half-precision gradients are multiplied by it unrounded.
        return torch.where(weight > 0, self._step.samples / weight, 0).to(self._engine.loss_dtype).view(1)


def _weight(weight: Any) -> float | Tensor:
    if isinstance(weight, Tensor) and weight.device.type != "cpu":
        return weight.detach().reshape(()).double()
    number = float(weight)
    if not 0 <= number < math.inf:
        raise ValueError(
            f"weight is the number of samples or tokens that the loss is averaged over, so it cannot be {number}"
        )
    return number


def _masking(receive: Callable[[int, Tensor], None], empty: Tensor) -> Callable[[int, Tensor], None]:
    return lambda index, gradient: receive(index, gradient.masked_fill_(empty, -0.0))


def _refuse_plain_backward(index: int, gradient: Tensor) -> None:
    raise ExactError(
        "loss.backward() inside a shard would leave out the shard's weight: call run.backward(loss, weight=...). For "
        "gradients of inputs, use torch.autograd.grad"
    )
