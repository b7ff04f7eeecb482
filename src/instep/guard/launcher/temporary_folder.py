"""Removes a temporary folder even if the process that made it is killed."""

import os
import shutil
import subprocess
from pathlib import Path

_REMOVE_AT_END_OF_INPUT = 'trap "" HUP INT TERM USR1 USR2; read _; rm -rf -- "$0"'


class FolderRemover:
    """The folder goes with `close`, or else once this process and all that were given `hold` have ended."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        waiting, self.hold = os.pipe()
        command = ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, str(directory)]
        self._shell = subprocess.Popen(command, stdin=waiting, start_new_session=True)
        os.close(waiting)

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        self._shell.kill()
        self._shell.wait()
        os.close(self.hold)
