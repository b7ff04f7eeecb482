"""What `make_exact` needs of the frameworks' private side. Each module lists its names, and imports no framework."""

from collections.abc import Iterable
from inspect import getattr_static


def missing(owner: object, paths: Iterable[str]) -> list[str]:
    """The dotted paths that this object lacks. The last name of each is looked up, and not evaluated."""
    return [path for path in paths if not _has(owner, path)]


def _has(owner: object, path: str) -> bool:
    *parents, name = path.split(".")
    try:
        for parent in parents:
            owner = getattr(owner, parent)
        getattr_static(owner, name)
    except AttributeError:
        return False
    return True
