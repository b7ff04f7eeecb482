"""Whether a CUDA graph is being made, on any thread or stream.

A kernel launched then may become part of the user's graph, and an event query or a copy to the host ends the capture
with an error. Before inductor captures, it runs the graph once in the graph's memory pool, and raises if a tensor that
it does not know is left there.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt

from instep.instrument.probe import Probe
from instep.torch_compat.dynamo import GRAPH_POOL_SEAM


class Captures(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._open: set[int] = set()  # the ids of the graphs and pools

    def install(self) -> None:
        self.wrap(torch.cuda.graphs.CUDAGraph, "capture_begin", self._begin)
        self.wrap(torch.cuda.graphs.CUDAGraph, "capture_end", self._end)
        wrapt.register_post_import_hook(self._watch_pool, GRAPH_POOL_SEAM[0])

    @property
    def begun_through_torch(self) -> bool:
        """This makes no CUDA call, so any thread may ask."""
        return bool(self._open)

    def any(self) -> bool:
        """An extension may begin a capture by itself, which shows only on the stream that it captures."""
        return bool(self._open) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def _begin(self, original: Callable[..., None], graph: object, /, *args: Any, **kwargs: Any) -> None:
        self._open.add(id(graph))
        try:
            original(graph, *args, **kwargs)
        except BaseException:
            self._open.discard(id(graph))
            raise

    def _end(self, original: Callable[..., None], graph: object, /) -> None:
        try:
            original(graph)
        finally:
            self._open.discard(id(graph))

    def _watch_pool(self, module: Any) -> None:
        # An error here would be the job's, as it imports the module.
        if self.is_installed and hasattr(module, GRAPH_POOL_SEAM[1]):
            self.wrap(module, GRAPH_POOL_SEAM[1], self._in_pool)

    @contextlib.contextmanager
    def _in_pool(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[None]:
        pool = original(*args, **kwargs)
        self._open.add(id(pool))
        try:
            with pool:
                yield
        finally:
            self._open.discard(id(pool))
