"""Which forward operation made each node of the autograd graph."""

import threading
from typing import Any

import torch

from instep.torch_compat import autograd

_MOST_NODES = 1 << 20  # bounds the memory of a job that never finishes a step
_KEY = "instep origin"


class _Marked(threading.local):
    until = 0  # the sequence number up to which this thread's nodes have been marked


class Origins:
    """Each thread numbers its nodes from 0, and on a GPU, recomputation and double backward make some on another.

    The main thread's nodes are looked up by their numbers, which is cheap. The others are marked themselves.
    """

    def __init__(self) -> None:
        self._by_number: dict[int, int] = {}
        self._marked = _Marked()
        self._any_marked = False

    def add(self, made: range, result: torch.Tensor | None, site: int) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            self._mark(made, result, site)
        elif len(self._by_number) < _MOST_NODES:
            self._by_number.update(dict.fromkeys(made, site))

    def site_of(self, node: Any) -> int | None:
        if self._any_marked and _KEY in node.metadata:
            return node.metadata[_KEY]
        return self._by_number.get(autograd.node_number(node))

    def forget(self) -> None:
        if len(self._by_number) > _MOST_NODES >> 4:
            self._by_number.clear()

    def _mark(self, made: range, result: torch.Tensor | None, site: int) -> None:
        """The views since the last operation have no site, but must not be taken for the main thread's."""
        recent, self._marked.until = range(self._marked.until, made.stop), made.stop
        self._any_marked = True
        nodes: list[Any] = [None if result is None else result.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is not None and (number := autograd.node_number(node)) in recent and _KEY not in node.metadata:
                node.metadata[_KEY] = site if number in made else None
                nodes += [following for following, _ in node.next_functions]
