"""Turns a fork of the warm parent into a process of the job."""

import atexit
import fcntl
import importlib
import os
import site
import sys
import threading
import time
import traceback
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import NoReturn

import msgspec

from instep.check import events, fake_cuda, sandbox
from instep.check.launch import fork_requests, groups, launch_config, spawning, whole_tracebacks
from instep.check.memory.probe import MemoryProbe
from instep.check.probes import draws, frameworks, journal, nondeterminism, position, timeline
from instep.check.scale_down.probe import ScaleDownProbe
from instep.check.shorten import hooks, loaders
from instep.check.shorten.budget import Budget
from instep.guard.in_rank import attach
from instep.instrument import main_script, source_rewriting
from instep.instrument.environment import python_path
from instep.torch_compat import warming


def preload() -> None:
    warming.import_what_training_needs()
    fake_cuda.preload()
    importlib.import_module("instep.guard.in_rank.membership")


def main(request: bytes, descriptors: list[int]) -> NoReturn:
    status = launch_config.REFUSED
    try:
        wanted = msgspec.msgpack.decode(request, type=fork_requests.ForkRequest)
        _take_place(wanted, descriptors)
        prepare(launch_config.read(), wanted.lineage, launched=wanted.form != "command")
        whole_tracebacks.install()
        spawning.install(wanted.parents)
        attach.attach()
        status = _run(wanted.form, [os.fsdecode(word) for word in wanted.argv])
    except (fake_cuda.NoGpu, sandbox.Unavailable) as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def prepare(config: launch_config.LaunchConfig, lineage: str, launched: bool) -> None:
    """`launched` is for a process that the driver started, and not the script."""
    directory = Path(config.directory)
    os.environ[launch_config.LINEAGE] = lineage
    source_rewriting.cache_folder = directory.parent / "code"
    journal.begin(directory, lineage, int(os.environ.get("RANK", 0)) if launched else None)
    group_probe = groups.ProcessGroupProbe(config.solo or not config.audited, launched, end)
    fake_cuda.install(config.devices, group_probe.substituted)
    nondeterminism.sources.variation = config.variation
    position.PositionProbe().install()
    draws.DrawProbe().install()
    for name in config.probes:  # before the timeline, so that what they record of a backward pass precedes its event
        importlib.import_module(name).install(config)
    timeline.TimelineProbe().install()
    frameworks.FrameworkProbe().install()
    group_probe.install()
    loaders.LoaderProbe(config.limits, config.variation, config.audited).install()
    hooks.ScriptHooks(config.limits, fixed_hashes=os.environ.get("PYTHONHASHSEED", "random").isdigit()).install()
    memory = MemoryProbe(config.memory, keeps_state=config.audited, end=end)
    memory.install()
    ScaleDownProbe(config.scale_down, journal.once, end, memory.expect).install()
    for name, settings in config.plugins.items():
        importlib.import_module(name).install(settings, directory)
    Budget(config.limits, end).install()


def end(reason: events.Event) -> NoReturn:
    """Stay, with the connections open, until the driver ends all ranks together."""
    attach.stopping()
    _flush()
    journal.write(reason)
    while True:
        time.sleep(60)


def _take_place(wanted: fork_requests.ForkRequest, descriptors: list[int]) -> None:
    os.setsid()
    highest = max(wanted.descriptors + descriptors)
    parked = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, highest + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(parked, wanted.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environb.clear()
    os.environb.update(wanted.environment)
    os.environ.update(launch_config.read().variables)
    with suppress(OSError):  # the folder may exist only inside the sandbox
        os.chdir(wanted.folder)
    sandbox.enter()
    os.chdir(wanted.folder)
    _forget_what_imports_saw()


def _forget_what_imports_saw() -> None:
    # A command may have set PYTHONPATH, or have installed a package in development mode.
    sys.path[:] = ["", *dict.fromkeys([*map(os.path.abspath, python_path(os.environ)), *sys.path])]
    for path in launch_config.read().path_files:
        site.addpackage(*os.path.split(path), None)
    sys.path_importer_cache.clear()
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = int(os.environ.get("RANK", 0))


def _run(form: str, argv: list[str]) -> int:
    """Run the program and Python's exit hooks. The interpreter's own teardown is slow, and gloo can freeze in it."""
    status: object = 0
    try:
        if form == "command":
            sys.argv = ["-c", *argv[1:]]
            exec(argv[0], {})
        else:
            (main_script.run if form == "script" else main_script.run_module)(argv[0], argv[1:])
    except SystemExit as leaving:
        status = leaving.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
    except BaseException as error:
        _report(error)
        return 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    return status if isinstance(status, int) else 1


def _report(error: BaseException) -> None:
    whole = whole_tracebacks.format_exception(error)
    print(whole, end="", file=sys.stderr)
    # A SyntaxError begins with its place, which is indented.
    parts = dropwhile(lambda part: part.startswith(" "), traceback.format_exception_only(error))
    texts = (text.encode(errors="backslashreplace").decode() for text in ("".join(parts), whole))
    journal.write(events.Crashed(*texts))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
