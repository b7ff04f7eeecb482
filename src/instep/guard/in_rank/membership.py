"""Opens the journal when the process joins a job, and records how it leaves."""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from instep.guard.events import Fate, RankEnded, RankJoined
from instep.guard.in_rank import collectives, hooks, journal, replicas, snapshot, wrappers
from instep.instrument import user_code
from instep.torch_compat import c10d, ddp

_WATCHER_SECONDS = 3.0
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def install() -> None:
    hooks.around(c10d.GROUP_SEAM, _around_new_group)
    for seam in c10d.DESTROY_SEAMS:
        hooks.before(seam, _on_destroy)
    module, name = c10d.SPAWN_SEAM
    hooks.around((import_module(module), name), _around_spawned)
    os.register_at_fork(after_in_child=lambda: journal.switch(None))
    atexit.register(_at_exit)


def _around_new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _on_new_group(kwargs.get("device_id") is not None, *args[:6])
    if kwargs.get("enable_reconfigure") and journal.current:
        journal.fail(NotImplementedError("the members of a group made with `enable_reconfigure` may change"))
    return original(*args, **kwargs)


@journal.shielded
def _on_new_group(
    is_bound: bool, size: int, rank: int | None, members: list[int], backend: str, store: dist.Store, name: str
) -> None:
    first = not dist.is_initialized()
    if first and size > 1 and rank is not None and backend not in c10d.PRETEND_BACKENDS:
        _join(rank, size, store)
    if not (job := collectives.current):
        return
    if not first and "nccl" in backend and c10d.splits_for_new_groups():
        job.note_setup("new_group", job.channels.splits)
    if rank is not None and size > 1:
        meeting = job.channels.new_group(name, tuple(members or range(size)))
        gloo_connects = "gloo" in backend and not os.environ.get("TORCH_GLOO_LAZY_INIT")
        if gloo_connects or (first and is_bound and "nccl" in backend):
            job.note_setup("init_process_group" if first else "new_group", meeting)


def attempt_number(store: dist.Store, rank: int, world: int, restarts: int) -> int:
    """The same on all ranks of one attempt at a job, although the store outlives restarts and no rank may wait here.

    A rank that finds its place in the latest attempt taken begins the next. So does one whose launcher has restarted
    more often than that, since it may have died before it took its place.
    """
    key = f"instep/{world}/attempt"
    latest = int(store.compare_set(key, "", "0"))
    while latest < restarts or store.add(f"{key}/{latest}/{rank}", 1) > 1:
        latest = int(store.compare_set(key, str(latest), str(latest + 1)))
    return latest


def _join(rank: int, world: int, store: dist.Store) -> None:
    # The store names the job, so that ranks of two jobs, or of two attempts at one, are never compared.
    name = store.compare_set("instep/job", "", os.urandom(8).hex()).decode()
    attempt = attempt_number(store, rank, world, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
    local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0
    opened = journal.Journal(
        RankJoined(f"{name}.{world}.{attempt}", rank, world, os.getpid(), c10d.tcp_address(store), local_world)
    )
    journal.switch(opened)
    snapshot.serve_snapshots(opened)


def _on_destroy(group: dist.ProcessGroup | None = None) -> None:
    if dist.is_initialized() and (group is None or group is dist.group.WORLD):
        end(sys.exception(), sys._getframe())


def _around_spawned(original: Callable[..., None], *args: Any) -> None:
    try:
        original(*args)
    except SystemExit as error:
        end(error.__context__ or error)
        raise
    end(None)  # a child that was forked runs no exit hooks


def _at_exit() -> None:
    if journal.current:
        end(getattr(sys, "last_value", None))
        # Gloo's threads may be about to free Python objects, which aborts the process once Python is finalizing.
        time.sleep(0.02)


def end(error: BaseException | None, frame: FrameType | None = None) -> None:
    """The rank will issue no more collectives, because of `error` if there is one."""
    _end(_fate(error), error, frame)


def stop() -> None:
    _end("stopped", None, None)


def _fate(error: BaseException | None) -> Fate:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "left"
    if ddp.unreduced_parameters(error, None) is not None:
        return "unreduced"
    return (
        "lost_peer" if isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER) else "raised"
    )


@hooks.probe
def _end(fate: Fate, error: BaseException | None, frame: FrameType | None) -> None:
    opened = journal.current
    if not opened or opened.ended:
        return
    opened.ended = True
    if fate in ("left", "stopped"):
        replicas.finish(with_final_weights=fate == "left")
    snapshot.write(opened, stack=False)
    raised = snapshot.describe(error) if error else None
    stack = raised.stack if raised else user_code.user_stack(frame) if frame else ()
    opened.log(RankEnded(fate, stack, raised, _unused(error) if error and fate == "unreduced" else []))
    # These errors are effects, and must not be printed before their cause.
    if fate in ("lost_peer", "unreduced") or (fate == "left" and _hosts_the_store(opened.joined)):
        opened.wait_for_watcher(_WATCHER_SECONDS)


def _hosts_the_store(joined: RankJoined) -> bool:
    """Without torchrun the store goes down with rank 0, and other launchers' watchers may still need it."""
    return joined.rank == 0 and not joined.local_world


def _unused(error: BaseException) -> list[Any]:
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    models = [each for each in selves if isinstance(each, DistributedDataParallel)]
    if not models:
        return []
    parameters = dict(models[-1].module.named_parameters())
    return wrappers.describe([parameters[name] for name in ddp.unreduced_parameters(error, models[-1]) or []])
