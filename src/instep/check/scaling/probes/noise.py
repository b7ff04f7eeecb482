"""Random draws. Dropout is neutralised, as its masks do not join where batches are padded; the rest is replayed."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from instep.check.probes import draws, position
from instep.check.scaling import events
from instep.check.scaling.probes import batches, gradients, joining, journal, models, sites, tape
from instep.instrument import dropout, steps
from instep.instrument.tensors import array_of, fill
from instep.report.places import Place
from instep.torch_compat import modes, patch

_MOST_DRAWS = 4096  # from one line, for one batch
_MOST_ELEMENTS = 1 << 25
_ORDERS = {"randperm", "permutation", "permuted", "shuffle"}
_NORMAL = {"randn", "randn_like", "normal", "normal_", "standard_normal"}
_UNRECORDED = {"shuffle", "rrelu_with_noise", "bytes", "randbytes"}  # their result is not what they return
_OWN = object()  # this process keeps what it drew


class _Thread(threading.local):
    asked = False  # the script itself called for a Bernoulli draw


class _NeverMuted(set):
    def add(self, caller: Any) -> None:
        if not _is_wanted():
            super().add(caller)


_thread = _Thread()
_counts: Counter[tuple[str, int]] = Counter()
_dealt: dict[str, tuple[int, str, str, Place | None]] = {}  # by key: how many values are left, site, name and place


def install() -> None:
    draws.intercept(_draw)
    draws.muted = _NeverMuted()
    gradients.on_written.append(_check_dealt)
    for owner, name in ((torch, "bernoulli"), (torch.Tensor, "bernoulli"), (torch.Tensor, "bernoulli_")):
        patch.wrap(owner, name, _asked_for)
    dropout.NoFusedDropout().install()


def _asked_for(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _thread.asked = True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.asked = False


def _is_wanted() -> bool:
    if position.is_loading():
        return position.thread.collating
    return batches.begun if journal.orders.seam == "loader" else models.begun


def _draw(call: draws.Call, proceed: Callable[[], Any]) -> Any:
    if call.library == "torch" and not _thread.asked and (position.thread.collating or not position.is_loading()):
        kept = dropout.without_mask(call.name, call.args)
        if kept is not None:
            return kept
    result = proceed()
    if not _is_wanted() or sites.caller().f_globals.get("__name__") == "torch.nn.init":
        return result
    if not (frames := sites.user_frames()) and not position.thread.collating:
        return result
    if (site := sites.name(call.name, frames)) in journal.orders.redrawn:
        return proceed()
    replacement = _exchange(site, call.name, result)
    return result if replacement is None else replacement[0]


@journal.guarded
def _exchange(site: str, name: str, result: Any) -> tuple[Any] | None:
    is_tensor = isinstance(result, torch.Tensor)
    key = position.thread.fetching
    scope = batches.scope(key) if key else f"step {steps.finished} {gradients.current.backwards}"
    count = _counts[f"{scope} {site}", models.replica()]
    _counts[f"{scope} {site}", models.replica()] += 1
    if name in _UNRECORDED or count >= _MOST_DRAWS or (is_tensor and result.numel() > _MOST_ELEMENTS):
        _loosen(site, name, position.place())
        return None
    if is_tensor and type(result) is not torch.Tensor:
        return None
    own = array_of(result) if is_tensor else result
    if journal.orders.role == "record":
        tape.store(f"{scope} {site}", own, models.replica())
        return None
    if journal.orders.reference:
        value = _for_one_process(site, name, f"{scope} {site}", count, own)
    else:
        lanes = [each.get(models.replica(), []) for each in _recorded(site)]
        value = lanes[0][count].read() if lanes and count < len(lanes[0]) else _OWN
        value = value if joining.shape_of(value) == joining.shape_of(own) else _OWN
    if site in journal.orders.flattened and isinstance(own, np.ndarray):
        value = np.full_like(own if value is _OWN else value, _first_value(site))
    if value is _OWN:
        return None
    if is_tensor:
        with modes.without_modes():
            fill(result if result.shape == value.shape else result.resize_(value.shape), value)
    return (result if is_tensor else value,)


@cache
def _first_value(site: str) -> Any:
    lanes = (lane for key in sorted(tape.keys(0)) if key.endswith(site) for lane in tape.entries(0, key).values())
    return next((value for lane in lanes for entry in lane for value in np.ravel(entry.read())), 0)


def _recorded(site: str) -> list[dict[int, list[tape.Entry]]]:
    """What each rank that this process now plays drew here, by replica."""
    if key := position.thread.fetching:
        scopes = [(rank, batches.scope(theirs)) for rank, theirs in batches.sources(key)]
    else:
        turn = gradients.current.backwards
        scopes = [
            (rank, f"step {steps.finished} {turn // journal.orders.turns}") for rank in batches.ranks_of_turn(turn)
        ]
    return [found for rank, scope in scopes if (found := tape.entries(rank, f"{scope} {site}"))]


def _for_one_process(site: str, name: str, key: str, count: int, own: Any) -> Any:
    lanes = [lane for each in _recorded(site) for lane in each.values()]
    if not lanes:
        return _OWN
    shape, place = joining.shape_of(own), position.place()
    parts = [lane[count].read() for lane in lanes if count < len(lane)]
    if len(parts) == len(lanes) > 1 and name not in _ORDERS:
        joined = events.Noise(site, place, name in _NORMAL)
        if (axis := joining.batch_axis(shape, parts)) is not None:
            journal.once(joined)
            if joining.is_ragged(parts, axis):
                journal.once(events.Assumed(place, "this noise was joined as if batches were padded at their ends"))
            return joining.join(parts, axis, own)
        if all(joining.shape_of(part) == shape for part in parts) and _is_fixed_batch(site, shape, len(lanes[0])):
            journal.once(joined)
            journal.once(events.Assumed(place, "this draw was taken to be one for each sample of a batch"))
            batches.note_sizes(events.Sizes(shape[0], shape[0], shape[0] * len(parts)))
            return joining.join(parts, 0)
    # One value for a whole batch, which all ranks must share; or one call for each sample, which are dealt in turn.
    queue = [entry for lane in lanes for entry in lane]
    value = queue[count % len(queue)].read()
    if joining.shape_of(value) != shape:
        _loosen(site, name, place)
        return _OWN
    is_shared = {len(lane) for lane in lanes} == {len(lanes[0])} and all(tape.same(parts[0], each) for each in parts)
    if key in _dealt or not is_shared or count >= len(lanes[0]):
        _dealt[key] = len(queue) - count - 1, site, name, place
    return value


def _is_fixed_batch(site: str, shape: tuple[int, ...], calls: int) -> bool:
    """Whether the script asks for a rank's batch size here, whatever batch it has."""
    if not shape or shape[0] < 2 or position.thread.fetching or not _recurs(site) or calls > 8:
        return False
    if sizes := batches.sizes:
        return shape[0] == sizes.own == sizes.rank
    return journal.orders.seam == "rows" and shape[0] in tape.batch_sizes()


@cache
def _recurs(site: str) -> bool:
    return sum(key.endswith(site) for key in tape.keys(0)) > 1


def _check_dealt() -> None:
    for left, site, name, place in _dealt.values():
        if left:
            _loosen(site, name, place)
        else:
            journal.once(events.Assumed(place, "these draws were dealt to the samples in the order of the ranks"))
    _dealt.clear()


def _loosen(site: str, name: str, place: Place | None) -> None:
    if journal.orders.reference:
        what = "orders each rank's own batch" if name in _ORDERS else "is drawn once for each rank's whole batch"
        journal.once(events.Loose(site, place, f"a random value {what}, and one process has no equivalent of that"))
