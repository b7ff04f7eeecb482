"""Catches what a script does outside the run's loops and that would silently make ranks differ."""

import atexit
import os
import sys
import threading
import weakref
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from instep.exact.engine import Engine
from instep.exact.errors import ExactError
from instep.torch_compat import dynamo
from instep.torch_compat import training as internals

_UNKNOWN_PARAMETER = (
    "an optimizer holds a parameter of shape {} that gets gradients from the shards but was not in the model given to "
    "Exact, so each rank would train its own. Pass everything that learns, as in Exact([model, criterion], ...), and "
    "add or replace layers before that"
)
_BYPASSED = (
    "an optimizer trained the model that was given to Exact, but on gradients of a plain backward(), and no step of "
    "run.loader was taken. So Exact has no part in this training, and its results depend on the number of ranks. "
    "Under a Trainer, call instep.make_exact(trainer) instead; in a loop of your own, use run.loader and "
    "run.backward; for a warm-up, make Exact after it"
)

_readers: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()  # the shard that read each last
_engines: "weakref.WeakKeyDictionary[Engine, set[int]]" = weakref.WeakKeyDictionary()  # and their parameters' ids
_sizes: "weakref.WeakKeyDictionary[Optimizer, tuple[int, list[weakref.ref[Engine]]]]" = weakref.WeakKeyDictionary()


def register(engine: Engine) -> None:
    _install()
    _engines[engine] = {id(parameter) for parameter in engine.gradients.parameters}
    _sizes.clear()


def unregister(engine: Engine) -> None:
    _engines.pop(engine, None)


def require_not_bypassed(engine: Engine) -> None:
    """At the end of a run. One that has a loader may have been warming up, so only now is it certain."""
    bypassed, engine.bypassed = engine.bypassed, False
    if bypassed and not engine.ran_shards:
        raise ExactError(_BYPASSED)


def _report_at_exit(process: int) -> None:
    if os.getpid() == process and not hasattr(sys, "last_value"):
        for engine in list(_engines):
            try:
                require_not_bypassed(engine)
            except ExactError as error:
                print(f"ExactError: {error}", file=sys.stderr)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    internals.before_collectives(_before_collective)
    internals.before_next_batch(_before_batch)
    atexit.register(_report_at_exit, os.getpid())


def _before_batch(iterator: Any, given: int) -> None:
    for reference in _engines.keyrefs():
        if (engine := reference()) and engine.current and engine.thread == threading.get_ident():
            if given and _readers.get(iterator) != engine.current.shard_token:
                raise ExactError(
                    "a shard took a batch from a DataLoader that earlier code had begun to read, so which batch it "
                    "gets depends on the number of ranks. Make that loader with run.loader too, and zip the two"
                )
            _readers[iterator] = engine.current.shard_token


def _before_collective(group: Any, name: str) -> None:
    for engine in list(_engines):
        inside = engine.thread is not None and internals.works_for(engine.thread)
        if inside and not engine.channel.owns(group):
            raise ExactError(
                f"a collective ({name}) was called inside a shard. Ranks run different numbers of shards, so it would "
                "hang, or mix shards that depend on the number of ranks. A shard needs no agreement with others; "
                "communicate between steps"
            )
        if engine.before_collective and not engine.channel.owns(group):
            engine.before_collective(name)


@dynamo.never_compile
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if dynamo.is_tracing() or not _engines:
        return
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    known = _sizes.get(optimizer)
    if known is None or known[0] != size:
        known = _sizes[optimizer] = size, [weakref.ref(engine) for engine in _inspect(optimizer)]
    for engine in filter(None, (reference() for reference in known[1])):
        if engine.thread is not None:
            raise ExactError(
                "optimizer.step() was called before the loop over the step's shards had ended, so the gradient is not "
                "global yet: call it after that loop, and let the loop run to its end"
            )
        if engine.gradients.plain_backward and not engine.ran_shards:
            engine.bypassed = True
            if not engine.has_loader:
                require_not_bypassed(engine)
        if engine.latest and engine.latest._failure:
            step, engine.latest = engine.latest, None
            raise ExactError(step._failure)


def _inspect(optimizer: Optimizer) -> list[Engine]:
    """The runs whose parameters the optimizer steps."""
    held = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
    owners = [engine for engine, known in _engines.items() if not known.isdisjoint(held)]
    for key in set(held).difference(*_engines.values()):
        if owners and held[key].grad is not None:
            raise ExactError(_UNKNOWN_PARAMETER.format(tuple(held[key].shape)))
        if held[key].requires_grad and held[key].is_leaf:
            held[key].register_post_accumulate_grad_hook(_after_unknown_gradient)
    return owners


def _after_unknown_gradient(parameter: Tensor) -> None:
    known = any(id(parameter) in ids for ids in _engines.values())
    if not known and any(engine.current and engine.current.in_backward for engine in _engines):
        raise ExactError(_UNKNOWN_PARAMETER.format(tuple(parameter.shape)))
