"""Where torch makes the store through which ranks find one another."""

import importlib
from collections.abc import Callable
from typing import Any

from instep.torch_internals import patch


def meet_at(host: str, port: int) -> None:
    """Whatever address `env://` or `tcp://` names."""

    def create(original: Callable[..., Any], hostname: str, asked_port: int, *args: Any, **kwargs: Any) -> Any:
        return original(host, port, *args, **kwargs)

    patch.wrap(importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store", create)
