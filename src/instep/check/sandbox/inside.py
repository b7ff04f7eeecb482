"""A rank's way into the sandbox."""

import errno
import functools
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from typing import Any

import wrapt

from instep.check.sandbox import confinement, imports, mappings, overlay, redirect, trackers, watch
from instep.check.sandbox import plan as plans
from instep.torch_compat import patch, rendezvous

_PATIENCE_SECONDS = 30  # for rank 0's store; after that, torch does the waiting


def enter() -> None:
    """Call it in a process that has one thread and the sandbox's environment. Its descendants are inside too."""
    confine()
    attach()


def confine() -> None:
    """The part that lives in the kernel."""
    plan = plans.decode(os.environ[plans.VARIABLE])
    with confinement.gated(plan):
        if plan.has_own_mounts:
            overlay.join(plan)
        elif plan.method == "landlock":
            confinement.restrict_writes(plan)


def attach() -> None:
    """The part that lives in Python, for a fresh interpreter that a process inside has started."""
    plan = plans.decode(os.environ[plans.VARIABLE])
    tempfile.tempdir = None
    if plan.is_overlay:
        for name in "rename", "replace":
            patch.wrap(os, name, _rename)
    else:
        redirect.install(plan)
    if plan.filters_files:
        imports.install(plan)
    watch.install(plan)
    trackers.install(plan)
    mapping = functools.partial(mappings.map_without_copying, plan)
    wrapt.register_post_import_hook(lambda torch: _meet_on_loopback(plan), "torch")
    wrapt.register_post_import_hook(lambda numpy: patch.wrap(numpy.memmap, "__new__", mapping), "numpy")


def _meet_on_loopback(plan: plans.SandboxPlan) -> None:
    """The script's own address and interface may be a cluster's, and its port that of a real job on this machine."""
    from instep.torch_compat import cuda_seams

    def new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        os.environ.update(plans.LOOPBACK)
        return original(*args, **kwargs)

    rendezvous.meet_at("127.0.0.1", None if plan.has_own_network else plan.port, _await_store)
    patch.wrap(*cuda_seams.NEW_GROUP, new_group)


def _await_store(*address: Any) -> None:
    """A rank that finds rank 0's store not yet listening would sleep for up to a second, which is most of a launch."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as trial:
            # A socket can meet itself where the port lies in the range that the system hands out.
            if not trial.connect_ex(address) and trial.getsockname() != address:
                return
        time.sleep(0.005)


def _rename(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    """An overlay cannot rename a folder that was there before, nor move anything to the next overlay."""
    try:
        original(src, dst, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kwargs:
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            if os.path.lexists(dst):
                os.rmdir(dst)
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            if os.path.lexists(dst):
                os.unlink(dst)
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)
