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
from instep.guard.in_rank import snapshot
from instep.guard.in_rank.journal import RankJournal
from instep.guard.in_rank.probe import GuardProbe
from instep.instrument import hooks, user_code
from instep.instrument.journal import shielded
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import c10d, ddp

_WATCHER_SECONDS = 3.0
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


class Membership(Probe):
    def __init__(self, guard: GuardProbe) -> None:
        super().__init__(guard.fail)
        self._guard = guard

    def install(self) -> None:
        module, name = c10d.SPAWN_SEAM
        self.keep(hooks.on_call(*c10d.GROUP_SEAM, self._on_new_group))
        self.keep(*(hooks.on_call(*seam, self._on_destroy) for seam in c10d.DESTROY_SEAMS))
        self.wrap(import_module(module), name, self._around_spawned)
        os.register_at_fork(after_in_child=lambda: self._guard.watch(None))
        atexit.register(self._at_exit)
        self.keep(Handle(lambda: atexit.unregister(self._at_exit)))

    def end(self, error: BaseException | None, frame: FrameType | None = None) -> None:
        """The rank will issue no more collectives, because of `error` if there is one."""
        if isinstance(error, SystemExit) and error.code:  # Hydra, for one, prints an exception and then exits
            error = error.__context__ or error
        self._end(_fate(error), error, frame)

    def stop(self) -> None:
        self._end("stopped", None, None)

    @shielded
    def _on_new_group(self, *args: Any, device_id: object = None, **kwargs: Any) -> hooks.After | None:
        size, rank, members, backend, store, name = args[:6]
        first = not dist.is_initialized()
        if first and size > 1 and rank is not None and backend not in c10d.PRETEND_BACKENDS:
            self._join(rank, size, store)
        if not self._guard.job:
            return None
        if kwargs.get("enable_reconfigure"):
            raise NotImplementedError("the members of a group made with `enable_reconfigure` may change")
        collectives = self._guard.job.collectives
        if not first and "nccl" in backend and c10d.splits_for_new_groups():
            collectives.note_setup("new_group", collectives.channels.splits)
        if rank is not None and size > 1:
            meeting = collectives.channels.new_group(name, tuple(members or range(size)))
            gloo_connects = "gloo" in backend and not os.environ.get("TORCH_GLOO_LAZY_INIT")
            if gloo_connects or (first and device_id is not None and "nccl" in backend):
                collectives.note_setup("init_process_group" if first else "new_group", meeting)
            return None if backend in c10d.PRETEND_BACKENDS else self._after_new_group
        return None

    @shielded
    def _after_new_group(self, made: Any) -> None:
        if self._guard.job and made is not hooks.RAISED and c10d.is_written_in_python(made[0]):
            self._guard.job.collectives.channels.uncheck(2, "a process group that is written in Python")

    def _join(self, rank: int, world: int, store: dist.Store) -> None:
        # The store names the job, so that ranks of two jobs, or of two attempts at one, are never compared.
        name = store.compare_set("instep/job", "", os.urandom(8).hex()).decode()
        attempt = attempt_number(store, rank, world, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0
        joined = RankJoined(f"{name}.{world}.{attempt}", rank, world, os.getpid(), c10d.tcp_address(store), local_world)
        self._guard.watch(RankJournal(joined))
        assert self._guard.job
        snapshot.serve(self._guard.job)

    @shielded
    def _on_destroy(self, group: dist.ProcessGroup | None = None) -> None:
        if dist.is_initialized() and (group is None or group is dist.group.WORLD):
            self.end(sys.exception(), sys._getframe())

    def _around_spawned(self, original: Callable[..., None], *args: Any) -> None:
        try:
            original(*args)
        except SystemExit as error:
            self.end(error.__context__ or error)
            raise
        self.end(None)  # a child that was forked runs no exit hooks

    def _at_exit(self) -> None:
        if self._guard.job:
            self.end(getattr(sys, "last_value", None))
            # Gloo's threads may be about to free Python objects, which aborts the process once Python is finalizing.
            time.sleep(0.02)

    @shielded
    def _end(self, fate: Fate, error: BaseException | None, frame: FrameType | None) -> None:
        job = self._guard.job
        if not job or job.journal.ended:
            return
        job.journal.ended = True
        self._guard.ignore_freed_optimizers()
        if fate in ("left", "stopped"):
            job.replicas.finish(with_final_weights=fate == "left")
        snapshot.write(job, stack=False)
        raised = snapshot.describe(error) if error else None
        stack = raised.stack if raised else user_code.user_stack(frame) if frame else ()
        unused = self._guard.models.describe(_unused(error)) if error and fate == "unreduced" else []
        job.journal.log(RankEnded(fate, stack, raised, unused))
        # These errors are effects, and must not be printed before their cause.
        if fate in ("lost_peer", "unreduced") or (fate == "left" and _hosts_the_store(job.journal.joined)):
            job.journal.wait_for_watcher(_WATCHER_SECONDS)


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


def _fate(error: BaseException | None) -> Fate:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "left"
    if ddp.unreduced_parameters(error, None) is not None:
        return "unreduced"
    return (
        "lost_peer" if isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER) else "raised"
    )


def _hosts_the_store(joined: RankJoined) -> bool:
    """Without torchrun the store goes down with rank 0, and other launchers' watchers may still need it."""
    return joined.rank == 0 and not joined.local_world


def _unused(error: BaseException) -> list[Any]:
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    models = [each for each in selves if isinstance(each, DistributedDataParallel)]
    if not models:
        return []
    parameters = dict(models[-1].module.named_parameters())
    return [parameters[name] for name in ddp.unreduced_parameters(error, models[-1]) or []]
