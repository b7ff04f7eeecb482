"""Where torch makes the store through which ranks find one another."""

import importlib
from collections.abc import Callable
from typing import Any

from instep.torch_compat import patch


def meet_at(host: str, port: int | None, before_joining: Callable[[str, int], None]) -> None:
    """Whatever address `env://` or `tcp://` names. Without `port`, the one named is kept.

    `before_joining` is given the address in each rank but the first, which serves the store.
    """

    def create(
        original: Callable[..., Any], hostname: str, asked_port: int, rank: int, *args: Any, **kwargs: Any
    ) -> Any:
        if rank:
            before_joining(host, port or asked_port)
        return original(host, port or asked_port, rank, *args, **kwargs)

    patch.wrap(importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store", create)
