"""A view of the whole file system in which every write goes to the launch's own layer, and a private network.

Without root an overlay cannot span mount points. So a folder with mounts beneath it is rebuilt in the layer, entry
by entry, and each folder with none gets an overlay of its own.
"""

import contextlib
import itertools
import os
import re
import shutil
import stat

from instep.check.sandbox import downloads, landlock, linux
from instep.check.sandbox.plan import LARGEST_COPY, SHARED_MEMORY, SandboxPlan, is_within

_NOT_FILES = {"autofs", "devpts", "mqueue", "hugetlbfs", "nsfs", "binfmt_misc", "rpc_pipefs", "cgroup", "cgroup2"}
_ALL_USERS = ["0", "0", str(2**32 - 1)]


def build(plan: SandboxPlan) -> None:
    """Move this process into new namespaces, and mount the view at `plan.root` there."""
    privileged = leave_namespaces(plan.has_own_network)
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    kinds = {point: kind for point, (kind, _) in mounts().items()}
    if plan.method == "overlay-in-memory":
        linux.mount("tmpfs", plan.layer, "tmpfs")
    for folder in plan.upper, plan.root, plan.memory:
        os.mkdir(folder)
    linux.mount("tmpfs", plan.memory, "tmpfs")
    os.makedirs(os.path.dirname(plan.in_layer(SHARED_MEMORY)))
    # Folders of other users cannot be copied into the layer later, since the namespace has no name for their owners.
    for folder in plan.likely:
        _mirror(plan, folder)
    downloads.restore(plan)
    linux.mount(plan.upper, plan.root, flags=linux.BIND)
    _View(plan, kinds, privileged).rebuild("/")
    for folder in *plan.shared, plan.notes:
        linux.mount(folder, plan.root + folder, flags=linux.BIND)
    _try_out(plan)


def join(plan: SandboxPlan) -> None:
    """Move this process, which must have one thread, into the holder's namespaces, and into the view."""
    folder = os.getcwd()
    kinds = [kind for kind in ("user", "net", "mnt") if not _shares(plan.holder, kind)]
    linux.join_namespaces(plan.holder, kinds)
    if plan.is_overlay:
        os.chroot(plan.root)
    os.chdir(folder)
    if os.geteuid():
        linux.drop_capabilities()
    if landlock.version() >= landlock.MOVES_FILES:
        landlock.restrict(["/"])  # closes the ways around the view, such as /proc/PID/root


def _shares(pid: int, kind: str) -> bool:
    return os.readlink(f"/proc/{pid}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}")


def leave_namespaces(own_network: bool) -> bool:
    """Whether it could be done without a user namespace, in which root would lose other users' files."""
    kinds = linux.NEW_MOUNTS | (linux.NEW_NETWORK if own_network else 0)
    user, group = os.geteuid(), os.getegid()
    try:
        linux.call("unshare", kinds)
        with open("/proc/self/uid_map") as users:  # root of a rootless container is in one already
            privileged = users.read().split() == _ALL_USERS
    except PermissionError:
        linux.call("unshare", kinds | linux.NEW_USERS)
        privileged = False
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    if own_network:
        linux.raise_loopback()
    return privileged


def mounts() -> dict[str, tuple[str, list[str]]]:
    """The type of the file system at each mount point, and the mount's options."""
    found = {}
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            before, _, after = line.partition(b" - ")
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), before.split(b" ")[4])
            found[os.fsdecode(point)] = after.split()[0].decode(), before.split(b" ")[5].decode().split(",")
    return found


def _mirror(plan: SandboxPlan, folder: str) -> None:
    if not os.path.isdir(twin := plan.in_layer(folder)):
        _mirror(plan, os.path.dirname(folder))
        os.mkdir(twin)
        os.chmod(twin, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)


def _try_out(plan: SandboxPlan) -> None:
    """A folder made in place of a deleted one needs attributes that not every file system can keep."""
    trial = plan.root + plan.temporary
    os.rmdir(trial)
    os.mkdir(trial)
    if os.statvfs(plan.root + plan.likely[0]).f_flag & ~os.statvfs(plan.likely[0]).f_flag & os.ST_RDONLY:
        raise OSError(f"an overlay cannot be mounted over {plan.likely[0]}")


class _View:
    def __init__(self, plan: SandboxPlan, mounts: dict[str, str], privileged: bool) -> None:
        self._plan, self._mounts = plan, mounts
        self._options = "redirect_dir=on,index=off,metacopy=off" if privileged else "userxattr"
        self._numbers = itertools.count()

    def rebuild(self, folder: str) -> None:
        for entry in list(os.scandir(folder)):
            # What cannot be reached, such as another user's FUSE mount, is missing from the view.
            with contextlib.suppress(PermissionError, FileNotFoundError, ConnectionError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.path), self._plan.upper + entry.path)
                elif entry.is_dir():
                    self._cover(entry.path)
                elif entry.is_file():
                    self._cover_file(entry.path)

    def _cover(self, folder: str) -> None:
        _mirror(self._plan, folder)
        beneath = [point for point in self._mounts if point != folder and is_within(point, folder)]
        if folder == "/proc":
            linux.mount(folder, self._plan.root + folder, flags=linux.BIND | linux.RECURSIVE)
        elif folder in ("/sys", "/dev") or self._mounts.get(folder) in _NOT_FILES:
            self._show(folder)
            for point in beneath:
                if folder != "/sys" and self._mounts[point] not in _NOT_FILES and os.path.isdir(point):
                    _mirror(self._plan, point)
                    self._overlay(point)
        elif beneath and os.access(folder, os.R_OK):
            self.rebuild(folder)
        elif beneath:
            self._cover_likely_children(folder)
        else:
            self._overlay(folder)

    def _cover_likely_children(self, folder: str) -> None:
        """For a folder that may be crossed but not listed."""
        self._show(folder)
        for likely in self._plan.likely:
            if likely != folder and is_within(likely, folder):
                self._overlay(likely)

    def _overlay(self, folder: str) -> None:
        work = os.path.join(os.path.dirname(self._plan.upper_for(folder)), f"work{next(self._numbers)}")
        os.mkdir(work)
        # By descriptor, since commas and colons in a path would be read as part of the options.
        handles = [os.open(path, os.O_PATH) for path in (folder, self._plan.in_layer(folder), work)]
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{},".format(*handles)
        try:
            # "volatile", or unmounting would flush the whole disk that holds the layer.
            linux.mount("overlay", self._plan.root + folder, "overlay", 0, options + "volatile," + self._options)
        except OSError:
            self._show(folder)
        finally:
            for handle in handles:
                os.close(handle)

    def _cover_file(self, path: str) -> None:
        wanted = os.path.dirname(path) in self._plan.likely and os.access(path, os.R_OK | os.W_OK)
        if wanted and os.path.getsize(path) <= LARGEST_COPY:
            shutil.copy2(path, self._plan.upper + path)
        else:
            os.close(os.open(self._plan.upper + path, os.O_CREAT))
            self._show(path)

    def _show(self, path: str) -> None:
        linux.mount(path, self._plan.root + path, flags=linux.BIND | linux.RECURSIVE)
        try:
            linux.make_read_only(self._plan.root + path)
        except OSError as error:  # of a kind that `rebuild` does not pass over, or the path would stay writable
            raise OSError(f"{path} cannot be made read-only: {error.strerror}") from error
