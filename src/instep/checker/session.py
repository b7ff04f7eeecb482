"""The launches of one check. A question asks the session for the runs that it needs."""

import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from instep import sandbox
from instep.agent.check import forks, orders
from instep.analysis.audit.data import Audit
from instep.checker import crashes, limits, preloading
from instep.checker.job import CannotCheck, Job
from instep.checker.launch import Launch, Supervisor, output_path
from instep.checker.parents import ONE_THREAD, Parents
from instep.findings import Report, phrases
from instep.guard import Watcher
from instep.launch.environment import injecting
from instep.launch.processes import kill_tree
from instep.probes import usercode
from instep.records.plan import Variation
from instep.rehearsal import Stage

Progress = Callable[[str], None]
HASH_SEED = "hash seed"  # the key that varies it

_PARENT_DESCRIPTORS = (100, 101)
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_USE_AGENT_STORE")


class Session:
    first: Launch  # run A

    def __init__(self, job: Job, progress: Progress = lambda text: None) -> None:
        self.job, self.nproc, self.progress = job, job.nproc, progress
        self.limits = limits.LIGHT
        self.solo = False
        self.report = Report(command="check")
        self.speaker: threading.Thread | None = threading.current_thread()  # whose progress is shown; None is any
        self.abandoned = threading.Event()  # ends the launches of other threads
        self.methods: list[Any] = []  # of the sandbox, where its own choice has failed the script
        self._cleanup = ExitStack()
        self._numbers = count()

    def __enter__(self) -> "Session":
        scratch = tempfile.TemporaryDirectory(prefix="instep-check-", ignore_cleanup_errors=True)
        self.directory = Path(self._cleanup.enter_context(scratch)).resolve()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def closer(self) -> Launch | None:
        """A launch that shows more of the iterable datasets than run A, if there is more to see."""
        variation = Audit(self.first.run).closer_look()
        launch = variation and self.launch("reading the streams", variation=variation, audited=True)
        return launch if launch and not launch.problem else None

    def warm_up(self, modules: Iterable[str] = ()) -> None:
        """Start the warm parents, which import these modules too. The first launch waits for them."""
        statements = [*preloading.statements(self.job), *(f"import {name}" for name in modules)]
        self._parents = Parents(self.directory, statements, sandbox.library_environment(self.job.allow_network))
        self._cleanup.callback(self._parents.close)
        self.progress("loading torch")

    def launch(
        self,
        label: str,
        *,
        world: int | None = None,
        devices: int | None = None,  # how many the script is told of, if not one for each rank
        plugins: Mapping[str, dict[str, Any]] = {},
        steps: int | None = None,
        autocast: bool = False,
        grad_scaler: bool = True,
        environment: Mapping[str, str] = {},
        variation: Variation = Variation(),  # noqa: B008
        audited: bool = False,
    ) -> Launch:
        """Run the script in a fresh sandbox, under the guard. Only an audited launch may ask for other limits."""
        launch = Launch(self.directory / f"launch-{next(self._numbers)}", variation)
        launch.directory.mkdir()
        bounds = self.limits if audited else replace(self.limits, parameters=None, elements=None, seconds=None)
        with Watcher() as watcher, self._sandbox(watcher.directory) as box:
            shared = {**watcher.environment, **box.environment, orders.VARIABLE: str(launch.directory)}
            given = orders.Orders(
                directory=str(launch.directory),
                stage=Stage(devices or world or self.nproc, self.job.device, autocast, grad_scaler),
                limits=bounds if steps is None else replace(bounds, steps=steps, finishes=False),
                variation=variation,
                audited=audited,
                solo=self.solo,
                plugins=dict(plugins),
                variables=shared,
            )
            orders.write(given)
            self._supervise(launch, label, given, {**shared, **environment}, watcher, world or self.nproc)
            launch.remarks = _sandbox_remarks(launch, box)
            if launch.ending == "crashed":
                launch.better_methods = box.better_methods(crashes.traceback_in(launch.output(launch.failed)))
        launch.guard = watcher.report
        if launch.ending == "crashed" and any(finding.kind == "hang" for finding in launch.guard.errors):
            launch.ending = "hung"
        if launch.ending == "crashed" and launch.statuses[launch.failed] == orders.REFUSED:
            raise CannotCheck(launch.output(launch.failed).strip())
        return launch

    def _sandbox(self, guards: Path) -> sandbox.Sandbox:
        job = self.job
        return sandbox.Sandbox(
            shared=[guards, self.directory],
            network=job.allow_network,
            unprotected=not job.sandbox,
            arguments=job.arguments,
            methods=self.methods,
        )

    def _supervise(
        self, launch: Launch, label: str, given: orders.Orders, variables: dict[str, str], watcher: Watcher, world: int
    ) -> None:
        started: list[forks.Fork] = []
        try:
            for process, own in enumerate(self._environments(world)):
                started.append(self._fork(launch, process, own | variables, given.variation))
            supervisor = Supervisor(launch, started, watcher.halted)
            supervisor.follow(self.job.timeout, partial(self._tick, label))
        except (EOFError, ConnectionError):
            raise self._parents.failure() from None
        finally:
            for fork in started:
                if fork.status is None:
                    kill_tree(fork.pid)
                fork.line.close()
        supervisor.collect()

    def _tick(self, label: str, steps: int) -> None:
        if self.abandoned.is_set():
            raise CannotCheck("the check was interrupted")
        if self.speaker in (None, threading.current_thread()):
            self.progress(f"{label}: {phrases.count(steps, 'step')}" if steps else label)

    def _fork(self, launch: Launch, process: int, variables: dict[str, str], variation: Variation) -> forks.Fork:
        controls = [control.fileno() for control in self._parents.controls][:: -1 if variation.varies(HASH_SEED) else 1]
        form: Any = "module" if self.job.module else "script"
        wanted = forks.request(form, [self.job.program, *self.job.arguments], variables, str(process))
        parents = dict(zip(_PARENT_DESCRIPTORS, controls, strict=False))
        wanted.parents = list(parents)
        with open(os.devnull, "rb") as nothing, open(output_path(launch.directory, process), "ab") as output:
            descriptors = {0: nothing.fileno(), 1: output.fileno(), 2: output.fileno(), **parents}
            return forks.Fork(controls[process % len(controls)], wanted, descriptors)

    def _environments(self, world: int) -> list[dict[str, str]]:
        """What torchrun would give each rank, or what a script that is started by hand has."""
        common = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        common |= ONE_THREAD | injecting("instep.sandbox.inside", "instep.agent.check", "instep.agent.guard")
        common[usercode.PACKAGES_VARIABLE] = ",".join([common.get(usercode.PACKAGES_VARIABLE, ""), *self.job.packages])
        if self.solo:
            return [common]
        common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world))
        common |= dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0")
        common |= {"GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "instep"}
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        return [common | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(world)]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _sandbox_remarks(launch: Launch, box: sandbox.Sandbox) -> list[str]:
    remarks = []
    if refused := box.refused():
        remarks.append(f"under {box.method}, the script could not {', nor '.join(refused[:3])}, which it had made")
    if launch.ending == "crashed":
        return [*remarks, *filter(None, [box.advice(crashes.traceback_in(launch.output(launch.failed)))])]
    box.keep_downloads()
    remarks.append(f"the script's writes went to scratch space ({box.method})")
    for resumed in box.resumed():
        where = f" at {os.path.relpath(resumed.place.file)}:{resumed.place.line}" if resumed.place else ""
        remarks.append(f"the script read the existing checkpoint {resumed.path}{where}, so the check began from it")
    return remarks
