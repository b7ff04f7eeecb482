"""A rank's way into the sandbox."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import wrapt

from instep.sandbox import confinement, overlay, redirect, trackers, watch
from instep.sandbox import plan as plans
from instep.torch_internals import patch, rendezvous


def enter() -> None:
    """Call it in a process that has one thread and the sandbox's environment. Its descendants are inside too."""
    plan = plans.decode(os.environ[plans.VARIABLE])
    if plan.is_overlay:
        overlay.join(plan)
    else:
        confinement.confine(plan)
    attach()


def attach() -> None:
    """The part that lives in Python, for a fresh interpreter that a process inside has started."""
    plan = plans.decode(os.environ[plans.VARIABLE])
    tempfile.tempdir = None
    if plan.is_overlay:
        for name in "rename", "replace":
            patch.wrap(os, name, _rename)
    else:
        redirect.install(plan)
    watch.install(plan)
    trackers.install(plan)
    # The script's own address may be a cluster's, or that of a real job on this machine.
    wrapt.register_post_import_hook(lambda torch: rendezvous.meet_at("127.0.0.1", plan.port), "torch")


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
