"""The parent of the command. It stays outside the sandbox, so that it can end every process whatever happens.

Its argument is the folder of the requests. It prints the command's exit status. It ends when no descendant is left, or
when its standard input closes.
"""

import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from instep.check.command import requests
from instep.check.sandbox import inside, linux
from instep.guard.launcher import processes

_CANNOT_START = 127  # as in a shell


def main(folder: str) -> None:
    settings = requests.read_settings(Path(folder))
    linux.adopt_orphans()
    command = os.fork() or _become(settings)
    try:
        with suppress(ChildProcessError):
            while not select.select([0], [], [], requests.POLL_SECONDS)[0]:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == command:
                    print(os.waitstatus_to_exitcode(status), flush=True)
    finally:
        processes.kill(psutil.Process().children(recursive=True))


def _become(settings: requests.CommandSettings) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.environ.update(settings.sandbox)
        inside.confine()
        os.execvpe(settings.words[0], settings.words, settings.environment)
    except OSError as error:
        print(f"{settings.words[0]} could not be started: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(_CANNOT_START)


if __name__ == "__main__":
    main(sys.argv[1])
