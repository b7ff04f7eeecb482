"""The launches of one check. A question asks the session for the runs that it needs."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from instep.check import events, sandbox
from instep.check.fake_cuda import DeviceSettings
from instep.check.job import CannotCheck, CheckJob
from instep.check.launch import environments, fork_requests, gpus, launch_config, preloading
from instep.check.launch.early_start import EarlyStart
from instep.check.launch.fork_servers import Parents
from instep.check.launch.plan import Limits, Variation
from instep.check.launch.scratch import Scratch
from instep.check.launch.status import Progress, Status
from instep.check.launch.supervisor import Launch, Supervisor, output_path
from instep.check.memory.watch import MemoryWatch
from instep.check.sandbox import space
from instep.check.sandbox.saved_files import LayerFiles, SavedFiles
from instep.check.scale_down.fallback import ScaleDownChoice
from instep.check.shorten import limits
from instep.guard.launcher import Watcher
from instep.guard.launcher.processes import kill_tree
from instep.report import Report

Observer = Callable[[Path, LayerFiles], AbstractContextManager[object]]  # it is given the launch's directory
HASH_SEED = "hash seed"  # the key that varies it

_PARENT_DESCRIPTORS = (100, 101)
_MOST_HINTS_FROM_FILES = 64  # the first are the folders, and a data set would add thousands
_Made = TypeVar("_Made")


class _LaunchRequest(NamedTuple):
    """See `Session.launch`."""

    label: str
    config: launch_config.LaunchConfig
    environment: Mapping[str, str]
    world: int
    files: SavedFiles | None
    save_in: Path | None
    observer: Observer


class Session:
    first: Launch  # the launch that the questions begin from

    def __init__(
        self,
        job: CheckJob,
        probes: Iterable[str],
        progress: Progress = lambda text: None,
        early: EarlyStart | None = None,
    ) -> None:
        """`probes` are modules that every launch installs."""
        self.job, self.nproc, self.status = job, job.nproc, Status(progress)
        self._probes, self._early = tuple(probes), early
        self._path_files = tuple(path for path in preloading.newly_installed(job) if path.endswith(".pth"))
        self.limits = limits.LIGHT
        self.solo = False
        self.device, self.why_not_on_gpus = job.device, ""  # "auto" stays only where it may take the GPUs
        self.tracebacks: dict[str, str] = {}  # of all crashes, by `Launch.problem`
        self._gpus = threading.Lock()  # launches side by side would share their memory
        self.scale_down = ScaleDownChoice(job.full_size)
        self.report = Report(command="check")
        self.abandoned = threading.Event()  # ends the launches of other threads
        self.methods: list[Any] = []  # of the sandbox, where its own choice has failed the script
        self.time_limits: list[str] = []  # what a clock cut short, in any launch
        self._copies_mapped_files = False
        self._cleanup = ExitStack()
        self._numbers = count()
        self._made: dict[Callable[[Session], Any], Any] = {}

    def __enter__(self) -> "Session":
        with naming_a_full_disk():
            self._scratch = self._early.scratch if self._early else Scratch()
        self._cleanup.callback((self._early or self._scratch).close)
        self.directory = self._scratch.directory
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def once(self, make: Callable[["Session"], _Made]) -> _Made:
        """What several questions need, such as a launch, is made for the first that asks."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]

    def why_not_in_full(self, batches: int, like: Launch) -> str | None:
        """Why a launch cannot run so many batches, each like those of an audited launch."""
        if self.limits.head < limits.LIGHT.head or like.work_for(batches) > limits.MOST_WORK_IN_FULL:
            return f"the model is too large for {batches:,} batches"
        if batches > limits.MOST_BATCHES_IN_FULL:
            return f"at most {limits.MOST_BATCHES_IN_FULL:,} batches are run"
        if like.seconds_for(batches) * limits.LIGHT.epochs > self.job.timeout:
            return f"a few epochs of {batches:,} batches would take longer than --timeout"
        return None

    def warm_up(self, modules: Iterable[str] = ()) -> None:
        """Start the warm parents, which import these modules too. The first launch waits for them."""
        statements = [*preloading.statements(self.job), *(f"import {name}" for name in (*self._probes, *modules))]
        variables = {**self.job.environment, **sandbox.library_environment(self.job.allow_network)}
        if self._early and self._early.parents.go_on(statements, variables):
            self._parents = self._early.parents
        else:
            with naming_a_full_disk():
                self._parents = Parents(self.directory, statements, variables, [self._scratch.hold])
            self._cleanup.callback(self._parents.close)
        self.status.running("loading torch")
        if self.device == "auto" and not (choice := gpus.choose(self.nproc, self.job.environment)).takes_gpus:
            self.device, self.why_not_on_gpus = "cpu", choice.why_not

    def leave_gpus_after(self, launch: Launch) -> bool:
        """Whether the GPUs that `auto` took are why a launch crashed. If so, later launches simulate them."""
        found = self.device == "auto" and launch.ending == "crashed" and gpus.TROUBLE.search(launch.crash.traceback)
        if found:
            self.device, self.why_not_on_gpus = "cpu", f"a run on them failed with {found[0]!r}"
        return bool(found)

    def launch(
        self,
        label: str,
        *,
        world: int | None = None,
        devices: int | None = None,  # how many the script sees, if not one for each rank
        plugins: Mapping[str, dict[str, Any]] = {},
        steps: int | None = None,
        grad_scaler: bool = True,
        autocast: bool | None = None,  # as in `DeviceSettings`
        is_altered: bool = False,  # so much that a crash, where the first launch had none, is instep's doing
        environment: Mapping[str, str] = {},
        variation: Variation = Variation(),  # noqa: B008
        audited: bool = False,
        arguments: Iterable[str] = (),  # added to the script's own
        files: SavedFiles | None = None,  # to begin from, as another launch left them
        save_in: Path | None = None,  # a folder, for `Launch.files`
        observer: Observer = lambda directory, files: nullcontext(),  # entered for as long as the script runs
        bounds: Limits | None = None,  # in place of the session's limits
    ) -> Launch:
        """Run the script in a fresh sandbox, under the guard. Only an audited launch may ask for other limits."""
        bounds = bounds or self.limits
        bounds = bounds if audited else replace(bounds, parameters=None, elements=None, work=None)
        config = launch_config.LaunchConfig(
            directory="",
            devices=DeviceSettings(
                devices or world or self.nproc, self.device, autocast, grad_scaler, gpus_needed=self.nproc
            ),
            limits=bounds if steps is None else replace(bounds, steps=steps, finishes=False),
            variation=variation,
            scale_down=replace(self.scale_down.settings, ranks=self.nproc),
            audited=audited,
            solo=self.solo,
            probes=self._probes,
            plugins=dict(plugins),
            variables={},
            arguments=(*self.job.arguments, *arguments),
            path_files=self._path_files,
        )
        wanted = _LaunchRequest(label, config, environment, world or self.nproc, files, save_in, observer)
        with naming_a_full_disk(), nullcontext() if self.device == "cpu" else self._gpus:
            while not (launch := self._attempt(wanted)):
                self._copies_mapped_files = True
        self.time_limits += [each.text for each in launch.run.everywhere(events.Remark) if each.topic == "time limit"]
        if launch.ending == "crashed" and any(finding.kind == "hang" for finding in launch.guard.errors):
            launch.ending = "hung"
        if launch.ending == "crashed" and launch.statuses[launch.failed] == launch_config.REFUSED:
            raise CannotCheck(launch.output(launch.failed).strip())
        launch.is_altered, launch.is_simulated = is_altered, self.device == "cpu"
        if launch.ending == "crashed":
            self.tracebacks[str(launch.problem)] = launch.crash.shown
        return launch

    def _attempt(self, wanted: _LaunchRequest) -> Launch | None:
        """None if the script wrote to a file that the sandbox had hoped not to copy."""
        config, save_in = wanted.config, wanted.save_in
        launch = Launch(self.directory / f"launch-{next(self._numbers)}", config.variation)
        launch.directory.mkdir()
        memory = MemoryWatch(self.job.full_size)
        with Watcher() as watcher, self._sandbox(watcher.directory) as box, self._scratch.compiled_caches() as caches:
            if files := wanted.files or self.job.files:
                box.files.restore(files)
            shared = {**watcher.environment, **box.environment, launch_config.VARIABLE: str(launch.directory)}
            config = replace(config, directory=str(launch.directory), variables=shared, memory=memory.at_start)
            launch_config.write(config)
            with wanted.observer(launch.directory, box.files):
                self._supervise(launch, wanted, {**caches, **shared, **wanted.environment}, watcher, box, memory)
            outputs = [launch.output(process) for process in range(len(launch.statuses))]
            if box.must_copy_mapped_files("\n".join([launch.problem or "", *outputs])):
                return None
            crash_text = launch.crash.traceback if launch.ending == "crashed" else ""
            if shortage := memory.shortage(launch, crash_text):
                launch.ending, launch.shortage = "no memory", shortage
                return launch
            if shortage := box.shortage(crash_text):
                launch.ending, launch.shortage = "no space", shortage
                return launch
            launch.files = box.files.save(save_in / launch.directory.name) if save_in else None
            launch.written = box.files.modification_times() if config.audited else {}
            launch.remarks = _sandbox_remarks(launch, box, crash_text)
            if launch.ending != "crashed":
                box.keep_downloads(self.job.environment)
            launch.was_refused = box.advice(crash_text) is not None
            launch.better_methods = box.better_methods(crash_text)
        launch.guard = watcher.report
        return launch

    def _sandbox(self, guards: Path) -> sandbox.Sandbox:
        job = self.job
        return sandbox.Sandbox(
            shared=[guards, self.directory],
            network=job.allow_network,
            unprotected=not job.sandbox,
            arguments=_hints(job),
            methods=self.methods,
            copies_mapped_files=self._copies_mapped_files,
        )

    def _supervise(
        self,
        launch: Launch,
        wanted: _LaunchRequest,
        variables: dict[str, str],
        watcher: Watcher,
        box: sandbox.Sandbox,
        memory: MemoryWatch,
    ) -> None:
        given = preloading.users_packages(self.job), self.job.environment
        processes = (
            [environments.for_one_process(*given)] if self.solo else environments.for_ranks(wanted.world, *given)
        )
        started: list[fork_requests.Fork] = []
        try:
            for process, own in enumerate(processes):
                started.append(self._fork(launch, process, wanted.config.arguments, own | variables))
            supervisor = Supervisor(launch, started, watcher.halted, lambda: box.is_void() or memory.is_running_out())
            supervisor.follow(self.job.timeout, partial(self._tick, wanted.label))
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
        self.status.running(label, steps)

    def _fork(
        self, launch: Launch, process: int, arguments: tuple[str, ...], variables: dict[str, str]
    ) -> fork_requests.Fork:
        controls = [control.fileno() for control in self._parents.controls]
        controls = controls[::-1] if launch.variation.varies(HASH_SEED) else controls
        form: Any = "module" if self.job.module else "script"
        words = [self.job.program, *environments.arguments_for(process, arguments)]
        wanted = fork_requests.request(form, words, variables, str(process), self.job.folder)
        parents = dict(zip(_PARENT_DESCRIPTORS, controls, strict=False))
        wanted.parents = list(parents)
        with open(os.devnull, "rb") as nothing, open(output_path(launch.directory, process), "ab") as output:
            descriptors = {0: nothing.fileno(), 1: output.fileno(), 2: output.fileno(), **parents}
            return fork_requests.Fork(controls[process % len(controls)], wanted, descriptors)


def _hints(job: CheckJob) -> list[str]:
    """Paths near which the script may write."""
    exported = [value for name, value in job.environment.items() if os.environ.get(name) != value]
    written = islice(job.files.written if job.files else (), _MOST_HINTS_FROM_FILES)
    return [*job.arguments, job.folder, *(value for value in exported if value.startswith("/")), *written]


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in space.NO_SPACE:
            raise
        raise CannotCheck(space.disk_is_full()) from None


def _sandbox_remarks(launch: Launch, box: sandbox.Sandbox, crash_text: str) -> list[str]:
    remarks = []
    if refused := box.refused():
        remarks.append(f"under {box.method}, the script could not {', nor '.join(refused[:3])}, which it had made")
    if launch.ending == "crashed":
        return [*remarks, *filter(None, [box.advice(crash_text)])]
    remarks.append(f"the script's writes were redirected to a temporary folder ({box.method})")
    for resumed in box.resumed():
        where = f" at {os.path.relpath(resumed.place.file)}:{resumed.place.line}" if resumed.place else ""
        remarks.append(f"the script read the existing checkpoint {resumed.path}{where}, so the check began from it")
    return remarks
