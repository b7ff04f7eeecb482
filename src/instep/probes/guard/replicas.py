"""Digests a few slices of the replicated parameters around each optimizer step.

Ranks are compared on their weights before a step, when every scheme that synchronises them has had its turn. The
gradients and the weights after the step only serve to tell at which stage they parted.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from instep.probes import steps, usercode
from instep.probes.digest import Batch, digest
from instep.probes.guard import collectives, journal, owners, seams
from instep.records import trace
from instep.records.trace import Cohort, Sample
from instep.torch_internals import c10d, ddp

_THOROUGH_STEPS = 3  # most faults show at once, so the first steps look at every parameter
_THOROUGH_ELEMENTS = 1 << 16
_CPU_BUDGET = 16, 1 << 12  # tensors a step, and elements of each
_DEVICE_BUDGET = 1, 1 << 20
_HYPERPARAMETERS = "lr", "weight_decay", "momentum", "eps"
_MOST_GROUPS = 64
_MOST_COHORTS = 256

Digests = list[int | torch.Tensor]


@dataclass
class _Watched:
    key: int
    places: list[tuple[int, int]]  # of its parameters in the optimizer's groups
    wrapper: owners.Wrapper | None
    largest: int
    taken: int = 0
    forwards: int = 0  # the wrapper's count at the last step
    position: tuple[int, int] = (-1, 0)
    # The step that is under way.
    sample: Sample | None = None
    slices: list[tuple[torch.Tensor, int, int]] = field(default_factory=list)
    before: Digests = field(default_factory=list)


_plans: "weakref.WeakKeyDictionary[Optimizer, tuple[int, list[_Watched]]]" = weakref.WeakKeyDictionary()
_logged: set[int] = set()
_on_the_way: deque[tuple[Sample, Batch]] = deque()
_samples: deque[Sample] = deque(maxlen=1024)


def install() -> None:
    steps.listen(seams.probe(_before_step), seams.probe(_after_step))
    journal.on_change.append(_reset)


def recent_samples() -> list[Sample]:
    return list(_samples)


def _reset(_: journal.Journal | None) -> None:
    for store in (_plans, _logged, _on_the_way, _samples):
        store.clear()


def _plan(optimizer: Optimizer) -> list[_Watched]:
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    if _plans.get(optimizer, (None,))[0] != size:
        _plans[optimizer] = size, _make_plan(optimizer) if len(_logged) < _MOST_COHORTS else []
    return _plans[optimizer][1]


def _make_plan(optimizer: Optimizer) -> list[_Watched]:
    assert journal.current
    places = [(g, i) for g, group in enumerate(optimizer.param_groups) for i in range(len(group["params"]))]
    tensors = [optimizer.param_groups[g]["params"][i] for g, i in places]
    described = owners.describe(tensors)
    made, early = owners.origin_of(optimizer)
    beside_wrapper = any(owners.wrapper_of(tensor) for tensor in tensors)
    cohorts: dict[tuple[tuple[int, ...], int], list[int]] = {}
    for index, tensor in enumerate(tensors):
        # A bare tensor may be a rank's own: a perturbation of its batch, or its shard of the master weights.
        suspect = early and bool(described[index].name or beside_wrapper or tensor.numel() == 1)
        members, wrapper = _replicas(tensor, suspect)
        if len(members) > 1 and ddp.local(tensor) is not None:
            cohorts.setdefault((members, wrapper), []).append(index)
    plan = []
    for (members, wrapper), indices in cohorts.items():
        parameters = [described[index] for index in indices]
        shapes = [(described[index].name, tuple(tensors[index].shape)) for index in indices]
        key = trace.key(members, shapes, made and made.line)
        while key in _logged:  # a twin network, such as a second critic
            key = trace.key(key)
        _logged.add(key)
        journal.current.log(Cohort(key, wrapper != 0, bool(owners.wrappers), parameters, made))
        largest = max(tensors[index].numel() for index in indices)
        plan.append(_Watched(key, [places[index] for index in indices], owners.wrappers.get(wrapper), largest))
    return plan


def _replicas(tensor: torch.Tensor, suspect: bool) -> tuple[tuple[int, ...], int]:
    """The ranks on which a parameter should be equal, and the id of the DDP that sees to it (-1: a DTensor)."""
    assert journal.current
    if (ranks := ddp.replica_ranks(tensor)) is not None:
        return ranks, -1
    wrapper = owners.wrapper_of(tensor)
    if wrapper and (model := wrapper.model()):
        on_purpose = id(tensor) in wrapper.ignored or any("localSGD" in name for name in ddp.hook_names(model))
        return () if on_purpose else wrapper.members, id(model)
    trained = tensor.requires_grad or tensor.grad is not None  # a GAN may freeze its network again before the step
    watch = suspect and trained and not ddp.is_flat_shard(tensor)
    return tuple(range(journal.current.joined.world)) if watch else (), 0


def _before_step(optimizer: Optimizer) -> None:
    for cohort in _plan(optimizer):
        cohort.sample = None
        if not (cohort.wrapper and cohort.wrapper.joining):
            _begin(cohort, optimizer)


def _begin(cohort: _Watched, optimizer: Optimizer) -> None:
    # Steps are matched by the collectives before them, since a rank may take one more or one fewer.
    clock = collectives.position(cohort.wrapper.group_name) if cohort.wrapper else 0
    cohort.position = clock, cohort.position[1] + 1 if clock == cohort.position[0] else 0
    thorough = cohort.taken < _THOROUGH_STEPS
    cohort.taken += 1
    turn = hash((cohort.key, *cohort.position, thorough)) >> 8 & (1 << trace.COHORT_SHIFT) - 1
    groups, total = optimizer.param_groups, len(cohort.places)
    first = ddp.local(groups[cohort.places[0][0]]["params"][cohort.places[0][1]])
    if first is None or c10d.is_capturing(first):
        return
    count, length = (total, _THOROUGH_ELEMENTS) if thorough else _CPU_BUDGET if first.is_cpu else _DEVICE_BUDGET
    chosen = list(range(total)) if count >= total else sorted((turn + each) % total for each in range(count))
    cohort.slices, cohort.before = [], []
    for index in chosen:
        group, position = cohort.places[index]
        local = ddp.local(tensor := groups[group]["params"][position])
        start = 0 if local is None else (turn >> 16) % (-(-local.numel() // length) or 1) * length
        cohort.slices.append((tensor, start, start + length))
        cohort.before.append(0 if local is None else digest(local, start, start + length))
    key = (cohort.key >> trace.COHORT_SHIFT) << trace.COHORT_SHIFT | turn
    complete = count >= total and length >= cohort.largest
    cohort.sample = Sample(key, cohort.key, steps.finished, chosen, complete, usercode.user_place())


def _digest(tensor: torch.Tensor | None, start: int, stop: int) -> int | torch.Tensor:
    local = ddp.local(tensor)
    return 0 if local is None else digest(local, start, stop)


def _after_step(optimizer: Optimizer) -> None:
    assert journal.current
    for cohort in _plan(optimizer):
        if sample := cohort.sample:
            gradients = [_digest(tensor.grad, start, stop) for tensor, start, stop in cohort.slices]
            after = [_digest(*each) for each in cohort.slices]
            sample.hyperparameters = [_settings(group) for group in optimizer.param_groups[:_MOST_GROUPS]]
            if cohort.wrapper:
                _note_sync(cohort, cohort.wrapper, sample)
            _on_the_way.append((sample, Batch([*cohort.before, *gradients, *after])))
            cohort.sample, cohort.slices = None, []
    while _on_the_way and _on_the_way[0][1].ready():
        sample, batch = _on_the_way.popleft()
        values, count = batch.values(), len(sample.chosen)
        sample.before, sample.gradients, sample.after = values[:count], values[count:-count], values[-count:]
        _samples.append(sample)
        journal.current.ring.append(trace.SAMPLE | sample.key, hash(tuple(sample.before)))
    journal.current.ring.append(trace.STEP, steps.finished + 1)


def _settings(group: dict[str, object]) -> dict[str, float]:
    return {name: float(value) for name in _HYPERPARAMETERS if isinstance(value := group.get(name), float)}


def _note_sync(cohort: _Watched, wrapper: owners.Wrapper, sample: Sample) -> None:
    if cohort.forwards == wrapper.forwards:
        sample.sync = "bypassed"
        wrapper.look_for_bypass()
    elif not wrapper.syncs:
        sample.sync = "no_sync"
    sample.sync_place, cohort.forwards = wrapper.sync_place, wrapper.forwards
