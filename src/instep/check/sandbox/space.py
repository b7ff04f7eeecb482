"""Tells a disk that has filled up from a fault of the script."""

import errno
import os
import re
import tempfile

from instep.check.sandbox.plan import SHARED_MEMORY

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
# Those errors as the C library words them, and as `torch.save` does. `unshare` gives one for a limit on namespaces.
SAID = re.compile(
    rf"(?<!unshare: )({'|'.join(map(os.strerror, NO_SPACE))})|inline_container.*unexpected pos|file write failed"
)
_SAID_OF_SHARED_MEMORY = re.compile(r"shared memory|/dev/shm|SemLock|</torch_")
_LONGEST_QUOTE = 160
_FULL_BYTES = 2**20  # a file system refuses writes a little before its last block


def disk_is_full() -> str:
    return (
        f"the disk for temporary files is full: the script's writes go to {tempfile.gettempdir()} during a check; "
        "free some space there, or set TMPDIR to a folder on a larger disk"
    )


def is_full(folder: str) -> bool:
    status = os.statvfs(folder)
    free = status.f_bavail if os.geteuid() else status.f_bfree
    return bool(status.f_blocks and free * status.f_frsize < _FULL_BYTES) or bool(status.f_files and not status.f_ffree)


def shortage_in(last_words: str) -> str | None:
    """For what `is_full` cannot see: a quota, shared memory, or a large file that was refused or removed at once."""
    said = [line for line in last_words.splitlines() if SAID.search(line)]
    if not said:
        return None
    if _SAID_OF_SHARED_MEMORY.search(said[-1]):
        return f"{SHARED_MEMORY} is full; give a container more with --shm-size, or use fewer DataLoader workers"
    return f"the script failed with {said[-1].strip()[:_LONGEST_QUOTE]!r}, most likely as {disk_is_full()}"
