"""Turns a fork of the warm parent into a process of the job."""

import atexit
import fcntl
import importlib
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from instep import rehearsal, sandbox
from instep.agent import guard, script
from instep.agent.check import forks, groups, orders, spawning
from instep.probes import draws, imports, loaders, position
from instep.probes.audit import (
    atomics,
    chance,
    hooks,
    journal,
    randomness,
    results,
    seeding,
    stilling,
    survey,
    timeline,
)
from instep.probes.audit.budget import Budget
from instep.records import check
from instep.torch_internals import warming


def preload() -> None:
    warming.import_what_training_needs()
    rehearsal.preload()
    for name in ("backward", "collectives", "compiled", "membership", "owners", "replicas"):
        importlib.import_module(f"instep.probes.guard.{name}")


def main(request: bytes, descriptors: list[int]) -> NoReturn:
    status = orders.REFUSED
    try:
        wanted = msgspec.msgpack.decode(request, type=forks.Request)
        _take_place(wanted, descriptors)
        prepare(orders.read(), wanted.lineage, launched=wanted.form != "command")
        spawning.install(wanted.parents)
        guard.attach()
        status = _run(wanted.form, [os.fsdecode(word) for word in wanted.argv])
    except (rehearsal.NoGpu, sandbox.Unavailable) as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def prepare(given: orders.Orders, lineage: str, launched: bool) -> None:
    """`launched` is for a process that the driver started, and not the script."""
    directory = Path(given.directory)
    os.environ[orders.LINEAGE] = lineage
    imports.cache_folder = directory.parent / "code"
    journal.begin(directory, lineage, int(os.environ.get("RANK", 0)) if launched else None)
    layout = groups.Layout(given.solo or not given.audited, launched, end)
    rehearsal.install(given.stage, layout.substituted)
    chance.variation = given.variation
    for probe in (position, draws, seeding, randomness, timeline, results, layout):
        probe.install()
    loaders.install(given.limits, given.variation, given.audited)
    stilling.install(given.variation.still_draws)
    hooks.install(given.limits, fixed_hashes=os.environ.get("PYTHONHASHSEED", "random").isdigit())
    if given.audited:
        survey.install()
        atomics.install()
    for name, settings in given.plugins.items():
        importlib.import_module(name).install(settings, directory)
    Budget(given.limits, end).install()


def end(reason: check.Event) -> NoReturn:
    """Stay, with the connections open, until the driver ends all ranks together."""
    guard.stopping()
    _flush()
    journal.write(reason)
    while True:
        time.sleep(60)


def _take_place(wanted: forks.Request, descriptors: list[int]) -> None:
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
    os.environ.update(orders.read().variables)
    with suppress(OSError):  # the folder may exist only inside the sandbox
        os.chdir(wanted.folder)
    sandbox.enter()
    os.chdir(wanted.folder)
    _forget_what_imports_saw()


def _forget_what_imports_saw() -> None:
    sys.path.insert(0, "")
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
            (script.run if form == "script" else script.run_module)(argv[0], argv[1:])
    except SystemExit as leaving:
        status = leaving.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        return 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    return status if isinstance(status, int) else 1


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
