"""How the guard's probes listen to a function of torch's without the job or torch.compile noticing."""

from collections.abc import Callable
from typing import Any, TypeVar

from instep.guard.in_rank import journal
from instep.torch_compat import dynamo, patch

F = TypeVar("F", bound=Callable[..., Any])


def probe(function: F) -> F:
    """The function runs only while the journal is open, is never compiled, and cannot fail the job."""
    shielded = dynamo.never_compile(journal.shielded(function))

    @dynamo.never_compile
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return None if dynamo.is_tracing() or not journal.current else shielded(*args, **kwargs)

    return guarded  # type: ignore[return-value]


def around(seam: tuple[Any, str], function: Callable[..., Any]) -> None:
    patch.wrap(*seam, dynamo.pass_through(function))
    dynamo.pass_through(getattr(*seam))


def before(seam: tuple[Any, str], listener: Callable[..., None]) -> None:
    """`listener` is given the arguments of each call."""
    guarded = probe(listener)

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guarded(*args, **kwargs)
        return original(*args, **kwargs)

    around(seam, call)
