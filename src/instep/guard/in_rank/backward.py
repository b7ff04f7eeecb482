"""Records what each backward pass reaches. By the time that ranks are seen to disagree, the graph may be gone."""

import time
from threading import get_ident
from typing import Any, NamedTuple

import msgspec

from instep.guard import events
from instep.guard.events import BackwardGraph
from instep.guard.in_rank.journal import RankJournal
from instep.guard.in_rank.models import ModelTracker
from instep.guard.ring import RankFiles
from instep.instrument import steps
from instep.torch_compat import autograd

_KEPT = 32
_FIRST_GRAPHS = 8  # one for each virtual stage
_MOST_EVENTS = 4096
_SHARE = 0.003  # of the job's time that walking graphs may take, after an allowance to begin with
_ALLOWANCE = 0.25


class FirstGraph(NamedTuple):
    """One from before the first optimizer step."""

    graph: BackwardGraph
    base: int  # the sequence number that it counts from
    leaves: dict[int, int]  # by node, the id of its tensor


class BackwardRecorder:
    """A graph is walked only when the markers and node counts since the last pass have not been seen before."""

    def __init__(self, journal: RankJournal, models: ModelTracker) -> None:
        self.calling_thread = 0  # the one that began the latest backward pass
        self.first_graphs: list[FirstGraph] = []
        self._journal, self._models = journal, models
        self._slots: dict[int, int] = {}  # by key, least recently used first
        self._event = self._base = 0
        self._credit, self._credited = _ALLOWANCE, time.perf_counter()

    def begin(self, roots: Any, accumulates: bool) -> None:
        self.calling_thread = get_ident()
        if accumulates:
            self._record(roots)

    def _record(self, roots: Any) -> None:
        ring, now = self._journal.ring, autograd.sequence_number()
        logged = iter(ring.own_since(self._event, _MOST_EVENTS))
        spans, marker, start = [], 0, self._base  # each marker, with the number of nodes that were made after it
        for code in logged:
            if (number := next(logged)) != events.IN_BACKWARD and code <= events.BODY:
                if number != start:
                    spans.append((marker, number - start))
                marker, start = code, number
        if now != start:
            spans.append((marker, now - start))
        key = hash(tuple(spans)) & events.BODY
        if key in self._slots:
            self._slots[key] = self._slots.pop(key)
        else:
            self._store(key, roots)
        self._event = ring.append(events.BACKWARD | key, self._base)
        self._base = now

    def _store(self, key: int, roots: Any) -> None:
        start = time.perf_counter()
        self._credit, self._credited = min(self._credit + _SHARE * (start - self._credited), _ALLOWANCE), start
        if self._credit > 0:
            slot = len(self._slots) if len(self._slots) < _KEPT else self._slots.pop(next(iter(self._slots)))
            self._slots[key] = slot
            graph, leaves = _walk(roots, self._base, self._models)
            RankFiles.replace(self._journal.files.graph(slot), msgspec.msgpack.encode((key, graph)))
            if not steps.finished and len(self.first_graphs) < _FIRST_GRAPHS:
                self.first_graphs.append(FirstGraph(graph, self._base, leaves))
            self._credit -= time.perf_counter() - start


def _walk(roots: Any, base: int, models: ModelTracker) -> tuple[BackwardGraph, dict[int, int]]:
    graph, leaves = BackwardGraph([None], [], {}), {}
    numbers: dict[Any, int] = {}
    queue = [[getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]]
    for following in queue:
        for node in following:
            if node is None or node in numbers:
                continue
            number = numbers[node] = len(numbers) + 1
            queue.append([each for each, _ in node.next_functions])
            if autograd.is_custom(node):
                graph.targets[number] = f"<{node.name()}>"
            is_leaf = autograd.accumulates_gradient(node.name())
            if is_leaf:
                graph.targets[number], leaves[number] = models.name_of(node.variable), id(node.variable)
            graph.sequence.append(None if is_leaf else autograd.node_number(node) - base)
        graph.edges.append([numbers[node] for node in following if node is not None])
    return graph, leaves
