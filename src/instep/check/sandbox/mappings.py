"""Large files that numpy maps for writing, as it does unless told not to. A layer would copy all of a data set.

So the real file is mapped, in a way that ends the process at the first write. The driver then launches again with
`SandboxPlan.copies_mapped_files`. A script that only reads pays nothing, and one that writes never goes on with
wrong values.
"""

import faulthandler
import mmap
import os
import re
import resource
from collections.abc import Callable
from typing import Any

from instep.check.sandbox import linux, notes
from instep.check.sandbox.plan import LARGEST_COPY, SandboxPlan

# A DataLoader's worker has a handler of its own, and a system call that is to write there fails.
_WRITTEN = re.compile(r"segmentation fault|SIGSEGV|Bad address", re.IGNORECASE)


def map_without_copying(
    plan: SandboxPlan,
    original: Callable[..., Any],
    kind: type,
    filename: Any,
    dtype: Any = "uint8",
    mode: str = "r+",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In place of `numpy.memmap.__new__`."""
    if plan.copies_mapped_files or mode not in ("r+", "readwrite") or not _is_old_and_large(plan, filename):
        return original(kind, filename, dtype, mode, *args, **kwargs)
    try:
        array = original(kind, filename, dtype, "c", *args, **kwargs)
    except (ValueError, OSError):  # it is to grow, or memory may not be overcommitted
        return original(kind, filename, dtype, mode, *args, **kwargs)
    notes.write(plan.notes, notes.Mapped(os.path.realpath(filename)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(open(plan.faults, "a"), all_threads=False)  # noqa: SIM115
    start = array.ctypes.data
    if array.nbytes:
        linux.call("mprotect", start - start % mmap.PAGESIZE, start % mmap.PAGESIZE + array.nbytes, mmap.PROT_READ)
    return array


def has_faulted(plan: SandboxPlan) -> bool:
    return os.path.exists(plan.faults) and os.path.getsize(plan.faults) > 0


def were_written(plan: SandboxPlan, output: str) -> bool:
    """Whether a launch that printed `output` tried to change a file that it had mapped so, by any means."""
    paths = [note.path for note in notes.read(plan.notes) if isinstance(note, notes.Mapped)]
    is_copied = any(os.path.isfile(plan.view + plan.in_layer(path)) for path in paths)
    return is_copied or bool(paths and (has_faulted(plan) or _WRITTEN.search(output)))


def _is_old_and_large(plan: SandboxPlan, path: Any) -> bool:
    if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
        return False
    status = os.stat(path)
    return status.st_size > LARGEST_COPY and status.st_mtime < plan.started
