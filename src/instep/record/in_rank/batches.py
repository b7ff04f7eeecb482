"""Records a loader's batches, as a whole and key by key."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from instep.instrument import hooks
from instep.instrument.user_code import user_frame
from instep.record import events
from instep.record.in_rank import reading
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.torch_compat import observing

_MOST_ITEMS = 32  # a longer list holds samples, and not fields
_MOST_KEYS = 256  # in a whole run, since keys may be the ids of samples
_DEEPEST_KEY = 2  # as in batch[0]['image']


class BatchProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._keys: set[str] = set()

    def install(self) -> None:
        self.keep(hooks.on_call(observing.LOADER_ITERATOR, "__next__", self._fetch_begins))

    @observer
    def _fetch_begins(self, iterator: object) -> hooks.After | None:
        recorder = self.recorder
        if not (recorder.on and recorder.watching()) or recorder.phase == "data":
            return None
        outer, recorder.phase = recorder.phase, "data"
        return partial(self._fetch_ends, outer, reading.global_states())

    @observer
    def _fetch_ends(self, outer: events.Phase, before: dict[str, int], batch: Any) -> None:
        recorder, frame = self.recorder, user_frame(sys._getframe())
        recorder.phase = outer
        if batch is hooks.RAISED:
            return
        fields = list(_fields(batch, "", 0))
        if not any(found.parts or found.constants for _, found in fields):
            fields = list(_fields(getattr(batch, "__dict__", None), "", 0))
        whole = Reading.joined(found for _, found in fields)
        # Text beside arrays is mostly file names, which differ from machine to machine.
        whole.parts = whole.parts or whole.constants
        drew_from = [before.get(name) for name, state in reading.global_states().items() if state != before.get(name)]
        recorder.add_reading(recorder.site("batch", "batch", frame, "data"), whole, drew_from)
        for key, found in fields:
            if key and len(self._keys) < _MOST_KEYS:
                self._keys.add(key)
            if key in self._keys:
                site = recorder.site("field", f"batch{key}", frame, "data", False, caveat="" if found.parts else "text")
                recorder.add(site, found.parts or found.constants, found.first)


def _fields(value: Any, key: str, depth: int) -> Iterator[tuple[str, Reading]]:
    """In the order in which a `Reading` of the whole takes them."""
    items: list[tuple[str, Any]] = []
    if depth < _DEEPEST_KEY:
        if isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
            items = [(f"[{each!a}]", value[each]) for each in sorted(value, key=str)]
        elif isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS and not depth:
            items = [(f"[{index}]", each) for index, each in enumerate(value)]
        elif is_dataclass(value):
            items = [(f".{name}", each) for name, each in getattr(value, "__dict__", {}).items()]
    for part, item in items:
        yield from _fields(item, key + part, depth + 1)
    if not items:
        yield key, Reading(value)
