"""How a run refuses."""

from instep.library.errors import ExactError as ExactError


class SharedError(ExactError):
    """Every rank is raising this, so none needs to be told."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def some(names: list[str], most: int = 3) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
