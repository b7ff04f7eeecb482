"""The base of every probe: an object that can be installed and removed. This module imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, Self

from instep.instrument.journal import OnFailure
from instep.torch_compat import patch


class Removable(Protocol):
    def remove(self) -> None: ...


class Handle:
    """Removes one hook, as torch's `RemovableHandle` does. Removing it again does nothing."""

    def __init__(self, undo: patch.Undo) -> None:
        self._undo: patch.Undo | None = undo

    def remove(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Probe(ABC):
    """A subclass's `install` subscribes through `keep`, `wrap` and `replace`, so that `remove` can undo it all.

    Its methods that are decorated with `shielded` report to `on_failure`. Without one, they raise.
    """

    def __init__(self, on_failure: OnFailure | None = None) -> None:
        self._on_failure = on_failure
        self._handles: list[Removable] = []

    @abstractmethod
    def install(self) -> None: ...

    @property
    def is_installed(self) -> bool:
        """For a callback that cannot be taken back, such as a post-import hook."""
        return bool(self._handles)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def fail(self, error: Exception, function: str) -> None:
        if not self._on_failure:
            raise error
        self._on_failure(error, function)

    def keep(self, *handles: Removable) -> None:
        """These are removed with the probe. They may be hooks of instep's or of torch's, or other probes."""
        self._handles += handles

    def keep_installed(self, *probes: "Probe") -> None:
        """Install other probes, which are removed with this one."""
        for probe in probes:
            probe.install()
            self.keep(probe)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """For a probe that alters calls. One that only observes them uses `hooks`."""
        self.keep(Handle(patch.wrap(owner, name, around)))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.keep(Handle(patch.replace(owner, name, value)))

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
