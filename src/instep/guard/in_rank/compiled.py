"""Sees branches on tensors inside compiled code, from which dynamo has removed the markers."""

from functools import lru_cache
from types import CodeType, FrameType

import msgspec

from instep.guard import events
from instep.guard.events import MarkerSite, SourceFile
from instep.guard.in_rank import branches
from instep.instrument import original_code, user_code
from instep.report.places import Place
from instep.torch_compat import dynamo


def mark_tensor_test(frame: FrameType, truth: bool) -> None:
    # A function that dynamo has read has no markers, also where it then runs eagerly.
    if original_code.registry.is_original(frame.f_code) or _is_compiled_user_code(frame.f_code):
        branches.mark(_marker(user_code.place_of(frame)) | truth)


@lru_cache(maxsize=4096)
def _is_compiled_user_code(code: CodeType) -> bool:
    return user_code.is_user_file(code.co_filename) and dynamo.is_compiled(code)


@lru_cache(maxsize=4096)
def _marker(place: Place) -> int:
    """The test becomes a source of its own, with one site."""
    key = events.key(place.function, place.line, place.source, bits=events.TAG - events.SOURCE_SHIFT)
    site = MarkerSite("tensor", -1, 0, place.line, (place.line, place.line), place.source, None)
    branches.register(SourceFile(key, place.file, msgspec.msgpack.encode([site])))
    return events.marker(key, 0, events.UNTAKEN)
