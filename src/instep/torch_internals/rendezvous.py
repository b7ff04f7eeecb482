"""Where torch makes the store through which ranks find one another."""

import importlib
from collections.abc import Callable
from typing import Any

from instep.torch_internals import patch


def meet_at(host: str, port: int | None) -> None:
    """Whatever address `env://` or `tcp://` names. Without `port`, the one named is kept."""

    def create(original: Callable[..., Any], hostname: str, asked_port: int, *args: Any, **kwargs: Any) -> Any:
        return original(host, port or asked_port, *args, **kwargs)

    patch.wrap(importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store", create)
