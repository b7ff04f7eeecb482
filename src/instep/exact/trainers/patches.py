"""Changes to a framework's objects that last for one call."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

from instep.exact.errors import ExactError, some
from instep.torch_compat import frameworks, patch


class Patches(ExitStack):
    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> Self:
        self.callback(patch.wrap(owner, name, around))
        return self

    def set(self, owner: Any, **values: Any) -> Self:
        for name, value in values.items():
            self.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        return self


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """In place of a framework's method."""


def require_names(owner: object, names: Iterable[str], tested: str) -> None:
    if missing := frameworks.missing(owner, names):
        raise ExactError(
            f"make_exact needs {some(missing)} of {type(owner).__name__}, which the installed version lacks. It is "
            f"tested with {tested}: install that, or update instep"
        )


def overrides(instance: object, base: type, name: str) -> bool:
    """Whether its class has a method of its own in place of the base class's."""
    return getattr(type(instance), name, None) is not getattr(base, name, None)
