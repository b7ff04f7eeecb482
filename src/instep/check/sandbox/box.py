"""The driver's side: one `Sandbox` for each launch."""

import contextlib
import errno
import itertools
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from instep.check.sandbox import downloads, landlock, mappings, notes, space, trackers
from instep.check.sandbox import plan as plans
from instep.check.sandbox.gate import SyscallSupervisor
from instep.check.sandbox.plan import Method, SandboxPlan
from instep.check.sandbox.saved_files import LayerFiles

_PHRASES = {
    "overlay": "an overlay",
    "overlay-in-memory": "an overlay",
    "landlock": "Landlock",
    "overlay-with-gate": "an overlay",
    "read-only": "read-only mounts",
    "read-only-without-gate": "read-only mounts, with only Python's writes redirected",
    "none": "redirecting Python's writes, with nothing to stop other writes",
}
_READ_ONLY: list[Method] = ["read-only", "read-only-without-gate"]
# Run without `site`, which is most of the time that Python takes to start.
_NAMESPACE_HOLDER = (
    "import sys; sys.path.append(sys.argv.pop(1)); from instep.check.sandbox.namespace_holder import main; main()"
)
_NETWORK_TROUBLE = re.compile(
    r"Network is unreachable|name resolution|Could not resolve host|unable to resolve host"
    r"|OfflineModeIsEnabled|LocalEntryNotFoundError"
    r"|offline mode|[Cc]ouldn't (connect to|reach) |urlopen error|ConnectError|ConnectionRefusedError"
)
_OVERLAY_TROUBLE = re.compile(r"Read-only file system|Value too large for defined data type")
_WRITE_TROUBLE = re.compile(rf"Permission denied|{_OVERLAY_TROUBLE.pattern}")


class Unavailable(Exception):
    """Nothing on this machine can keep a script from the user's files."""


class Sandbox:
    """A fresh layer over all files, shared by the processes that `enter` it and deleted when the `with` ends."""

    def __init__(
        self,
        shared: Iterable[str | os.PathLike[str]] = (),
        network: bool = False,
        unprotected: bool = False,
        arguments: Iterable[str] = (),
        methods: Sequence[Method] = (),
        copies_mapped_files: bool = False,
        for_command: bool = False,
    ) -> None:
        """`shared` folders stay really writable. `unprotected` accepts a machine on which no method works.

        `arguments` are the script's, and hint at where it will write.
        """
        self._shared = [os.path.realpath(folder) for folder in shared]
        self._network, self._copies_mapped_files = network, copies_mapped_files
        self._likely = _likely_folders(arguments)
        self._methods = [*(methods or _methods()), *(["none"] if unprotected else [])]
        self._for_command = for_command
        self._gate: SyscallSupervisor | None = None
        self._was_full = False

    def __enter__(self) -> "Sandbox":
        with contextlib.ExitStack() as cleanup:
            self._plan = self._start_namespace_holder(cleanup)
            if self._plan.has_gate:
                self._gate = cleanup.enter_context(contextlib.closing(SyscallSupervisor(self._plan)))
            self.files = LayerFiles(self._plan)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @property
    def method(self) -> str:
        """How the files are protected, to follow "by"."""
        return _PHRASES[self._plan.method]

    @property
    def environment(self) -> dict[str, str]:
        variables = trackers.environment(self._plan) | plans.LOOPBACK | {plans.VARIABLE: self._plan.encode()}
        if not self._plan.is_overlay:
            variables["TMPDIR"] = self._plan.temporary
        return variables

    def resumed(self) -> list[notes.Resumed]:
        return [note for note in notes.read(self._plan.notes) if isinstance(note, notes.Resumed)]

    def refused(self) -> list[str]:
        """What the launch tried and this method cannot do, as in "run /path"."""
        return list(dict.fromkeys(self._gate.files.refused if self._gate else []))

    @property
    def is_seen_by_all_programs(self) -> bool:
        """And not only by Python, as with --no-sandbox."""
        return self._plan.method != "none"

    @property
    def layer_of_new_folders(self) -> str:
        """What a program must put before a folder that was made in the sandbox, to change into it."""
        return "" if self._plan.is_overlay else self._plan.upper

    def limit_signals_to(self, ancestor: int) -> None:
        """For a command: only the descendants of this process get its signals."""
        if self._gate:
            self._gate.ancestor = ancestor

    def has_kept_a_signal(self) -> bool:
        return bool(self._gate and self._gate.has_kept_a_signal)

    def close_network(self) -> None:
        """For a command: from now on it makes no new connection but to its own processes."""
        if self._gate:
            self._gate.is_network_open = False

    def is_void(self) -> bool:
        """Whether the launch may as well end, as `shortage` or `must_copy_mapped_files` will tell. Ask often."""
        self._was_full = self._was_full or space.is_full(self._plan.scratch)
        return self._was_full or mappings.has_faulted(self._plan)

    def must_copy_mapped_files(self, output: str) -> bool:
        """If so the launch is void, and must be made again with `copies_mapped_files`."""
        return mappings.were_written(self._plan, output)

    def shortage(self, crash_text: str) -> str | None:
        """What to tell the user, if the launch ran out of scratch space. Then nothing that it did can be trusted."""
        is_full = self._was_full or space.is_full(self._plan.scratch)
        return space.disk_is_full() if is_full else space.shortage_in(crash_text)

    def better_methods(self, output: str) -> list[Method]:
        """Those to launch again with, if the traceback of a script shows a write that only they can let succeed.

        Without root, an overlay cannot write beneath a folder of another user that it was not told of in advance.
        Nor can it cover Lustre, GPFS or PanFS.
        """
        blamed = self._plan.is_overlay and _OVERLAY_TROUBLE.search(output)
        return (["landlock"] if landlock.version() else [*_READ_ONLY, self._plan.method]) if blamed else []

    def advice(self, output: str, who: str = "the script") -> str | None:
        """What to tell the user, if the traceback of a script suggests that the sandbox is why."""
        if not self._network and _NETWORK_TROUBLE.search(output):
            hosts = [note.host for note in notes.read(self._plan.notes) if isinstance(note, notes.Refused)]
            wanted = f"reach {', '.join(hosts[:3])}" if hosts else "use the network"
            return f"{who} seems to have failed because it may not {wanted}; --allow-network lets it"
        if self._plan.method != "none" and _WRITE_TROUBLE.search(output):
            return (
                f"your files are protected by {self.method}, and this may be a write that was refused and could not "
                "be redirected to a temporary folder; pointing the script's output at a new folder in $TMPDIR avoids "
                "that"
            )
        return None

    def keep_downloads(self, variables: Mapping[str, str] = os.environ) -> None:
        """Call it after a launch that did not crash, so that no half of a file is kept."""
        if self._network:
            fetched = [note.path for note in notes.read(self._plan.notes) if isinstance(note, notes.Downloaded)]
            with contextlib.suppress(OSError):  # a full or read-only cache costs only another download
                downloads.keep(self._plan, fetched, variables)

    def _start_namespace_holder(self, cleanup: contextlib.ExitStack) -> SandboxPlan:
        scratch = os.path.join(os.path.realpath(tempfile.gettempdir()), f"instep-{secrets.token_hex(4)}")
        plan = SandboxPlan(
            scratch, self._shared, self._likely, self._network, downloads.location(), time.time(), free_port()
        )
        plan.copies_mapped_files, plan.for_command = self._copies_mapped_files, self._for_command
        command = [
            sys.executable,
            "-ISB",
            "-c",
            _NAMESPACE_HOLDER,
            str(Path(__file__).parents[3]),
            plan.encode(),
            *self._methods,
        ]
        # In a session of its own, so that Ctrl-C leaves it to clear up.
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        cleanup.enter_context(holder)
        answer = json.loads(holder.stdout.readline() or '{"reasons": {}}')  # type: ignore[union-attr]
        if "plan" in answer:
            return plans.decode(answer["plan"])
        reasons = "".join(f"\n  {method}: {reason}" for method, reason in answer["reasons"].items())
        if space.SAID.search(reasons):
            raise OSError(errno.ENOSPC, reasons)
        raise Unavailable(
            "this machine offers no way to keep the script from your files and the network, and a check runs it "
            f"several times. Pass --no-sandbox to accept that it may overwrite checkpoints.{reasons}"
        )


def _methods() -> list[Method]:
    if os.geteuid() and any(map(_is_writable_and_foreign, itertools.islice(os.scandir(), 1000))):
        return ["landlock", "overlay", "overlay-in-memory", "overlay-with-gate", *_READ_ONLY]
    return ["overlay", "overlay-in-memory", "landlock", "overlay-with-gate", *_READ_ONLY]


def _is_writable_and_foreign(entry: os.DirEntry[str]) -> bool:
    """Without root, an overlay cannot change what belongs to another user or group, as in a team's folder."""
    if entry.is_symlink() or not os.access(entry, os.W_OK):
        return False
    return (entry.stat().st_uid, entry.stat().st_gid) != (os.geteuid(), os.getegid())


def _likely_folders(arguments: Iterable[str]) -> list[str]:
    """The working folder first."""
    named = [argument.rpartition("=")[2] for argument in arguments if "/" in argument and "\0" not in argument]
    # Clusters name each user's folders in variables such as $SCRATCH.
    named += [value for value in os.environ.values() if value.startswith("/") and os.access(value, os.W_OK)]
    folders = []
    for path in os.getcwd(), "~", tempfile.gettempdir(), "/var/tmp", downloads.location(), *named:
        path = os.path.realpath(os.path.expanduser(path))
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        if not any(plans.is_within(path, special) for special in ("/proc", "/sys")):
            folders.append(path)
    return list(dict.fromkeys(folders))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
