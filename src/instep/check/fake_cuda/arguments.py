"""Changing a function's arguments on their way in."""

import inspect
from collections.abc import Callable
from typing import Any

from instep.torch_compat import patch


def edit_arguments(owner: Any, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
    """`edit` changes in place a dict of all the arguments by name, however they were passed, defaults included."""
    signature = inspect.signature(getattr(owner, name))

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        edit(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    patch.wrap(owner, name, call)
