"""Landlock: the kernel refuses this process, and all that it starts, every write outside the given places."""

import os
import stat
import struct
from collections.abc import Iterable

from instep.check.sandbox import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))

MOVES_FILES = 2  # the first version that can allow a file to move between folders


def version() -> int:
    """0 where the kernel has no Landlock, or a container forbids it."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(folders: Iterable[str], existing: Iterable[str] = ()) -> None:
    """Anything may be done in `folders`. Under `existing`, files may be written but not made or removed."""
    known = version()
    writing = _WRITE_FILE | (_TRUNCATE if known >= 3 else 0)
    everything = writing | _MAKE_AND_REMOVE | (_REFER if known >= MOVES_FILES else 0)
    ruleset = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    for paths, rights in (folders, everything), ([*existing, *_output_files()], writing):
        for path in filter(os.path.exists, paths):
            handle = os.open(path, os.O_PATH)
            linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    linux.forbid_new_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _output_files() -> list[str]:
    """So that /dev/stdout can be opened when it is a file."""
    paths = filter(os.path.exists, ["/proc/self/fd/1", "/proc/self/fd/2"])
    return [path for path in paths if stat.S_ISREG(os.stat(path).st_mode)]
