"""The folder that lasts for one check, with the caches that its launches share."""

import secrets
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from instep.guard.launcher.temporary_folder import FolderRemover

_EXTENSIONS = "TORCH_EXTENSIONS_DIR"
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", _EXTENSIONS)


class Scratch:
    """It is deleted by `close`, or else once this process and all that were given `hold` have ended."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.gettempdir(), f"instep-check-{secrets.token_hex(8)}").resolve()
        self._launches, self._lock = 0, threading.Lock()
        self._remover = FolderRemover(self.directory)
        self.hold = self._remover.hold
        try:
            self.directory.mkdir(0o700)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._remover.close()

    @contextmanager
    def compiled_caches(self) -> Iterator[dict[str, str]]:
        """For the time of a launch: the variables under which it finds what earlier ones compiled."""
        with self._lock:
            if not self._launches:
                # A launch that was ended while it built an extension has left a file that the next would wait on.
                for stale in (self.directory / _EXTENSIONS).glob("*/lock"):
                    stale.unlink()
            self._launches += 1
        try:
            yield {name: str(self.directory / name) for name in _CACHES}
        finally:
            with self._lock:
                self._launches -= 1
