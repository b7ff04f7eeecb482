"""Learns how the script forms its process group, and whether it was started in the way that it expects."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from instep.check import events
from instep.check.probes import journal
from instep.instrument import steps
from instep.instrument.probe import Probe


class ProcessGroupProbe(Probe):
    def __init__(self, solo: bool, launched: bool, end: Callable[[events.Event], NoReturn]) -> None:
        super().__init__()
        # A gloo group that is freed together with its DDP wrapper can deadlock once torch._dynamo is loaded.
        self._groups: list[Any] = []
        self._solo, self._end = solo, end
        self._launched = os.getpid() if launched else None

    def install(self) -> None:
        self.wrap(dist.distributed_c10d, "init_process_group", self._join)
        for owner in (dist, dist.device_mesh):
            self.replace(owner, "init_process_group", dist.distributed_c10d.init_process_group)
        self.wrap(dist, "new_group", self._new_group)
        self.keep(steps.listen(before=lambda optimizer: self._expect_one_process("one-process")))

    def substituted(self, key: str, text: str) -> None:
        journal.once(events.Remark("substituted", text))
        if key in ("spawn", "data-parallel"):
            self._expect_one_process("own-ranks" if key == "spawn" else "one-process")

    def _expect_one_process(self, reason: Any) -> None:
        if not (self._solo or self._groups or dist.is_initialized()):
            self._end(events.Retry(reason))

    def _join(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != self._launched:
            self._expect_one_process("own-ranks")
        result = original(*args, **kwargs)
        self._groups.append(dist.group.WORLD)
        journal.write(events.Joined(dist.get_rank(), dist.get_world_size()))
        return result

    def _new_group(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._groups.append(original(*args, **kwargs))
        return self._groups[-1]
