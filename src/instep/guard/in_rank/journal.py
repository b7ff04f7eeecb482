"""This process's line to its watcher. It opens when the process joins a process group."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import get_ident

from instep.guard.events import GuardFailed, LogRecord, RankJoined, key
from instep.guard.ring import DIRECTORY_VARIABLE, FAILURE_FILE, CallGate, RankFiles, Ring
from instep.instrument.log import Writer

_ENDED_WITHIN = 120.0  # once the gate has closed; only a watcher that died takes longer


class RankJournal:
    def __init__(self, joined: RankJoined) -> None:
        directory = Path(os.environ[DIRECTORY_VARIABLE])
        self.joined = joined
        self.job = key(joined.job)
        self.thread = get_ident()
        self.ended = False
        self.files = RankFiles(directory / f"{joined.pid}-{time.monotonic_ns()}")
        self.gate = CallGate(directory)
        self.ring = Ring(self.files.ring, create=True)
        os.mkfifo(self.files.snapshot_requests)
        self._log = Writer(self.files.log)
        self.log(joined)

    def log(self, entry: LogRecord) -> None:
        self._log.write(entry)

    def wait_for_watcher(self, seconds: float) -> None:
        """Stand still while the watcher looks. It ends the job if it finds proof; if not, the rank goes on."""
        start = time.monotonic()
        while time.monotonic() - start < (_ENDED_WITHIN if self.gate.closed else seconds):
            if self.ring.released and not self.gate.closed:
                return
            time.sleep(0.005)


def report_failure(journal: RankJournal | None, error: BaseException) -> None:
    """The watcher says so once for all ranks; without a journal this process has to."""
    reason = f"{type(error).__name__}: {error}"
    if journal:
        with suppress(OSError):
            return journal.log(GuardFailed(reason))
        journal.ring.append(-1, 0)  # a code that the watcher cannot read, for when the disk is full
        return
    with suppress(OSError):
        Path(os.environ[DIRECTORY_VARIABLE], FAILURE_FILE).write_text(reason, "utf-8")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"instep: the guard is off and the job goes on: {reason}", file=sys.stderr)
