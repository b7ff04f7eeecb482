"""Copies a launch's files after each save, and in the middle of one: what a kill at that moment would leave."""

import os
import select
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from instep.check.resume import events
from instep.check.resume.events import Signal
from instep.check.sandbox.saved_files import LayerFiles, SavedFiles

AT_THE_END = -1  # in place of the step of the files that a launch left, until its steps have been counted

_MOST_WRITES = 16  # of one save, before which the files are copied
_SAVES_TO_INTERRUPT = 2, 3  # the first has nothing to destroy
_PLACEHOLDER_BYTES = 4096


@dataclass(eq=False)
class Checkpoint:
    step: int  # that the launch had finished when it saved
    files: SavedFiles
    changed: dict[str, int]  # the sizes of the files that this save wrote
    saved: frozenset[str]  # those that it or an earlier save wrote
    new_folders: frozenset[str] = frozenset()
    before_writes: dict[int, SavedFiles] = field(default_factory=dict)  # by the number of an `Opened` of this save

    @property
    def paths(self) -> list[str]:
        """What `{checkpoint}` may stand for, the likeliest first: the largest folder or file that the save made."""
        sizes: dict[str, int] = {}
        for path, size in self.changed.items():
            top = next((str(each) for each in reversed(Path(path).parents) if str(each) in self.new_folders), path)
            sizes[top] = sizes.get(top, 0) + size
        top, largest = (max(each, key=each.__getitem__) for each in (sizes, self.changed))
        return list(dict.fromkeys([top, os.path.dirname(largest), largest, os.path.dirname(top)]))


class CheckpointKeeper:
    """The driver's end of `DriverLine`."""

    def __init__(self, ranks: frozenset[int], saved: frozenset[str] = frozenset(), keeps_end: bool = False) -> None:
        """`ranks` are those that take steps. `saved` is what the saves of earlier launches wrote."""
        self.checkpoints: list[Checkpoint] = []
        self._ranks, self._earlier, self._keeps_end = ranks, saved, keeps_end

    @contextmanager
    def observing(self, directory: Path, files: LayerFiles) -> Iterator[None]:
        self.checkpoints, self._failure = [], None
        self._files, self._folders = files, (directory / f"files-{number}" for number in count())
        with ExitStack() as cleanup:
            pipes = {}
            for name in (events.TO_DRIVER, *map(events.TO_RANK.format, self._ranks)):
                os.mkfifo(directory / name)
                pipes[name] = os.open(directory / name, os.O_RDWR)
                cleanup.callback(os.close, pipes[name])
            stop, stopper = os.pipe()
            cleanup.callback(os.close, stop)
            thread = threading.Thread(target=self._serve, args=(pipes, stop), name="instep-checkpoints")
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(os.close, stopper)
            yield
        if self._failure:
            raise self._failure
        if self._keeps_end:
            self._keep(AT_THE_END)

    _failure: OSError | None

    def _serve(self, pipes: dict[str, int], stop: int) -> None:
        poller = select.poll()
        for each in (pipes[events.TO_DRIVER], stop):
            poller.register(each, select.POLLIN)
        self._previous: SavedFiles | None = None
        self._before_writes: dict[int, SavedFiles] = {}
        waiting: set[int] = set()
        has_saved = False
        while stop not in dict(poller.poll()):
            signal, rank, number = events.MESSAGE.unpack(os.read(pipes[events.TO_DRIVER], events.MESSAGE.size))
            has_saved |= signal == Signal.SAVED
            waiting |= {rank} if signal == Signal.STEPPED else set()
            released = {rank} if signal == Signal.WRITING else waiting if waiting == self._ranks else set()
            try:
                if signal == Signal.WRITING:
                    self._keep_before_write(number)
                elif released and (has_saved or self._previous is None):
                    has_saved = not self._keep(number - 1) and number > 1
            except OSError as error:
                self._failure = error
            for each in released:
                os.write(pipes[events.TO_RANK.format(each)], b".")
            waiting = set() if released is waiting else waiting

    def _keep_before_write(self, number: int) -> None:
        if len(self.checkpoints) + 1 in _SAVES_TO_INTERRUPT and len(self._before_writes) < _MOST_WRITES:
            self._before_writes[number] = self._files.save(next(self._folders))

    def _keep(self, step: int) -> bool:
        """Whether a save had reached the files. One that has only filled a buffer so far has not."""
        previous, files = self._previous, self._files.save(next(self._folders))
        self._previous = files
        if previous is None:
            return False
        new = [path for path, stamp in files.written.items() if previous.written.get(path) != stamp]
        folders = {path for path in new if not files.find(path).is_symlink() and files.find(path).is_dir()}
        lasting = (path for path in new if path not in folders and not path.startswith("/dev/"))
        changed = {path: files.find(path).lstat().st_size for path in lasting if os.path.lexists(files.find(path))}
        if changed:
            saved = (self.checkpoints[-1].saved if self.checkpoints else self._earlier) | changed.keys()
            made = frozenset(path for path in folders if not os.path.isdir(path))
            shared = {str(each) for path in changed for each in Path(path).parents}
            for earlier in self.checkpoints:  # the first save also makes the output folder
                earlier.new_folders -= shared
            self.checkpoints.append(Checkpoint(step, files, changed, frozenset(saved), made, self._before_writes))
            self._before_writes = {}
        return bool(changed)


def with_partial_file(files: SavedFiles, path: str, like: Path, folder: Path) -> SavedFiles:
    """A copy in which `path` holds the first half of the file `like`."""
    shutil.copytree(files.folder, folder, symlinks=True, copy_function=os.link)
    (target := Path(f"{folder}{path}")).parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    shutil.copyfile(like, target)
    os.truncate(target, like.stat().st_size // 2)
    return replace(files, folder=str(folder), written={**files.written, path: ()})


def placeholders(paths: frozenset[str], folder: Path) -> SavedFiles:
    """Files of these names that hold zeros. They are enough to learn whether a script reads them."""
    for path in paths:
        (target := Path(f"{folder}{path}")).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(bytes(_PLACEHOLDER_BYTES))
    return SavedFiles(str(folder), dict.fromkeys(paths, ()))
