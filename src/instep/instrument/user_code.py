"""Which code is the user's, and where in it a thread is."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from types import CodeType, FrameType

from instep.report.places import Place, char_columns

PACKAGES_VARIABLE = "INSTEP_PACKAGES"  # installed packages that count as the user's, separated by commas

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_CHILD_ENTRY = "BaseProcess._bootstrap"  # where a child of multiprocessing begins
_KEPT_PLACES = 1 << 14
_scripts: set[str] = set()
_latest_places: dict[tuple[str, int, int], tuple[CodeType, Place]] = {}  # by file, first line and instruction


def adopt(path: str) -> None:
    """Count a file as the user's wherever it lies. This is for the script itself."""
    _scripts.add(path)
    is_user_file.cache_clear()


def is_script(path: str) -> bool:
    """Whether a child of multiprocessing, which takes over its parent's argv, is loading the parent's script."""
    return bool(sys.argv) and os.path.abspath(sys.argv[0]) == os.path.abspath(path)


@cache
def is_user_file(path: str) -> bool:
    """Everything outside the standard library, installed packages, torch and instep; so editable installs count."""
    if path in _scripts:
        return True
    if not path.endswith(".py") or path.startswith(_OWN):
        return False
    parts = path.removesuffix(".py").split(os.sep)
    for index, part in enumerate(parts[:-1]):
        if part in _INSTALLED or parts[index + 1] in _installed_in(os.sep.join(parts[: index + 1])):
            return parts[index + 1] in os.environ.get(PACKAGES_VARIABLE, "").split(",")
    torch_folders = getattr(sys.modules.get("torch"), "__path__", ())
    generated = any(part.startswith("torchinductor_") for part in parts)
    return not generated and not path.startswith((*_STANDARD, *(folder + os.sep for folder in torch_folders)))


def _installed_in(folder: str) -> frozenset[str]:
    """The packages that `pip install --target` put in a folder on the module search path."""
    return _recorded_in(folder) if folder in sys.path else frozenset()


@cache
def _recorded_in(folder: str) -> frozenset[str]:
    names: set[str] = set()
    with suppress(OSError):
        for each in os.listdir(folder):
            if each.endswith(".dist-info"):
                with suppress(OSError), open(os.path.join(folder, each, "RECORD"), errors="replace") as record:
                    names |= {row.partition(",")[0].partition("/")[0].removesuffix(".py") for row in record}
    return frozenset(names)


def is_own_file(path: str) -> bool:
    return path.startswith(_OWN) and path not in _scripts


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the given frame, or the caller's, outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def place_of(frame: FrameType) -> Place:
    """Probes ask in each step, and both a code object's hash and a frame's line take time in proportion to the code."""
    code, instruction = frame.f_code, frame.f_lasti
    key = code.co_filename, code.co_firstlineno, instruction
    if (known := _latest_places.get(key)) and known[0] is code:
        return known[1]
    if len(_latest_places) >= _KEPT_PLACES:
        _latest_places.clear()
    place = _place(code, code.co_filename, instruction, frame.f_lineno or 0)
    if frame.f_lasti == instruction:  # another thread's frame may have moved on
        _latest_places[key] = code, place
    return place


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that is the user's, from this one outwards. A thread that C++ started has none."""
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_frames(frame: FrameType | None = None, inherited: bool = True) -> Iterator[FrameType]:
    """The user's frames, innermost first.

    A forked worker still has the frames of the process that started it. Without `inherited` those are left out.
    """
    for each in frames(frame or sys._getframe(1)):
        if is_user_file(each.f_code.co_filename):
            yield each
        elif not inherited and each.f_code.co_qualname == _CHILD_ENTRY:
            return


def calling_frame(frame: FrameType | None = None) -> FrameType:
    """The innermost frame that is not instep's: the user's or a library's, however many hooks lie between."""
    frame = frame or sys._getframe(1)
    while frame.f_back and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def library_frames(frame: FrameType | None) -> list[FrameType]:
    """Those of torch and other libraries between this frame and the user's code, innermost first."""
    found = []
    while frame and not is_user_file(frame.f_code.co_filename):
        if not is_own_file(frame.f_code.co_filename):
            found.append(frame)
        frame = frame.f_back
    return found


def user_stack(frame: FrameType | None = None, most: int | None = None, inherited: bool = True) -> tuple[Place, ...]:
    """The places of the first `most` of `user_frames`."""
    return tuple(map(place_of, islice(user_frames(frame or sys._getframe(1), inherited), most)))


def user_place(frame: FrameType | None = None, inherited: bool = True) -> Place | None:
    """The place of the first of `user_frames`."""
    frame = frame or sys._getframe(1)
    frame = user_frame(frame) if inherited else next(user_frames(frame, inherited), None)
    return frame and place_of(frame)


def last_line_of(function: object) -> Place | None:
    """None unless the user wrote it."""
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    line = max(number for _, _, number in code.co_lines() if number)
    return Place(code.co_filename, line, code.co_qualname, linecache.getline(code.co_filename, line).rstrip())


def raised_from(error: BaseException) -> tuple[Place, ...]:
    """The user's frames in a traceback, innermost first."""
    places, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if is_user_file(code.co_filename):
            places.append(_place(code, code.co_filename, entry.tb_lasti, entry.tb_lineno or 0))
        entry = entry.tb_next
    return tuple(places[::-1])


@lru_cache(maxsize=_KEPT_PLACES)
def _place(code: CodeType, file: str, instruction: int, line: int) -> Place:
    source = linecache.getline(file, line).rstrip()
    first, last, start, end = next(islice(code.co_positions(), max(instruction, 0) // 2, None), (None,) * 4)
    columns = None if start is None or first != line else char_columns(source, start, end if last == line else None)
    return Place(file, line, code.co_qualname, source, columns)
