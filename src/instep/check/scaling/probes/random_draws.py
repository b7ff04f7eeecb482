"""Replays random draws. Dropout keeps every element instead, as its masks do not join where batches are padded."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from instep.check.probes import draws, position
from instep.check.scaling import events
from instep.check.scaling.probes import joining, sites
from instep.check.scaling.probes.batches import LoaderReplay, scope
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.gradients import GradientProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.check.scaling.probes.recorded_values import MOST_ELEMENTS, PickledValue, same
from instep.instrument import dropout, hooks, steps
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of, fill
from instep.report.places import Place
from instep.torch_compat import modes

_MOST_DRAWS = 4096  # from one line, for one batch
_MOST_BATCH_DRAWS = 8  # from one line, for one backward pass; a line with more draws for single samples
_PERMUTATIONS = {"randperm", "permutation", "permuted", "shuffle"}
_NORMAL = {"randn", "randn_like", "normal", "normal_", "standard_normal"}
_UNRECORDED = {"shuffle", "rrelu_with_noise", "bytes", "randbytes"}  # their result is not what they return
_OWN = object()  # this process keeps what it drew


class _BernoulliCall(threading.local):
    is_running = False  # the script itself called for a Bernoulli draw, so that is no dropout


class _MutedCallers(set):
    """Takes no caller whose draws must be replayed."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._is_wanted = is_wanted

    def add(self, caller: Any) -> None:
        if not self._is_wanted():
            super().add(caller)


class DrawReplay(ScalingProbe):
    def __init__(
        self, context: ProbeContext, models: ModelLabels, gradients: GradientProbe, batches: LoaderReplay
    ) -> None:
        super().__init__(context)
        self._models, self._gradients, self._batches = models, gradients, batches
        self._bernoulli = _BernoulliCall()
        self._counts: Counter[tuple[str, int]] = Counter()
        self._per_sample: dict[str, tuple[int, str, str, Place | None]] = {}  # by key: values left, site, name, place
        self._first_value, self._recurs = cache(self._find_first_value), cache(self._find_recurs)

    def install(self) -> None:
        self.keep(draws.intercept(self._draw))
        self.replace(draws, "muted", _MutedCallers(self._is_wanted))
        self._gradients.before_writing.append(self._check_per_sample)
        for owner, name in ((torch, "bernoulli"), (torch.Tensor, "bernoulli"), (torch.Tensor, "bernoulli_")):
            self.keep(hooks.on_call(owner, name, self._calling_bernoulli))
        self.include(dropout.NoFusedDropout())

    def _calling_bernoulli(self, /, *args: Any, **kwargs: Any) -> hooks.After:
        self._bernoulli.is_running = True
        return lambda result: setattr(self._bernoulli, "is_running", False)

    def _is_wanted(self) -> bool:
        if position.is_loading():
            return position.thread.collating
        return self._batches.has_begun if self.config.batch_source == "loader" else self._models.has_optimizer

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        may_be_dropout = not self._bernoulli.is_running and (position.thread.collating or not position.is_loading())
        if call.library == "torch" and may_be_dropout:
            kept = dropout.without_mask(call.name, call.args)
            if kept is not None:
                return kept
        result = proceed()
        if not self._is_wanted() or sites.caller().f_globals.get("__name__") == "torch.nn.init":
            return result
        if not (frames := self.context.sites.user_frames()) and not position.thread.collating:
            return result
        if (site := sites.name(call.name, frames)) in self.config.redrawn:
            return proceed()
        replacement = self._exchange(site, call.name, result)
        return result if replacement is None else replacement[0]

    @shielded
    def _exchange(self, site: str, name: str, result: Any) -> tuple[Any] | None:
        is_tensor, batch, replica = isinstance(result, torch.Tensor), position.thread.fetching, self._models.replica()
        key = f"{scope(batch) if batch else _step_scope(self._gradients.current.backwards)} {site}"
        count = self._counts[key, replica]
        self._counts[key, replica] += 1
        if name in _UNRECORDED or count >= _MOST_DRAWS or (is_tensor and result.numel() > MOST_ELEMENTS):
            self._note_unjoinable(site, name, position.place())
            return None
        if is_tensor and type(result) is not torch.Tensor:
            return None
        own = array_of(result) if is_tensor else result
        if self.config.role == "record":
            batches = 0 if batch else len(self._gradients.current.batches)
            self.context.writer.store(key, own, replica, batches=batches)
            return None
        if self.config.reference:
            value = self._for_one_process(site, name, key, count, own)
        else:
            series = [each.get(replica, []) for each in self._drawn_at(site)]
            value = series[0][count].read() if series and count < len(series[0]) else _OWN
            value = value if joining.shape_of(value) == joining.shape_of(own) else _OWN
        if site in self.config.constant_draws and isinstance(own, np.ndarray):
            value = np.full_like(own if value is _OWN else value, self._first_value(site))
        if value is _OWN:
            return None
        if is_tensor:
            with modes.without_modes():
                fill(result if result.shape == value.shape else result.resize_(value.shape), value)
        return (result if is_tensor else value,)

    def _find_first_value(self, site: str) -> Any:
        keys = (key for key in sorted(self.recorded.keys(0)) if key.endswith(site))
        entries = (entry for key in keys for each in self.recorded.entries(0, key).values() for entry in each)
        return next((value for entry in entries for value in np.ravel(entry.read())), 0)

    def _drawn_at(self, site: str) -> list[dict[int, list[PickledValue]]]:
        """What each rank whose data this process now takes drew here, by replica."""
        if key := position.thread.fetching:
            scopes = [(rank, scope(theirs)) for rank, theirs in self._batches.sources(key)]
        else:
            backwards = self._gradients.current.backwards
            when = _step_scope(backwards // self.config.micro_batches)
            scopes = [(rank, when) for rank in self.context.ranks_of(backwards)]
        return [found for rank, when in scopes if (found := self.recorded.entries(rank, f"{when} {site}"))]

    def _for_one_process(self, site: str, name: str, key: str, count: int, own: Any) -> Any:
        series = [each for by_replica in self._drawn_at(site) for each in by_replica.values()]
        if not series:
            return _OWN
        shape, place, once = joining.shape_of(own), position.place(), self.journal.once
        parts, calls = [each[count].read() for each in series if count < len(each)], len(series[0])
        queue = self._in_order_of_samples(series)
        value = queue[count % len(queue)].read()
        if len(parts) == len(series) > 1 and name not in _PERMUTATIONS:
            joined = events.JoinedDraw(site, place, name in _NORMAL)
            axis = joining.batch_axis(shape, parts)
            is_for_one_sample = joining.shape_of(value) == shape != joining.shape_of(parts[0])  # the sizes may add up
            if axis is not None and not is_for_one_sample:
                once(joined)
                if joining.is_ragged(parts, axis):
                    once(
                        events.AssumedJoin(place, "this noise was concatenated as if batches were padded at their ends")
                    )
                return self.context.join(parts, axis, own)
            if all(joining.shape_of(part) == shape for part in parts) and self._is_fixed_batch(site, shape, calls):
                once(joined)
                once(events.AssumedJoin(place, "this random call was assumed to generate one value for each sample"))
                self.context.note_sizes(events.BatchSizes(shape[0], shape[0], shape[0] * len(parts), place))
                return self.context.join(parts, 0)
        # One value for a whole batch, which all ranks must share; or one call for each sample.
        if joining.shape_of(value) != shape:
            self._note_unjoinable(site, name, place)
            return _OWN
        is_shared = {len(each) for each in series} == {calls} and all(same(parts[0], each) for each in parts)
        if key in self._per_sample or not is_shared or count >= calls:
            self._per_sample[key] = len(queue) - count - 1, site, name, place
        return value

    def _in_order_of_samples(self, series: list[list[PickledValue]]) -> list[PickledValue]:
        """Rank after rank, for each batch in turn: a prefetcher augments two before the first step."""
        queue = [entry for each in series for entry in each]
        return sorted(queue, key=lambda entry: entry.batches) if self._batches.is_read_by_all_ranks else queue

    def _is_fixed_batch(self, site: str, shape: tuple[int, ...], calls: int) -> bool:
        """Whether the script asks for a rank's batch size here, whatever batch it has."""
        if not shape or shape[0] < 2 or position.thread.fetching or not self._recurs(site) or calls > _MOST_BATCH_DRAWS:
            return False
        if sizes := self.context.batch_sizes:
            return shape[0] == sizes.own == sizes.rank
        return self.config.batch_source == "rows" and shape[0] in self.recorded.batch_sizes

    def _find_recurs(self, site: str) -> bool:
        return sum(key.endswith(site) for key in self.recorded.keys(0)) > 1

    def _check_per_sample(self) -> None:
        for left, site, name, place in self._per_sample.values():
            if left:
                self._note_unjoinable(site, name, place)
            else:
                what = "these random values were assigned to the samples in the order of the ranks"
                self.journal.once(events.AssumedJoin(place, what, is_per_sample=True))
        self._per_sample.clear()

    def _note_unjoinable(self, site: str, name: str, place: Place | None) -> None:
        if self.config.reference:
            how = (
                "orders each rank's own batch" if name in _PERMUTATIONS else "is drawn once for each rank's whole batch"
            )
            what = f"a random value {how}, and one process has no equivalent of that"
            self.journal.once(events.Unjoinable(site, place, what))


def _step_scope(backwards: int) -> str:
    return f"step {steps.finished} {backwards}"
