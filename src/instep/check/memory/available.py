"""How much more memory this process and its children can take, on a host or in a container."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: the file of the limit, that of the usage, and the prefix of the totals in memory.stat.
_CGROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_NO_LIMIT = 1 << 60  # version 1 writes a number above this


class AvailableMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        self._limits = [
            (limit, folder / usage, prefix)
            for folder in _cgroups(root)
            for name, usage, prefix in _CGROUP_FILES
            if (limit := _number(folder / name)) is not None and limit < _NO_LIMIT
        ]

    def bytes(self) -> int:
        """The kernel gives up the cache of files first, so that counts as available."""
        rooms = [psutil.virtual_memory().available]
        for limit, usage, prefix in self._limits:
            with suppress(OSError, ValueError):
                totals = dict(line.split() for line in usage.with_name("memory.stat").read_text().splitlines())
                cache = sum(int(totals.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))
                rooms.append(limit - int(usage.read_text()) + cache)
        return max(min(rooms), 0)


def within_ulimit() -> int | None:
    """What `ulimit -d` and `ulimit -v` leave to this process."""
    limits = {"data": resource.getrlimit(resource.RLIMIT_DATA)[0], "vms": resource.getrlimit(resource.RLIMIT_AS)[0]}
    limited = {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}
    return min(
        (limit - getattr(psutil.Process().memory_info(), name, 0) for name, limit in limited.items()), default=None
    )


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's and those above it. A container sees its own at the top, whatever path the kernel gives."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None
