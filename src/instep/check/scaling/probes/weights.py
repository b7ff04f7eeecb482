"""Records parameters and buffers at each step, and puts them back in a replay.

Each step is then compared from the same weights, and one step's rounding never reaches the next.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64

from instep.check.probes import position
from instep.check.scaling import events as scaling_events
from instep.check.scaling.probes import journal, models, tape
from instep.instrument import steps
from instep.instrument.tensors import array_of, fill
from instep.torch_compat import observing, sharding

Named = Iterable[tuple[str, torch.Tensor, bool]]

_done: set[tuple[int, str]] = set()
_stored: set[int] = set()


def install() -> None:
    position.listen(forward=_forward)
    steps.listen(after=_stepped)


@journal.guarded
def _forward(module: nn.Module, args: Any, kwargs: Any) -> None:
    mode = "training" if torch.is_grad_enabled() else "no_grad"
    if found := models.root_of(module):
        label, root = found
        _sync(steps.finished, f"{mode} {label}", models.tensors_of(root, label), required=mode == "training")
    if not steps.finished and models.begun and mode == "training":
        held = (each for optimizer in list(models.optimizers) for each in models.parameters_of(optimizer))
        _sync(0, "loose", ((name, tensor, False) for name, tensor in held if name.startswith("optimizer#")))


@journal.guarded
def _stepped(optimizer: torch.optim.Optimizer) -> None:
    """A parameter may be used before any module runs."""
    if steps.finished + 1 < journal.orders.steps:
        _sync(steps.finished + 1, "stepped", ((*each, False) for each in models.parameters_of(optimizer)))


def _sync(step: int, moment: str, named: Named, required: bool = False) -> None:
    if (step, moment) in _done:
        return
    _done.add((step, moment))
    plain = [(name, tensor, sharding.shard_of(tensor), trained) for name, tensor, trained in named]
    plain = [each for each in plain if _is_readable(each[2].local)]
    # A parameter that no optimizer holds may be a rank's own, as a moving average made before DDP's broadcast is.
    held = {id(each) for optimizer in list(models.optimizers) for _, each in models.parameters_of(optimizer)}
    if journal.orders.role == "record":
        pieces = [
            _record(name, shard, trained and tensor.requires_grad and id(tensor) in held)
            for name, tensor, shard, trained in plain
        ]
        return journal.write(scaling_events.Weights(step, moment, pieces))
    for name, tensor, shard, trained in plain:
        array = _recorded(step, moment, name, tuple(tensor.shape))
        if array is not None and array.shape == tuple(shard.local.shape):
            fill(shard.local, array)
        elif trained and required and (journal.orders.reference or id(tensor) in held):
            journal.once(
                scaling_events.Failed(f"the script builds another model for one process: `{name}` is not the same")
            )
            return


def _is_readable(tensor: torch.Tensor) -> bool:
    if observing.is_wrapper(type(tensor)) or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return False
    return not tensor.is_inference() and (not tensor.numel() or tensor.untyped_storage().nbytes() > 0)


def _record(name: str, shard: sharding.Shard, trained: bool) -> scaling_events.Piece:
    array = array_of(shard.local)
    hasher = xxh3_64(repr(array.shape).encode())
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    digest = hasher.intdigest()
    # Replicas are equal, or no step is compared, so the first rank keeps them for all.
    is_replica = position.rank() and shard.start is None and isinstance(shard.local, nn.Parameter)
    if digest not in _stored and not is_replica:
        _stored.add(digest)
        tape.store(f"weights {digest}", array, counted=False)
    return scaling_events.Piece(name, digest, shard.start, trained)


@cache
def _pieces(rank: int) -> dict[tuple[int, str], dict[str, scaling_events.Piece]]:
    events = tape.recording.of(scaling_events.Weights, rank)
    return {(each.step, each.moment): {piece.name: piece for piece in each.pieces} for each in events}


def _recorded(step: int, moment: str, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    def read(rank: int) -> tuple[scaling_events.Piece | None, np.ndarray | None]:
        piece = _pieces(rank).get((step, moment), {}).get(name)
        entry = piece and (tape.first(rank, f"weights {piece.digest}") or tape.first(0, f"weights {piece.digest}"))
        return piece, entry.read() if entry else None

    piece, array = read(0 if journal.orders.reference else position.rank())
    if not journal.orders.reference or piece is None or piece.start is None or array is None:
        return array
    whole = np.zeros(shape, array.dtype)
    for piece, array in map(read, range(tape.recording.world)):
        if piece is None or piece.start is None or array is None:
            return None
        whole[sharding.window(piece.start, array.shape)] = array
    return whole
